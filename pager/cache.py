"""Which expert lies in which slot: the memory of the table, and the changes of its capacity.

Layers whose experts have about the same size share a pool of equal slots, so a slot is reused
without fragmentation or a trip to the OS. The slots of all pools together never exceed the
capacity. It is bookkeeping only, so the pager, replay and a device's tier all use it.
"""

import ctypes
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woodstar.pager import kernels
from woodstar.pager.kernels import table_records as records
from woodstar.pager.kernels.table_records import ABSENT, EMPTY
from woodstar.pager.kernels.wave_records import Interrupted
from woodstar.pager.policies import Ints, Policy, open_policy
from woodstar.traces.errors import WoodstarError

MAX_POOLS = 4
NEGLIGIBLE_WASTE = 0.01
_CALLBACK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


@dataclass(frozen=True, slots=True)
class Geometry:
    experts: int  # in each layer
    sizes: Mapping[int, int]  # for each layer that has experts, the bytes that one takes

    @property
    def layers(self) -> int:
        return max(self.sizes, default=-1) + 1

    def slot_sizes(self) -> dict[int, int]:
        """Each layer's size, rounded up to one of a few, at the least waste."""
        layers = Counter(self.sizes.values())
        negligible = NEGLIGIBLE_WASTE * sum(self.sizes.values())
        while len(layers) > 1:
            pairs = pairwise(sorted(layers))
            waste, small, large = min(((b - a) * layers[a], a, b) for a, b in pairs)
            if len(layers) <= MAX_POOLS and waste > negligible:
                break
            layers[large] += layers.pop(small)
        return {layer: min(s for s in layers if s >= size) for layer, size in self.sizes.items()}

    @property
    def smallest_capacity(self) -> int:
        """One slot in each pool."""
        return sum(set(self.slot_sizes().values()))

    @property
    def full_capacity(self) -> int:
        """The capacity at which every expert stays in memory."""
        return self.experts * sum(self.slot_sizes().values())


