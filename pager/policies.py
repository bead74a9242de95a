"""Eviction policies. A policy only watches routing and ranks experts; the cache does the rest."""

import runpy
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.kernels.table_records import FORECAST, LFU, LRU
from woodstar.traces.errors import WoodstarError

Keys: TypeAlias = NDArray[np.int64]  # layer * experts + expert
Ints: TypeAlias = NDArray[np.int32]


class Policy(Protocol):
    """Made as `Class(layers, experts)`."""

    def observe(self, layer: int, routes: Ints) -> None:
        """`layer` is about to use `routes` [rows, top_k]. Copy the array if you keep it."""

    def worth(self, keys: Keys) -> NDArray[Any]:
        """A number for each cached expert. The lowest is evicted first."""


POLICIES = {"default": FORECAST, "lru": LRU, "lfu": LFU}  # They are compiled, in `kernels.ranking`.


def open_policy(name: str, layers: int, experts: int) -> int | Policy:
    """A built-in policy's number by its name, or the user's own as `file.py:Class`."""
    if name in POLICIES:
        return POLICIES[name]
    path, _, attribute = name.rpartition(":")
    if not path.endswith(".py"):
        raise WoodstarError(f"Unknown policy {name!r}: use {', '.join(POLICIES)} or file.py:Class")
    try:
        found = runpy.run_path(path).get(attribute)
    except Exception as error:
        raise WoodstarError(f"Cannot load the policy file {path}: {error!r}") from error
    if not all(hasattr(found, method) for method in ("observe", "worth")):
        raise WoodstarError(f"{path} has no class {attribute} with methods observe and worth")
    return _Foreign(name, found, layers, experts)


class _Foreign:
    """A user's policy, whose faults become one clear line."""

    def __init__(self, name: str, factory: Any, layers: int, experts: int) -> None:
        self._name = name
        self._policy = self._call(factory, layers, experts)

    def observe(self, layer: int, routes: Ints) -> None:
        self._call(self._policy.observe, layer, routes.copy())

    def worth(self, keys: Keys) -> NDArray[Any]:
        worth = self._call(lambda: np.asarray(self._policy.worth(keys.copy()), np.float64))
        if worth.shape != keys.shape:
            raise WoodstarError(f"The policy {self._name} must return one number for each key")
        # Eviction takes an infinite worth for an expert in use, and cannot compare NaN.
        return np.nan_to_num(worth, nan=np.finfo(np.float64).max)  # type: ignore[no-any-return]

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise WoodstarError(f"The policy {self._name} raised {error!r}") from error
