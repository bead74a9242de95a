"""Admission with real reads: those that compute waits for, and guesses in the disk's idle time.

All bookkeeping happens on the calling thread, and reader threads only fill the slots they are
given. An entry keeps its slot while it has a load, so no read touches a slot that is reused.
"""

from collections import deque
from collections.abc import Collection, Container, Iterable, Iterator
from itertools import islice

from woodstar.pager.accounting import Steps
from woodstar.pager.admission import Admission
from woodstar.pager.cache import Entry, ExpertCache
from woodstar.pager.disk import Disk, Load
from woodstar.pager.policies import Ints
from woodstar.pager.prefetch import Lookahead
from woodstar.pager.slots import Resident, Slots
from woodstar.traces.events import NOBODY, Cause, Prefetch


class Loader(Admission):
    def __init__(self, cache: ExpertCache, slots: Slots, disk: Disk, steps: Steps) -> None:
        super().__init__(cache)
        self.lookahead = Lookahead()
        self._predicted: int | None = None  # the layer whose guesses have yet to be judged
        self._slots, self._disk, self._steps = slots, disk, steps
        self.guesses: list[Entry] = []  # that have been given a slot
        self._guesses_waiting: deque[Entry] = deque()
        self._cancelled: dict[Entry, Load] = {}  # whose last pieces may be in flight
        self._warming = False

    def hold(self, hits: list[Entry]) -> None:
        """The short form of `fetch`, for a layer whose experts are all ready."""
        self.abandon()
        self._wave = self._cache.hold(hits)

    def fetch(self, needed: list[Entry]) -> Iterator[list[Resident]]:
        for entry in needed:
            if entry.state == "guessed":
                self._demand(entry)
        return super().fetch(needed)

    def settle(self, needed: list[Entry]) -> None:
        """Finish with those of these experts' earlier loads that are over, whole or not."""
        for entry in needed:
            load = entry.load
            if load and (load.cancelled or (load.cause == "warm" and load.finished)):
                self._retire(entry, load)

    def guess(self, layer: int, predicted: Ints, above: Collection[int]) -> None:
        self.judge_guesses()
        self._predicted, entries = layer, self._cache.entries[layer]
        near = {expert for expert, entry in entries.items() if entry.contents}.union(above)
        chosen = self.lookahead.choose(predicted, near)
        likely = [entries[expert] for expert in chosen if 0 <= expert < self._cache.experts]
        self._guesses_waiting.extend([entry for entry in likely if entry.state == "absent"])
        self._admit()

    def judge_guesses(self, layer: int | None = None, needed: Container[int] = ()) -> None:
        """The guesses that `layer` needs become its first reads, and the others are cancelled."""
        if self._predicted is None:
            return
        loads = {entry: entry.load for entry in self.guesses if entry.load}
        if layer == self._predicted:
            begun = sum(load.issued > 0 for load in loads.values())
            self.lookahead.score(needed, len(loads), begun)
        for entry, load in loads.items():
            if not (used := entry.layer == layer and entry.expert in needed):
                self._cancel([entry])
            if load.issued:
                origin = self._steps.origin(load.owner)
                self._steps.emit(Prefetch(*origin, entry.layer, entry.expert, used, load.issued))
            if used:
                self._demand(entry)
        self._predicted, self.guesses = None, []
        self._guesses_waiting.clear()

    def warm(self) -> None:
        """Read every absent expert in idle disk time. They must all fit."""
        if not self._warming:
            self._warming = True
            for entries in self._cache.entries.values():
                every = map(entries.__getitem__, range(self._cache.experts))
                self._submit(deque(entry for entry in every if entry.state == "absent"), "warm")

    def abandon(self) -> None:
        """Let go of the last wave, and of whatever a consumer that stopped early left behind."""
        self._cache.release(self._wave)
        self._wave = []
        if self._coming or self._waiting:
            self._cancel(self._coming)
            self._coming, self._waiting = deque(), deque()

    def stop(self) -> None:
        """Cancel every read and wait for it, so that all experts are absent or ready."""
        self.abandon()
        self.judge_guesses()
        for entries in self._cache.entries.values() if self._warming else ():
            self._cancel(entries.values())
        self._warming = False
        self._reap(wait=True)

    def _admit(self) -> None:
        """Start every read that can have a slot. Guesses wait until all needed reads have one."""
        if self._cancelled:
            self._reap(wait=False)
        if self._waiting:
            self._coming.extend(self._submit(self._waiting, "demand"))
        if self._guesses_waiting and not self._waiting:
            self.guesses += self._submit(self._guesses_waiting, "prefetch")

    def _await_arrivals(self) -> int:
        if not self._coming:  # Cancelled reads hold every slot.
            self._reap(wait=True)
            self._admit()
        first, count = self._coming[0], 0
        assert first.load
        self._steps.wait(self._disk, first.load, first.owner)
        # While reads wait for slots, a small wave gives its slots back sooner.
        starved = self._waiting or self._guesses_waiting
        most = max(1, self._cache.window(first.pool) // 4) if starved else None
        for entry in islice(self._coming, most):
            if not (entry.load and entry.load.arrived):
                break
            entry.load, entry.contents, count = None, self._slots.resident(entry), count + 1
        return count

    def _submit(self, waiting: deque[Entry], cause: Cause) -> list[Entry]:
        """Begin to read as many of these as may have a slot now."""
        steps, loads = self._steps, []
        admitted = self._cache.admit(waiting, "loading" if cause == "demand" else "guessed")
        for entry in admitted:
            if cause == "demand":
                owner, sure = entry.owner, True
            elif cause == "prefetch":
                owner, sure = steps.spans[0], self.lookahead.is_sure(entry.expert)
            else:
                owner, sure = NOBODY, False
            pieces = self._slots.pieces(entry)
            entry.load = Load(entry.layer, entry.expert, steps.number, owner, cause, sure, pieces)
            loads.append(entry.load)
        if loads:
            self._disk.submit(loads)
        return admitted

    def _demand(self, entry: Entry) -> None:
        assert entry.load
        entry.state = "loading"
        self._coming.append(entry)
        self._disk.promote(entry.load, self._steps.number, entry.owner)

    def _cancel(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.load:
                self._disk.cancel(entry.load)
                entry.state, self._cancelled[entry] = "guessed", entry.load

    def _reap(self, wait: bool) -> None:
        for entry, load in list(self._cancelled.items()):
            if wait or load.finished:
                self._retire(entry, load)

    def _retire(self, entry: Entry, load: Load) -> None:
        """A load that nobody needs ends. Its expert joins the cache if it is whole."""
        self._disk.wait(load)
        self._cancelled.pop(entry, None)
        entry.load = None
        if load.arrived:
            entry.contents = self._slots.resident(entry)
            self._cache.release([entry])
        else:
            self._cache.discard(entry)
