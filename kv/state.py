"""One sequence's state. `keys` is its only description: exactly those positions are valid.

A step is `reserve`, the model's writes, then `record`; after a failed one, `rollback`. Rows past
the record mean nothing, so a failed step cannot spoil pages. It does spoil carried state, which is
written in place and so falls back to a snapshot. One thread at a time uses a state.
"""

from collections.abc import Iterable, Sequence

from woodstar.kv.keys import untainted
from woodstar.kv.layout import PAGE, pages_for
from woodstar.kv.pool import PagePool


class State:
    """Its attributes are for reading; only `exact` may be set, and only to False.

    Positions whose routes were changed serve this sequence alone: see `mark_rerouted`.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.keys: list[int] = []
        self.pages: list[int] = []  # the page table, with reserved pages at its end
        self.slot: int | None = None  # the carried state after `keys`
        self.snapshots: dict[int, int] = {}  # length -> slot, ascending
        self.exact = True  # False once it holds rows that other arithmetic made
        self.rerouted_at: int | None = None  # the first position whose routes were changed
        self.coming_snapshots: dict[int, int] = {}  # length -> slot, inside the next step
        self._reserved = 0  # the length up to which a step may write

    @classmethod
    def sharing(
        cls, pool: PagePool, keys: Sequence[int], pages: Sequence[int], slot: int | None
    ) -> "State":
        """A new holder of the pages, and of the slot, that `keys` describe."""
        state = cls(pool)
        state.keys, state.pages, state.slot = list(keys), list(pages[: pages_for(len(keys))]), slot
        pool.retain(state.pages, state.held_slots())
        state.snapshot()
        return state

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def shareable(self) -> int:
        """How many positions may be offered to other sequences on the strength of their keys."""
        return untainted(self.keys[: self.rerouted_at]) if self.exact else 0

    @property
    def at_risk(self) -> int:
        """How many of its positions a failed step would take with it."""
        return 0 if self.slot is None else len(self) - max(self.snapshots, default=0)

    @property
    def needs_slot(self) -> bool:
        """Whether its next positions need a slot of their own."""
        shared = self.slot is None or self.pool.slots.holders.item(self.slot) > 1
        return shared and bool(self.pool.layout.carried)

    def pages_needed(self, count: int) -> int:
        """How many pages `reserve(count)` would take from the pool."""
        pages, copy_tail, new_slot = self._needs(count)
        return pages + copy_tail + new_slot * self.pool.layout.carried_pages

    def reserve(self, count: int) -> None:
        """Make the next `count` positions writable, copying what is shared, or raise PoolFull."""
        pool = self.pool
        more, copy_tail, new_slot = needs = self._needs(count)
        pages, slots = pool.allocate(more + copy_tail, new_slot) if any(needs) else ([], [])
        if copy_tail:
            index = len(self) // PAGE
            shared, self.pages[index] = self.pages[index], pages.pop(0)
            pool.pages[self.pages[index]][:] = pool.pages[shared]
            pool.release([shared])
        self.pages += pages
        if new_slot:
            pool.slots[slots[0]][:] = 0 if self.slot is None else pool.slots[self.slot]
            self._replace_slot(slots[0])
        self._reserved = max(self._reserved, len(self.keys) + count)

    def reserve_in_place(self, count: int) -> bool:
        """`reserve`, if that takes nothing from the pool. Returns whether it did."""
        if fits := not any(self._needs(count)):
            self._reserved = max(self._reserved, len(self.keys) + count)
        return fits

    def reserve_snapshot(self, length: int) -> None:
        """Make room for a snapshot inside the next step, in ascending order, or raise PoolFull."""
        self.coming_snapshots[length] = self.pool.allocate(0, 1)[1][0]

    def record(self, keys: Iterable[int]) -> None:
        """Note that every layer has taken in these positions."""
        self.keys += map(int, keys)
        if self.coming_snapshots:
            self.snapshots |= self.coming_snapshots
            self.coming_snapshots = {}
        if len(self.keys) > self._reserved:
            self.release()
            raise RuntimeError("positions were fed without being reserved; the state is cleared")

    def mark_rerouted(self) -> None:
        """The positions that are recorded from now on are not what their keys would compute."""
        if self.rerouted_at is None:
            self.rerouted_at = len(self)

    def drop_rerouted(self) -> None:
        """Cut those positions, and give back what was reserved."""
        self.truncate(len(self) if self.rerouted_at is None else self.rerouted_at)

    def snapshot(self) -> None:
        """Keep the carried state of this length. The next `reserve` pays for the copy."""
        if self.slot is not None and self.keys and len(self) not in self.snapshots:
            self.pool.retain(slots=[self.slot])
            self.snapshots[len(self)] = self.slot
            self._reserved = len(self)

    def offer(self, *, snapshot: bool = True) -> tuple[int, list[int]]:
        """How many positions others can use, and the lengths of the snapshots in them."""
        if snapshot:
            self.snapshot()
        length = self.shareable
        ends = [end for end in self.snapshots if end <= length]
        return max(ends, default=0) if self.pool.layout.carried else length, ends

    def drop_snapshots(self, keep: int = 1) -> None:
        """Let go of all but the latest `keep`. A cache or a fork that has them keeps them."""
        older = list(self.snapshots)[: max(len(self.snapshots) - keep, 0)]
        self.pool.release(slots=[self.snapshots.pop(length) for length in older])

    def fork(self) -> "State":
        """An independent state with the same past. It takes no memory until either one writes."""
        self.snapshot()
        return self.fork_at_snapshot()

    def fork_at_snapshot(self) -> "State":
        """A fork that takes no new snapshot, and so ends at the latest if state is carried."""
        length = max(self.snapshots, default=0) if self.pool.layout.carried else len(self)
        twin = State(self.pool)
        twin.keys, twin.pages = self.keys[:length], self.pages[: pages_for(length)]
        twin.snapshots, twin.exact = self.snapshots.copy(), self.exact
        twin.rerouted_at, twin.slot = self.rerouted_at, self.snapshots.get(length)
        self.pool.retain(twin.pages, twin.held_slots())
        return twin

    def truncate(self, length: int) -> int:
        """Cut to `length`, or to the nearest snapshot before it. Returns the length kept."""
        length = min(length, len(self))
        if self.pool.layout.carried and (length < len(self) or not length):
            return self._return_to_snapshot(length)
        return self._cut(length)

    def rollback(self) -> int:
        """Keep what a failed or cancelled step left valid. Returns the length kept."""
        if self.pool.layout.carried:
            return self._return_to_snapshot(len(self))
        return self._cut(len(self))

    def release(self) -> None:
        """Give everything back. The state is then empty, and can be used again."""
        self.truncate(0)

    def held_slots(self) -> list[int]:
        current = [] if self.slot is None else [self.slot]
        return [*self.snapshots.values(), *self.coming_snapshots.values(), *current]

    def _needs(self, count: int) -> tuple[int, bool, bool]:
        """New pages; whether the last page must be copied; whether a new slot is needed."""
        if not count:
            return 0, False, False
        pool, (index, filled) = self.pool, divmod(len(self.keys), PAGE)
        return (
            max(index + pages_for(filled + count) - len(self.pages), 0),
            bool(filled and pool.pages.holders.item(self.pages[index]) > 1),
            self.needs_slot,
        )

    def _return_to_snapshot(self, limit: int) -> int:
        later = [length for length in self.snapshots if length > limit]
        self.pool.release(slots=[self.snapshots.pop(length) for length in later])
        length = max(self.snapshots, default=0)
        self.pool.retain(slots=[self.snapshots[length]] if length else [])
        self._replace_slot(self.snapshots.get(length))
        return self._cut(length)

    def _replace_slot(self, slot: int | None) -> None:
        self.pool.release(slots=[] if self.slot is None else [self.slot])
        self.slot = slot

    def _cut(self, length: int) -> int:
        self.pool.release(self.pages[pages_for(length) :], self.coming_snapshots.values())
        self.coming_snapshots = {}
        del self.pages[pages_for(length) :], self.keys[length:]
        self._reserved = length
        self.exact |= not length
        if self.rerouted_at is not None and length <= self.rerouted_at:
            self.rerouted_at = None
        return length
