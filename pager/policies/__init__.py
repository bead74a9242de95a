"""Eviction policies. A policy only watches routing and ranks experts; the cache does the rest."""

import runpy
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.policies.default import Forecast
from woodstar.traces.errors import WoodstarError

Keys: TypeAlias = NDArray[np.int64]  # layer * experts + expert
Ints: TypeAlias = NDArray[np.int32]


class Policy(Protocol):
    """Made as `Class(layers, experts)`."""

    def observe(self, layer: int, routes: Ints) -> None:
        """`layer` is about to use `routes` [rows, top_k]. Copy the array if you keep it."""

    def worth(self, keys: Keys) -> NDArray[Any]:
        """A number for each cached expert. The lowest is evicted first."""


PolicyFactory: TypeAlias = Callable[[int, int], Policy]


class LRU:
    def __init__(self, layers: int, experts: int) -> None:
        self._last_used = np.zeros((layers, experts), np.int64)
        self._clock = 0

    def observe(self, layer: int, routes: Ints) -> None:
        self._clock += 1
        self._last_used[layer][routes] = self._clock

    def worth(self, keys: Keys) -> NDArray[Any]:
        return self._last_used.take(keys)


class LFU:
    """Counts the steps that used an expert, also while it was not cached."""

    def __init__(self, layers: int, experts: int) -> None:
        self._uses = np.zeros((layers, experts), np.int64)

    def observe(self, layer: int, routes: Ints) -> None:
        self._uses[layer][routes] += 1

    def worth(self, keys: Keys) -> NDArray[Any]:
        return self._uses.take(keys)


POLICIES: dict[str, PolicyFactory] = {"default": Forecast, "lru": LRU, "lfu": LFU}


def find_policy(name: str) -> PolicyFactory:
    """A built-in policy by name, or the user's own as `file.py:Class`."""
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
    return lambda layers, experts: _Foreign(name, found, layers, experts)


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
        return np.asarray(worth)

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise WoodstarError(f"The policy {self._name} raised {error!r}") from error
