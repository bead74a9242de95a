"""Which expert lies in which slot. Bookkeeping only, so that replay runs this very code.

Layers whose experts have about the same size share a pool of equal slots, so a slot is reused
without fragmentation or a trip to the OS. The slots of all pools together never exceed the
capacity. To a policy, an expert is its key: `layer * experts + expert`.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.disk import Load
from woodstar.pager.policies import Ints, Policy
from woodstar.traces.errors import WoodstarError
from woodstar.traces.events import NOBODY, Span

MAX_POOLS = 4
NEGLIGIBLE_WASTE = 0.01
# Reads may evict cached experts to run this far ahead of compute, by count or by bytes, whichever
# is more. They get only a share of the pool, so that a prefill leaves the hot experts alone.
WINDOW_EXPERTS, WINDOW_BYTES = 16, 64 << 20
WINDOW_SHARE, WINDOW_SHARE_ONE_ROW = 1 / 6, 1 / 24
EMPTY = -1

State: TypeAlias = Literal[
    "absent",  # It has no slot.
    "guessed",  # A read that nobody waits for has its slot. The read may have been cancelled.
    "loading",  # Compute waits for its read.
    "ready",  # It is whole. Only in this state can it be evicted.
    "held",  # Compute is using it.
]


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
    incoming: int = 0  # the number of its entries that are `incoming`


@dataclass(slots=True, eq=False)
class Entry:
    """All that is known about one expert."""

    layer: int
    expert: int
    pool: Pool
    state: State = "absent"
    slot: int = EMPTY
    incoming: bool = False  # from its admission until it is first released
    owner: Span = NOBODY  # the request that last missed it
    load: Load | None = None  # while it is guessed or loading
    contents: Any = None  # what compute is given, while it is ready or held


class _Entries(dict[int, Entry]):
    """A layer's entries by expert, each made when it is first needed."""

    def __init__(self, layer: int, experts: int, pool: Pool) -> None:
        self._layer, self._experts, self._pool = layer, experts, pool

    def __missing__(self, expert: int) -> Entry:
        if not 0 <= expert < self._experts:
            raise WoodstarError(f"Layer {self._layer} has no expert {expert}")
        return self.setdefault(expert, Entry(self._layer, expert, self._pool))


class ExpertCache:
    def __init__(
        self, geometry: Geometry, policy: Policy, evicted: Callable[[Entry], None] | None = None
    ) -> None:
        self.experts, self.policy, self._evicted = geometry.experts, policy, evicted
        self.fits = False
        self.reads_ahead = True  # if not, each eviction waits for the last moment
        self.rows = 0  # in the current layer
        self._pinned = 0  # entries that have a slot and are not ready
        self._smallest = geometry.smallest_capacity
        sizes = geometry.slot_sizes()
        pools = {
            size: Pool(size, np.full(layers * self.experts, EMPTY))
            for size, layers in Counter(sizes.values()).items()
        }
        self.pools = list(pools.values())
        self.entries = {n: _Entries(n, self.experts, pools[size]) for n, size in sizes.items()}
        # Slots are granted in one fixed order, so more capacity never makes any pool smaller.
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

    def resize(self, capacity: int) -> list[tuple[Entry, int]]:
        """Evict what no longer fits. Returns the experts that moved down, with their former slots.

        In a pool that shrinks, every expert must be absent or ready.
        """
        quotas, moves = dict(zip(self.pools, self.quotas(capacity), strict=True)), []
        for pool, quota in quotas.items():  # A policy may raise, so nothing has moved yet.
            self._evict(pool, pool.quota - len(pool.free) - quota)
        for pool, quota in quotas.items():
            pool.free = np.flatnonzero(pool.keys[:quota] == EMPTY)[::-1].tolist()
            for slot in (quota + np.flatnonzero(pool.keys[quota:] != EMPTY)).tolist():
                layer, expert = divmod(int(pool.keys[slot]), self.experts)
                pool.keys[slot] = EMPTY
                self._place(entry := self.entries[layer][expert])
                moves.append((entry, slot))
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

    def admit(self, waiting: deque[Entry], state: State) -> list[Entry]:
        """Give slots to as many of one layer's waiting experts as may have one now."""
        if not waiting:
            return []
        pool = waiting[0].pool
        self._evict(pool, min(len(waiting), self.window(pool) - pool.incoming) - len(pool.free))
        admitted = [waiting.popleft() for _ in range(min(len(waiting), len(pool.free)))]
        for entry in admitted:
            self._place(entry)
            entry.state, entry.incoming = state, True
        pool.incoming += len(admitted)
        self._pinned += len(admitted)
        return admitted

    def hold(self, ready: list[Entry]) -> list[Entry]:
        for entry in ready:
            entry.state = "held"
        self._pinned += len(ready)
        return ready

    def release(self, entries: Iterable[Entry]) -> None:
        """Make experts that were admitted or held ready."""
        for entry in entries:
            self._pinned -= 1
            entry.pool.incoming -= entry.incoming
            entry.state, entry.incoming = "ready", False

    def discard(self, entry: Entry) -> None:
        """Free an expert's slot. No read may be touching it."""
        if entry.state != "ready":
            self.release([entry])
        entry.pool.keys[entry.slot] = EMPTY
        entry.pool.free.append(entry.slot)
        entry.state, entry.slot, entry.contents = "absent", EMPTY, None

    def _place(self, entry: Entry) -> None:
        entry.slot = entry.pool.free.pop()
        entry.pool.keys[entry.slot] = entry.layer * self.experts + entry.expert

    def _evict(self, pool: Pool, count: int) -> None:
        if count <= 0:
            return
        keys = pool.keys[: pool.quota]
        keys = keys[keys != EMPTY]
        worth = np.asarray(self.policy.worth(keys))
        if enough := min(len(keys), count + self._pinned):
            cheapest = np.argpartition(worth, enough - 1)[:enough]
            ranked = keys[cheapest[np.argsort(worth[cheapest], kind="stable")]].tolist()
            entries = [self.entries[key // self.experts][key % self.experts] for key in ranked]
            for entry in [entry for entry in entries if entry.state == "ready"][:count]:
                self.discard(entry)
                if self._evicted:
                    self._evicted(entry)