class ExpertCache:
    """Owns the table that the kernels work on. `policy` is a name, or a policy in Python."""

    def __init__(self, geometry: Geometry, policy: str | Policy) -> None:
        layers, experts, sizes = geometry.layers, geometry.experts, geometry.slot_sizes()
        chosen = open_policy(policy, layers, experts) if isinstance(policy, str) else policy
        self.geometry, self._kernels = geometry, kernels.load("cache")
        self._referents: list[object] = []  # whatever the table has the address of
        self._error: BaseException | None = None
        self.memory = memory = np.zeros(1, records.TABLE)
        self.table, self.address = memory[0], memory.ctypes.data
        table, self.fits = self.table, False  # whether every expert has a slot
        table["address"], table["layer_count"], table["experts"] = self.address, layers, experts
        table["reads_ahead"] = True
        self.attach(table, "tally", np.zeros(experts + 1, np.int32))

        slot_sizes = list(dict.fromkeys(sizes.values()))
        self._layers = self.attach(table, "layers", np.zeros(layers, records.LAYER))
        self._layers["pool"] = EMPTY
        for layer, size in sizes.items():
            self._layers["pool"][layer] = slot_sizes.index(size)
            self._layers["expert_bytes"][layer] = geometry.sizes[layer]
        self.entries = self.attach(table, "entries", np.zeros(layers * experts, records.ENTRY))
        self.entries["layer"], self.entries["slot"] = np.arange(layers).repeat(experts), EMPTY
        self.pool_of = self._layers["pool"].repeat(experts)  # by key
        self.pools = self.attach(table, "pools", np.zeros(len(slot_sizes), records.POOL))
        self.pools["slot_size"], self.pools["ranked_at"] = slot_sizes, -1
        self.most_slots = counts = np.bincount(self.pool_of[self.pool_of != EMPTY])  # by pool
        self._free_slots = [
            self.attach(pool, "free_slots", np.zeros(count, np.int32))
            for pool, count in zip(self.pools, counts, strict=True)
        ]
        # Slots are granted in one fixed order, so more capacity never makes any pool smaller.
        fullness = np.concatenate([[], *(np.arange(count) / count for count in counts)])
        self._buyers = np.arange(len(counts)).repeat(counts)[fullness.argsort(kind="stable")]
        self._costs = np.cumsum(self.pools["slot_size"][self._buyers])

        self.on("on_stranger", _refuse)
        self._lay_out_policy(chosen)
        self._lay_out_loader()

    def attach(self, record: Any, field: str, array: NDArray[Any]) -> NDArray[Any]:
        """Give a field of the table this array's address."""
        record[field] = array.ctypes.data
        self._referents.append(array)
        return array

    def on(self, field: str, function: Callable[..., object]) -> None:
        """Have kernels call `function` with four integers. What it raises waits for `check`."""

        def guarded(*arguments: int) -> None:
            try:
                function(*arguments)
                self.table["interrupted"] = False
            except BaseException as error:
                self._error = error

        self._referents.append(callback := _CALLBACK(guarded))
        self.table[field] = ctypes.cast(callback, ctypes.c_void_p).value

    def check(self) -> None:
        """If a kernel has raised Interrupted since the last call, raise the reason."""
        error, self._error = self._error, None
        if error:
            raise error from error.__cause__

    def call(self, kernel: Callable[..., Any], *arguments: object) -> Any:
        """Run a kernel on the table."""
        try:
            return kernel(self.address, *arguments)
        except Interrupted:
            self.check()
            raise

    def cached(self) -> NDArray[np.bool_]:
        """[layers, experts]: which experts have a slot."""
        shape = self.geometry.layers, self.geometry.experts
        return (self.entries["state"] != ABSENT).reshape(shape)  # type: ignore[no-any-return]

    def observe(self, layer: int, routes: Ints) -> None:
        self.call(self._kernels.observe, layer, routes)

    def change(self, key: int, state: int) -> bool:
        """Set an expert's state, evicting if it needs a slot. Returns False if it can have none."""
        return bool(self.call(self._kernels.change, key, state))

    def quotas(self, capacity: int) -> list[int]:
        if capacity < (smallest := self.pools["slot_size"].sum()):
            raise WoodstarError(
                f"An expert cache of {capacity} bytes is too small: it needs {smallest}"
            )
        bought = self._buyers[: np.searchsorted(self._costs, capacity, side="right")]
        return list(np.bincount(bought, minlength=len(self.pools)).tolist())

    def resize(self, capacity: int) -> list[tuple[int, int]]:
        """Evict what no longer fits. Returns the keys that moved down, with their former slots.

        In a pool that shrinks, every expert must be absent or ready.
        """
        quotas, slots = self.quotas(capacity), self.entries["slot"]
        moves: list[tuple[int, int]] = []
        surplus = self.pools["quota"] - self.pools["free"] - quotas
        for number, count in enumerate(surplus):  # A policy may raise, so nothing has moved yet.
            self.call(self._kernels.evict, number, int(count))
        for number, (pool, quota) in enumerate(zip(self.pools, quotas, strict=True)):
            keys = self._cached_keys(number)
            is_free = np.ones(self.most_slots[number], np.bool_)
            is_free[slots[keys]] = False
            free, outside = np.flatnonzero(is_free[:quota]), keys[slots[keys] >= quota]
            moves += zip(outside.tolist(), slots[outside].tolist(), strict=True)
            slots[outside], free = free[: len(outside)], free[len(outside) :]
            self._free_slots[number][: len(free)] = free[::-1]  # The lowest is taken first.
            pool["quota"], pool["free"] = quota, len(free)
        self.fits = self.table["fits"] = quotas == self.most_slots.tolist()
        return moves

    def close(self) -> None:
        """From now on no layer has experts, so that none is served from memory that is gone."""
        self.table["layer_count"] = 0

    def _cached_keys(self, pool: int) -> NDArray[np.int64]:
        return np.flatnonzero((self.pool_of == pool) & (self.entries["state"] != ABSENT))

    def _lay_out_policy(self, policy: int | Policy) -> None:
        layers, experts, forecast = (
            self.geometry.layers,
            self.geometry.experts,
            self.table["forecast"],
        )
        self.table["policy"] = policy if isinstance(policy, int) else records.IN_PYTHON
        forecast["layer"], tokens = layers, records.REMEMBERED_TOKENS
        self.attach(forecast, "history", np.zeros((layers, tokens, records.RANKS), np.int32))
        self.attach(forecast, "overlaps", np.zeros((layers, tokens), np.uint8))
        self.attach(forecast, "likeness", np.zeros(tokens, np.int32))
        self.attach(forecast, "neighbours", np.zeros(records.NEIGHBOURS, np.int64))
        self.attach(forecast, "votes", np.zeros(experts + 1, np.float32))
        if isinstance(policy, int):
            return

        def observe(layer: int, address: int, rows: int, top_k: int) -> None:
            routes = np.frombuffer(ctypes.string_at(address, 4 * rows * top_k), np.int32)
            policy.observe(layer, routes.reshape(rows, top_k).copy())

        def rank(pool: int, *_: int) -> None:
            keys = self._cached_keys(pool)
            self.entries["worth"][keys] = policy.worth(keys)
            self._layers["floor"] = -np.inf

        self.on("on_observe", observe)
        self.on("on_rank", rank)

    def _lay_out_loader(self) -> None:
        table, experts = self.table, self.geometry.experts
        fetch, lookahead = table["fetch"], table["lookahead"]
        lists = (table, "distinct"), (fetch, "keys"), (fetch, "owners"), (lookahead, "predicted")
        for record, field in *lists, (lookahead, "kinds"), (lookahead, "guesses"):
            self.attach(record, field, np.zeros(experts, np.int64))
        self.attach(table, "dropped", np.zeros(len(self.entries), np.int64))
        self.attach(table, "spans", np.zeros(1, records.SPAN))
        table["span_count"], lookahead["layer"] = 1, EMPTY


def _refuse(layer: int, expert: int, *_: int) -> None:
    raise WoodstarError(f"Layer {layer} has no expert {expert}")
