"""Brings a layer's experts into memory, and hands them to compute in waves."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, filterfalse
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.accounting import Steps
from woodstar.pager.admission import contents_of
from woodstar.pager.cache import EMPTY, Entry, ExpertCache
from woodstar.pager.dense import DenseExtents, Ring
from woodstar.pager.disk import IO_THREADS, Disk
from woodstar.pager.loader import Loader
from woodstar.pager.policies import Ints, find_policy
from woodstar.pager.readers import open_readers
from woodstar.pager.route_history import RouteHistory
from woodstar.pager.slots import ExpertExtents, Resident, Slots, all_extents, geometry_of
from woodstar.traces.errors import WoodstarError
from woodstar.traces.events import Evict, Resize, Route, Span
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
        reader: str = "direct",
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
        ranking = find_policy(policy)(geometry.layers, geometry.experts)
        self._cache = ExpertCache(geometry, ranking, self._evicted)
        self._slots = Slots(expert_extents, self._cache.pools)
        self._steps = Steps(self.hooks)
        self.route_history = RouteHistory(self._cache, self._steps)
        self._cache.quotas(capacity)  # This refuses too little before any file is opened.
        extents = chain(all_extents(expert_extents), *(dense or {}).values())
        self._readers = open_readers(reader, extents, mirrors)
        self.reader = self._readers[0].name
        self._disk = Disk(self._readers, io_threads, read_limit, self.hooks)
        self._loader = Loader(self._cache, self._slots, self._disk, self._steps)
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
        for keys in (pool.keys.copy() for pool in self._cache.pools):
            grid.put(keys[keys != EMPTY], True)
        return grid

    def begin_step(self, spans: Sequence[Span]) -> None:
        """Call before a forward pass, with the owners of its rows in row order."""
        self._verify()
        self._steps.begin(spans)
        self.warm()

    def end_step(self) -> None:
        """Call after the pass, also a failed one. If this raises, the pass's results are void."""
        self._loader.abandon()
        self._loader.judge_guesses()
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
        cache, loader, steps = self._cache, self._loader, self._steps
        chosen: list[int] = routes.ravel().tolist()
        experts = dict.fromkeys(filterfalse(above.__contains__, chosen) if above else chosen)
        entries, top_k = cache.entries[layer], routes.shape[1]
        needed = list(map(entries.__getitem__, experts))
        wave = list(map(contents_of, needed))
        all_hit = len(steps.spans) == 1 and wave and all(wave) and not above  # decode's hot path
        if all_hit and not loader.guesses:
            request, phase, _ = steps.spans[0]
            route = Route(steps.number, request, phase, layer, top_k, chosen, [*experts], ())
            if cache.fits:
                self.hooks.emit(route)
            else:
                cache.observe(layer, routes)
                self.route_history.report(route)
                loader.lookahead.note_misses(0)
                loader.judge_guesses(layer, experts)
                loader.hold(needed)
            return iter((wave,))
        loader.abandon()
        loader.settle(needed)
        cache.observe(layer, routes)
        missed = {entry.expert for entry in needed if entry.state != "ready"}
        for span, route in steps.routes(layer, top_k, chosen, rows, missed):
            self.route_history.report(route)
            for expert in route.misses:
                entries[expert].owner = span
        loader.lookahead.note_misses(len(missed) * self.geometry.sizes[layer])
        loader.judge_guesses(layer, experts)
        return loader.fetch(needed)

    def wants_lookahead(self) -> bool:
        """Whether predictions of routes would pay for themselves in the step that has begun."""
        if not self._prefetch or self._cache.fits:
            return False
        step, rows = self._steps.number, sum(span.rows for span in self._steps.spans)
        return self._loader.lookahead.wanted(step, rows, self._disk.rate)

    def lookahead(self, layer: int, predicted: Ints, above: Collection[int] = ()) -> None:
        """Read `layer`'s likely experts in idle disk time. Call right after the fetch before it."""
        if self._prefetch:
            self._loader.guess(layer, predicted, above)

    def warm(self) -> None:
        """If every expert fits, read them all in idle disk time. The first step does this too.

        If not, the cache's memory is claimed until the first read.
        """
        if self._prefetch and self._cache.fits:
            self._loader.warm()
        elif self._prefetch and self.reader == "direct":
            self._slots.claim()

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
                self._loader.stop()
            moves = self._cache.resize(usable)
            self.hooks.emit(Resize(self._steps.number, usable))
            self._move(moves)
            self._slots.trim()
        self.capacity, self._settled = capacity, quotas

    def close(self) -> None:
        self._disk.close()
        for reader in self._readers:
            reader.close()
        self._cache.entries.clear()
        self._slots.close()
        self.ring.close()

    def _move(self, moves: list[tuple[Entry, int]]) -> None:
        """Bring experts' bytes to their new slots. After a failure, the rest are evicted."""
        try:
            while moves:
                self._slots.move(*moves[-1], self._readers[0])
                moves.pop()
        finally:
            for entry, _ in moves:
                self._cache.discard(entry)
                self._evicted(entry)

    def _evicted(self, entry: Entry) -> None:
        self.hooks.emit(Evict(*self._steps.origin(), entry.layer, entry.expert))

    def _verify(self) -> None:
        for reader in self._readers:
            reader.verify_resident()
