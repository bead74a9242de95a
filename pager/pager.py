"""Brings a layer's experts into memory, and hands them to compute in waves.

All bookkeeping happens on the calling thread; reader threads only fill the slots they are given.
An expert is `_ready` or in `_loads`, never both, and a slot is reused only once no read touches it.
Waves come in the order of their reads, so without prefetch the cache's contents do not depend on
timing, and a replay finds the same misses.
"""

from collections import deque
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.answers import REHEARSED_TOKENS, Answers
from woodstar.pager.cache import Cache
from woodstar.pager.dense import DenseExtents, Ring
from woodstar.pager.disk import IO_THREADS, Disk, Load
from woodstar.pager.lookahead import Lookahead
from woodstar.pager.policies import Ints, find_policy
from woodstar.pager.readers import open_readers
from woodstar.pager.slots import ExpertExtents, Resident, Slots, all_extents, geometry_of
from woodstar.pager.steps import NOBODY, Steps
from woodstar.traces.errors import WoodstarError
from woodstar.traces.events import Cause, Evict, Prefetch, Resize, Route, Span
from woodstar.traces.hooks import Hooks


class Pager:
    """One thread at a time may call it; `cached` is safe from any.

    `read_limit` is in bytes a second for each drive. `mirrors` are folders on other drives that
    hold copies of the checkpoint's files. The layers in `dense` take turns in `ring`, whose memory
    is not part of `capacity`.
    """

    def __init__(
        self,
        expert_extents: ExpertExtents,
        capacity: int,
        *,
        dense: DenseExtents | None = None,
        reader: str = "auto",
        policy: str = "default",
        prefetch: bool = True,
        io_threads: int | None = None,
        read_limit: float | None = None,
        mirrors: Sequence[Path] = (),
        hooks: Hooks | None = None,
    ) -> None:
        io_threads = IO_THREADS if io_threads is None else io_threads
        if io_threads < 1 or (read_limit is not None and read_limit <= 0):
            raise WoodstarError("The number of IO threads and the read limit must be above zero")
        self.hooks = hooks or Hooks()
        self.geometry = geometry = geometry_of(expert_extents)
        self.capacity = 0
        self._settled: list[int] | None = None  # the quotas, unless the last resize failed
        self._prefetch = prefetch
        self._warming = False
        ranking = find_policy(policy)(geometry.layers, geometry.experts)
        self._cache = Cache(geometry, ranking, self._evicted)
        self._slots = Slots(expert_extents, self._cache)
        self._steps = Steps(self.hooks, REHEARSED_TOKENS * len(expert_extents))
        self.answers = Answers(geometry, self._cache, self._steps, self.hooks)
        self._lookahead = Lookahead()
        self._ready: dict[int, dict[int, Resident]] = {layer: {} for layer in expert_extents}
        self._loads: dict[int, Load] = {}
        self._cancelled: set[int] = set()  # loads whose last pieces may be in flight
        # The layer being fetched: keys in use by compute, being read, and waiting for a slot.
        self._wave: list[int] = []
        self._coming: deque[int] = deque()
        self._waiting: deque[int] = deque()
        self._owners: dict[int, Span] = {}
        # The layer being predicted, likewise.
        self._predicted: int | None = None
        self._guessed: list[int] = []
        self._guesses_waiting: deque[int] = deque()

        self._cache.quotas(capacity)  # refuses too little before anything is opened
        extents = chain(all_extents(expert_extents), *(dense or {}).values())
        self._readers = open_readers(reader, extents, mirrors)
        self.reader = self._readers[0].name
        self._disk = Disk(self._readers, io_threads, read_limit, self.hooks)
        self.ring = Ring(dense or {}, self._disk, self._steps)
        self.hooks.settings["pager"] = {
            "reader": self.reader,
            "policy": policy,
            "prefetch": prefetch,
            "io_threads": io_threads,
            "read_limit": read_limit,
            "drives": len(self._readers),
            "initial_capacity": capacity,
            "experts": geometry.experts,
            "expert_bytes": {str(layer): size for layer, size in geometry.sizes.items()},
        }
        self.resize(capacity)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def fits(self) -> bool:
        """Whether every expert has a slot."""
        return self._cache.fits

    @property
    def resident_bytes(self) -> int:
        """The memory of all slots that are in use, being filled, or claimed by `warm`."""
        return self._slots.resident_bytes

    def cached(self) -> NDArray[np.bool_]:
        """[layers, experts]: which experts have a slot."""
        grid = np.zeros((self.geometry.layers, self.geometry.experts), np.bool_)
        grid.put(list(self._cache.slots), True)
        return grid

    def begin_step(self, spans: Sequence[Span]) -> None:
        """Call before a forward pass, with the owners of its rows in row order."""
        self._verify()
        self._steps.begin(spans)
        self.warm()

    def end_step(self) -> None:
        """Call after the pass, also a failed one. If this raises, the pass's results are void."""
        self._abandon_layer()
        self._judge_guesses(None, ())
        self._steps.end()
        self._verify()

    def fetch(
        self, layer: int, routes: Ints, rows: Ints | None = None, above: Collection[int] = ()
    ) -> Iterator[Sequence[Resident]]:
        """Start the reads for `routes` [rows, top_k]. The result yields each expert once.

        A wave is valid until the next one is asked for, or the next fetch. If `routes` covers
        only some of the step's rows, `rows` lists them in ascending order. Experts that a tier
        `above` holds are left out, and count as hits.
        """
        if self._wave or self._coming or self._waiting:
            self._abandon_layer()
        steps, ready = self._steps, self._ready[layer]
        chosen: list[int] = routes.ravel().tolist()
        if len(steps.spans) == 1 and not (above or self._guessed):  # the hot path of decode
            hits = chosen if len(set(chosen)) == len(chosen) else list(dict.fromkeys(chosen))
            try:
                wave = [ready[expert] for expert in hits]
            except KeyError:
                wave = []
            if wave:
                (request, phase, _), top_k = steps.spans[0], routes.shape[1]
                route = Route(steps.number, request, phase, layer, top_k, chosen, hits, ())
                if self._cache.fits:
                    self.hooks.emit(route)
                else:
                    self._cache.observe(layer, routes)
                    steps.report(route)
                    self._judge_guesses(layer, hits)
                    self._lookahead.note_misses(0)
                    self._hold(layer, hits)
                return iter((wave,))
        needed = dict.fromkeys(chosen)
        for expert in above:
            del needed[expert]
        self._collect(layer, [expert for expert in needed if expert not in ready])
        self._cache.observe(layer, routes)
        self._owners = steps.routed(layer, routes.shape[1], chosen, rows, self._near(layer, above))
        return self._waves(self._start_layer(layer, needed))

    def wants_lookahead(self, layer: int) -> bool:
        """Whether a prediction of `layer`'s routes would pay for itself."""
        return (
            not self._cache.fits
            and self._prefetch
            and layer in self._ready
            and self._lookahead.wanted(self._steps.number, self._cache.rows, self._disk.rate)
        )

    def lookahead(self, layer: int, predicted: Ints, above: Collection[int] = ()) -> None:
        """Read `layer`'s likely experts in idle disk time. Call right after the fetch before it."""
        self._judge_guesses(None, ())
        if self._prefetch:
            first, self._predicted = layer * self._cache.experts, layer
            likely = self._lookahead.choose(predicted, self._near(layer, above))
            keys = (first + expert for expert in likely if 0 <= expert < self._cache.experts)
            self._guesses_waiting.extend(key for key in keys if key not in self._loads)
            self._admit()

    def warm(self) -> None:
        """If every expert fits, read them all in idle disk time. The first step does this too.

        If not, the cache's memory is claimed until the first read.
        """
        if self._prefetch and not self._cache.fits and self.reader == "direct":
            self._slots.claim()
        if self._prefetch and self._cache.fits and not self._warming:
            self._warming = True
            for layer in self._ready:
                keys = range(layer * self._cache.experts, (layer + 1) * self._cache.experts)
                absent = deque(key for key in keys if key not in self._cache.slots)
                self._submit(self._cache.admit(absent), "warm")

    def empty(self) -> None:
        """Drop all experts but one of each size, and have the cache's memory claimed on return."""
        capacity = self.capacity
        self.resize(self.geometry.smallest_capacity)
        self.resize(capacity)
        if self.reader == "direct":
            self._slots.claim_again()

    def resize(self, capacity: int) -> None:
        """Change the capacity between steps. Memory above it is back with the OS on return.

        If it raises, every expert that is still cached is whole, and it may be called again.
        """
        usable = min(capacity, self._slots.limit)
        quotas = self._cache.quotas(usable)
        if quotas != self._settled:
            self._settled = None
            if quotas < [pool.quota for pool in self._cache.pools]:
                self._abandon_layer()
                self._judge_guesses(None, ())
                self._cancel(self._loads)
                self._reap(wait=True)
                self._warming = False
            moves = self._cache.resize(usable)
            self.hooks.emit(Resize(self._steps.number, usable))
            self._move(moves)
            self._slots.trim()
        self.capacity, self._settled = capacity, quotas

    def close(self) -> None:
        self._disk.close()
        for reader in self._readers:
            reader.close()
        self._ready.clear()
        self._slots.close()
        self.ring.close()

    def _move(self, moves: list[tuple[int, int]]) -> None:
        """Bring experts' bytes to their new slots. After a failure, the rest are evicted."""
        try:
            while moves:
                self._slots.move(*moves[-1], self._readers[0])
                self._make_ready(moves.pop()[0])
        finally:
            for key, _ in moves:
                self._cache.discard(key)
                self._evicted(key)

    def _near(self, layer: int, above: Collection[int]) -> Collection[int]:
        """The experts that need no read."""
        return self._ready[layer].keys() | above if above else self._ready[layer]

    def _collect(self, layer: int, absent: list[int]) -> None:
        """Settle the earlier loads of these experts that are over, whole or not."""
        for expert in absent:
            if not 0 <= expert < self._cache.experts:
                raise WoodstarError(f"Layer {layer} has no expert {expert}")
            key = layer * self._cache.experts + expert
            load = self._loads.get(key)
            if load and (load.cancelled or (load.cause == "warm" and load.finished)):
                self._disk.wait(load)
                self._retire(key)

    def _start_layer(self, layer: int, needed: dict[int, None]) -> list[Resident]:
        """Queue what is missing, and return the experts that are here already."""
        ready, first = self._ready[layer], layer * self._cache.experts
        self._lookahead.note_misses(len(self._owners) * self.geometry.sizes[layer])
        hits = [expert for expert in needed if expert in ready]
        self._hold(layer, hits)
        self._coming.extend(self._judge_guesses(layer, needed))
        for expert in self._owners:
            if first + expert not in self._loads:
                self._waiting.append(first + expert)
            elif first + expert not in self._coming:
                self._coming.append(first + expert)
        for key in self._coming:
            self._disk.promote(self._loads[key], self._steps.number, self._owners[key - first])
        self._admit()
        return [ready[expert] for expert in hits]

    def _hold(self, layer: int, hits: list[int]) -> None:
        first = layer * self._cache.experts
        self._wave = [first + expert for expert in hits]
        self._cache.held.update(self._wave)

    def _waves(self, wave: list[Resident]) -> Iterator[Sequence[Resident]]:
        while True:
            if wave:
                yield wave
            self._release_wave(cached=bool(wave) and wave[0].expert not in self._owners)
            if not self._coming and self._waiting:  # cancelled reads hold every slot
                self._reap(wait=True)
                self._admit()
            if not self._coming:
                return
            wave = self._next_wave()

    def _release_wave(self, cached: bool) -> None:
        """Experts that were read go one by one, so that grouping cannot change what is evicted."""
        if cached or not self._waiting:
            self._cache.release(self._wave)
            self._admit()
        else:
            for key in self._wave:
                self._cache.release([key])
                self._admit()
        self._wave = []

    def _next_wave(self) -> list[Resident]:
        load = self._loads[self._coming[0]]
        self._steps.wait(self._disk, load, self._owners[load.expert])
        # While reads wait for slots, a small wave gives its slots back sooner.
        starved = self._waiting or self._guesses_waiting
        window = self._cache.window(self._cache.pool_of[load.layer])
        most = max(1, window // 4) if starved else len(self._coming)
        wave: list[Resident] = []
        while self._coming and len(wave) < most and self._loads[self._coming[0]].arrived:
            self._wave.append(self._coming.popleft())
            del self._loads[self._wave[-1]]
            wave.append(self._make_ready(self._wave[-1]))
        return wave

    def _admit(self) -> None:
        """Start every read that can have a slot. Guesses wait until all needed reads have one."""
        if self._cancelled:
            self._reap(wait=False)
        if self._waiting:
            self._coming.extend(self._submit(self._cache.admit(self._waiting), "demand"))
        if self._guesses_waiting and not self._waiting:
            self._guessed += self._submit(self._cache.admit(self._guesses_waiting), "prefetch")

    def _submit(self, keys: list[int], cause: Cause) -> list[int]:
        for key in keys:
            layer, expert = divmod(key, self._cache.experts)
            if cause == "demand":
                owner, sure = self._owners[expert], True
            elif cause == "prefetch":
                owner, sure = self._steps.spans[0], self._lookahead.is_sure(expert)
            else:
                owner, sure = NOBODY, False
            pieces = self._slots.pieces(key)
            self._loads[key] = Load(layer, expert, self._steps.number, owner, cause, sure, pieces)
        if keys:
            self._disk.submit([self._loads[key] for key in keys])
        return keys

    def _judge_guesses(self, layer: int | None, needed: Container[int]) -> list[int]:
        """Cancel the guesses that `layer` does not need, and return those that it does."""
        if self._predicted is None:
            return []
        loads = {key: self._loads[key] for key in self._guessed if key in self._loads}
        if layer == self._predicted:
            begun = sum(load.issued > 0 for load in loads.values())
            self._lookahead.score(needed, len(loads), begun)
        right = [k for k, load in loads.items() if load.layer == layer and load.expert in needed]
        self._cancel(key for key in loads if key not in right)
        for key, load in loads.items():
            if load.issued:
                origin = self._steps.origin(load.owner)
                self.hooks.emit(
                    Prefetch(*origin, load.layer, load.expert, key in right, load.issued)
                )
        self._predicted, self._guessed = None, []
        self._guesses_waiting.clear()
        return right

    def _abandon_layer(self) -> None:
        """Let go of whatever a consumer that stopped early left behind."""
        self._cache.release(self._wave)
        self._cancel(self._coming)
        self._wave = []
        self._coming.clear()
        self._waiting.clear()

    def _cancel(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._disk.cancel(self._loads[key])
            self._cancelled.add(key)

    def _reap(self, wait: bool) -> None:
        for key in list(self._cancelled):
            if wait:
                self._disk.wait(self._loads[key])
            if self._loads[key].finished:
                self._retire(key)

    def _retire(self, key: int) -> None:
        """A finished load that nobody waits for joins the cache if it is whole."""
        self._cancelled.discard(key)
        if self._loads.pop(key).arrived:
            self._make_ready(key)
            self._cache.release([key])
        else:
            self._cache.discard(key)

    def _make_ready(self, key: int) -> Resident:
        resident = self._slots.resident(key)
        self._ready[key // self._cache.experts][resident.expert] = resident
        return resident

    def _evicted(self, key: int) -> None:
        layer, expert = divmod(key, self._cache.experts)
        del self._ready[layer][expert]
        self.hooks.emit(Evict(*self._steps.origin(), layer, expert))

    def _verify(self) -> None:
        for reader in self._readers:
            reader.verify_resident()
