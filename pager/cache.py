"""Which expert lies in which slot. Bookkeeping only, so that replay runs this very code.

Layers whose experts have about the same size share a pool of equal slots, so a slot is reused
without fragmentation or a trip to the OS. The slots of all pools together never exceed the
capacity. A held expert is never evicted. An expert's key is `layer * experts + expert`.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.policies import Ints, Policy
from woodstar.traces.errors import WoodstarError

MAX_POOLS = 4
NEGLIGIBLE_WASTE = 0.01
# How far reads may run ahead of compute at the cost of cached experts: the larger of these two,
# but only a part of the pool, so that a prefill streams past the hot experts.
WINDOW_EXPERTS, WINDOW_BYTES = 16, 64 << 20
WINDOW_SHARE, WINDOW_SHARE_ONE_ROW = 1 / 6, 1 / 24
EMPTY = -1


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


@dataclass(slots=True, eq=False)
class Pool:
    slot_size: int
    keys: NDArray[np.int64]  # by slot; as long as the pool could ever get
    quota: int = 0
    free: list[int] = field(default_factory=list)
    incoming: set[int] = field(default_factory=set)  # admitted, and not yet released


class Cache:
    def __init__(
        self, geometry: Geometry, policy: Policy, evicted: Callable[[int], None] = lambda _: None
    ) -> None:
        self.experts = geometry.experts
        self.policy = policy
        self.slots: dict[int, int] = {}  # by key
        self.held: set[int] = set()
        self.fits = False
        self.reads_ahead = True  # if not, each eviction waits for the last moment
        self.rows = 0  # in the current layer
        self._evicted = evicted
        self._smallest = geometry.smallest_capacity
        sizes = geometry.slot_sizes()
        pools = {
            size: Pool(size, np.full(layers * self.experts, EMPTY))
            for size, layers in Counter(sizes.values()).items()
        }
        self.pools = list(pools.values())
        self.pool_of = {layer: pools[size] for layer, size in sizes.items()}
        # Capacity buys slots in this order: every pool grows in step, and none ever shrinks.
        counts = np.array([len(pool.keys) for pool in self.pools], np.int64)
        fullness = np.concatenate([[], *(np.arange(count) / count for count in counts)])
        self._buyers = np.arange(len(counts)).repeat(counts)[fullness.argsort(kind="stable")]
        self._costs = np.cumsum(np.array(list(pools), np.int64)[self._buyers])

    def quotas(self, capacity: int) -> list[int]:
        if capacity < self._smallest:
            raise WoodstarError(
                f"An expert cache of {capacity} bytes is too small: it needs {self._smallest}"
            )
        bought = self._buyers[: np.searchsorted(self._costs, capacity, side="right")]
        return list(np.bincount(bought, minlength=len(self.pools)).tolist())

    def resize(self, capacity: int) -> list[tuple[int, int]]:
        """Evict what no longer fits. Returns (key, former slot) of experts that had to move down.

        Nothing may be held in a pool that shrinks.
        """
        quotas, moves = dict(zip(self.pools, self.quotas(capacity), strict=True)), []
        for pool, quota in quotas.items():  # all before any move, since a policy may raise
            self._evict(pool, pool.quota - len(pool.free) - quota)
        for pool, quota in quotas.items():
            pool.free = np.flatnonzero(pool.keys[:quota] == EMPTY)[::-1].tolist()
            for slot in (quota + np.flatnonzero(pool.keys[quota:] != EMPTY)).tolist():
                key, pool.keys[slot] = int(pool.keys[slot]), EMPTY
                self._place(pool, key)
                moves.append((key, slot))
            pool.quota = quota
        self.fits = all(pool.quota == len(pool.keys) for pool in self.pools)
        return moves

    def observe(self, layer: int, routes: Ints) -> None:
        self.rows = len(routes)
        if not self.fits:
            self.policy.observe(layer, routes)

    def window(self, pool: Pool) -> int:
        """The most incoming experts for which others are evicted."""
        if not self.reads_ahead:
            return 1
        share = WINDOW_SHARE if self.rows > 1 else WINDOW_SHARE_ONE_ROW
        wanted = max(WINDOW_EXPERTS, WINDOW_BYTES // pool.slot_size)
        return max(2, min(wanted, int(pool.quota * share)))

    def admit(self, waiting: deque[int]) -> list[int]:
        """Give slots to as many of one layer's waiting keys as may have one now, and hold them."""
        if not waiting:
            return []
        pool = self.pool_of[waiting[0] // self.experts]
        self._evict(
            pool, min(len(waiting), self.window(pool) - len(pool.incoming)) - len(pool.free)
        )
        admitted = [waiting.popleft() for _ in range(min(len(waiting), len(pool.free)))]
        for key in admitted:
            self._place(pool, key)
        pool.incoming.update(admitted)
        self.held.update(admitted)
        return admitted

    def release(self, keys: Collection[int]) -> None:
        self.held.difference_update(keys)
        for pool in self.pools:
            pool.incoming.difference_update(keys)

    def discard(self, key: int) -> None:
        """Free the slot of an expert that never arrived whole."""
        self.release([key])
        self._vacate(self.pool_of[key // self.experts], key)

    def _place(self, pool: Pool, key: int) -> None:
        slot = self.slots[key] = pool.free.pop()
        pool.keys[slot] = key

    def _vacate(self, pool: Pool, key: int) -> None:
        slot = self.slots.pop(key)
        pool.keys[slot] = EMPTY
        pool.free.append(slot)

    def _evict(self, pool: Pool, count: int) -> None:
        if count <= 0:
            return
        keys = pool.keys[: pool.quota]
        keys = keys[keys != EMPTY]
        worth = np.asarray(self.policy.worth(keys))
        enough = min(len(keys), count + len(self.held))
        if enough:
            cheapest = np.argpartition(worth, enough - 1)[:enough]
            ranked = keys[cheapest[np.argsort(worth[cheapest], kind="stable")]].tolist()
            for key in [key for key in ranked if key not in self.held][:count]:
                self._vacate(pool, key)
                self._evicted(key)
