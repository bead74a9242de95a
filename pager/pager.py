"""Brings a layer's experts into memory, and hands them to compute in waves.

`fetch` and `lookahead` are each one call of a kernel, and compiled code can take the waves itself,
so neither a hit nor a miss needs Python. The work is done in `kernels.loader`.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from woodstar.pager import kernels
from woodstar.pager.accounting import Steps
from woodstar.pager.cache import ExpertCache
from woodstar.pager.dense import DenseExtents, Ring
from woodstar.pager.dense import sources as dense_sources
from woodstar.pager.event_log import EventLog
from woodstar.pager.handover import Handover
from woodstar.pager.kernels.table_records import ABSENT
from woodstar.pager.policies import Ints
from woodstar.pager.prefetch import Lookahead
from woodstar.pager.reads import ReadQueue
from woodstar.pager.route_history import RouteHistory
from woodstar.pager.rows import RowReader, RowTable
from woodstar.pager.rows import sources as row_sources
from woodstar.pager.slots import ExpertExtents, Slots, geometry_of, sources
from woodstar.pager.waves import ExpertWaves
from woodstar.traces.events import NO_REQUEST, Evict, Resize, Span
from woodstar.traces.hooks import Hooks

HEAD_START_LAYERS = 3
_NONE = np.empty(0, np.int32)


class Pager:
    """One thread at a time may call it; `cached` is safe from any.

    `read_limit` is in bytes a second for each drive. `mirrors` are folders on other drives that
    hold copies of the checkpoint's files. The layers in `dense` take turns in `ring`, and `rows`
    reads from `tables`. The memory of neither is part of `capacity`.
    """

    def __init__(
        self,
        expert_extents: ExpertExtents,
        capacity: int,
        *,
        dense: DenseExtents | None = None,
        tables: Collection[RowTable] = (),
        reader: str = "direct",
        policy: str = "default",
        prefetch: bool = True,
        io_threads: int | None = None,
        read_limit: float | None = None,
        mirrors: Sequence[Path] = (),
        hooks: Hooks | None = None,
    ) -> None:
        self.hooks = hooks = hooks or Hooks()
        self.geometry = geometry = geometry_of(expert_extents)
        self.capacity, self._prefetch, self._is_warming = 0, prefetch, False
        self._has_head_start = False
        self._settled: list[int] | None = None  # the quotas, unless the last resize failed
        dense, experts = dense or {}, sources(expert_extents, geometry)
        with ExitStack() as stack:
            self._slots = stack.enter_context(closing(Slots(geometry)))
            if prefetch and reader != "mmap":
                self._slots.claim_ahead(capacity)
            self._cache = cache = ExpertCache(geometry, policy)
            self._slots.attach(cache)
            cache.quotas(capacity)  # This refuses too little before any file is opened.
            self._loader, self._lookahead = kernels.load("loader"), Lookahead(cache)
            self.route_history, log = RouteHistory(cache, hooks), EventLog(cache, hooks)
            self._reads = reads = ReadQueue(
                [*experts, *dense_sources(dense), *row_sources(tables)],
                *(reader, mirrors, io_threads, read_limit),
                on_full=hooks.flush,
            )
            cache.table["queue"], self.reader = reads.address, reads.reader
            self._is_mapped = self.reader == "mmap"
            self._steps = Steps(hooks, cache)
            stack.callback(cache.close)
            self.ring = Ring(dense, reads, len(experts))
            stack.callback(self.ring.close)
            self.rows = RowReader(tables, reads, len(experts) + len(dense), cache.address)
            stack.callback(self.rows.close)
            stack.enter_context(hooks.draining(lambda: self.route_history.note(log.drain())))
            stack.enter_context(hooks.draining(reads.drain))
            stack.callback(reads.close)  # This comes first, so that its last reads are counted.
            self._waves = ExpertWaves(cache, reads, self._slots, expert_extents)
            self.handover = Handover(cache, reads, self._slots, self._steps, expert_extents)
            hooks.settings["pager"] = {
                "reader": self.reader,
                "policy": policy,
                "prefetch": prefetch,
                "io_threads": reads.depth,
                "read_limit": read_limit,
                "drives": reads.drives,
                "initial_capacity": capacity,
                "experts": geometry.experts,
                "expert_bytes": {str(layer): size for layer, size in geometry.sizes.items()},
            }
            self.resize(capacity)
            self.close = stack.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def fits(self) -> bool:
        """Whether every expert has a slot."""
        return self._cache.fits

    @property
    def step(self) -> int:
        """The number of the step that is running, or else of the next."""
        return self._steps.number

    @property
    def resident_bytes(self) -> int:
        """The memory of all slots that are in use, being filled, or claimed by `warm`."""
        return self._slots.resident_bytes

    def cached(self) -> NDArray[np.bool_]:
        """[layers, experts]: which experts have a slot."""
        return self._cache.cached()

    def slot_numbers(self) -> Ints:
        """[layers, experts]: a live view of each expert's slot, which is negative for none."""
        return self._cache.entries["slot"].reshape(self.geometry.layers, self.geometry.experts)

    def begin_step(self, spans: Sequence[Span]) -> None:
        """Call before a forward pass, with the owners of its rows in row order."""
        if self._is_mapped:
            self._reads.verify_mapped()
        if self._has_head_start:  # From here on, routers say what is needed.
            self._cache.call(self._loader.settle)
            self._has_head_start = False
        self._steps.begin(spans)
        if not self._is_warming:
            self.warm()

    def end_step(self, finished: bool = True) -> None:
        """Call after the pass, also a failed one. If this raises, the pass's results are void.

        A kernel can raise only a constant. If one has stopped the pass, this says why.
        """
        if not finished:
            self.rows.abandon()
        self.handover.after_step()
        has_failed = self._steps.end(finished)
        self._cache.check()
        if has_failed:
            self._reads.check()
        if self._is_mapped:
            self._reads.verify_mapped()

    def fetch(
        self, layer: int, routes: Ints, rows: Ints | None = None, above: Collection[int] = ()
    ) -> ExpertWaves:
        """Start the reads for `routes` [rows, top_k]. The result yields each expert once.

        A wave is valid until the next one is asked for, or the next fetch. If `routes` covers
        only some of the step's rows, `rows` lists them in ascending order. Experts that a tier
        `above` holds are left out, and count as hits.
        """
        rows = _NONE if rows is None else rows
        self._cache.call(self._loader.fetch, layer, routes, rows, self._listed(above))
        return self._waves

    def wants_lookahead(self) -> bool:
        """Whether predicting each next layer's routes would pay for itself in this step."""
        steps, paging = self._steps, self._prefetch and not self._cache.fits
        return paging and self._lookahead.wanted(steps.number, steps.rows, self._reads.rate)

    def lookahead(self, layer: int, predicted: Ints, above: Collection[int] = ()) -> None:
        """Read `layer`'s likely experts in idle disk time. Call right after the fetch before it."""
        if self._prefetch and layer in self.geometry.sizes:
            self._cache.call(self._loader.guess, layer, predicted, self._listed(above))

    @contextmanager
    def claiming(self) -> Iterator[None]:
        """Claim an empty cache's memory on another core, while the caller reads no expert."""
        if self._prefetch and self.reader == "direct" and not self.cached().any():
            self._slots.claim_ahead(self.capacity)
        try:
            yield
        finally:
            self._slots.trim()

    def warm(self) -> None:
        """If every expert fits, read them all in idle disk time. Each step does this too.

        If not, the cache's memory is claimed in the background.
        """
        if not self._prefetch or self._is_warming:
            return
        if self._cache.fits:
            self._cache.call(self._loader.warm, self.geometry.layers, NO_REQUEST)
            self._is_warming = True
        elif self.reader == "direct":
            self._slots.claim()

    def evict(self, experts: NDArray[np.bool_]) -> None:
        """Between steps, drop those marked in [layers, experts], unless every expert fits."""
        if not self._cache.fits:
            self._cache.call(self._loader.settle)
            self._drop(np.flatnonzero(experts & self.cached()).tolist())

    def head_start(self, request: int) -> None:
        """Until the next step, read the first layers into free slots, for a long prompt."""
        if self._prefetch and not self._cache.fits:
            layers = min(self.geometry.sizes) + HEAD_START_LAYERS
            self._cache.call(self._loader.warm, layers, request)
            self._has_head_start = True

    def empty(self) -> None:
        """Drop all experts but one of each size, and have the cache's memory claimed on return."""
        capacity = self.capacity
        self.resize(self.geometry.smallest_capacity)
        self.resize(capacity)
        if self.reader == "direct":
            self._slots.claim(wait=True)

    def resize(self, capacity: int) -> None:
        """Change the capacity between steps. Memory above it is back with the OS on return.

        If it raises, every expert that is still cached is whole, and it may be called again.
        """
        usable = min(capacity, self._slots.limit)
        quotas = self._cache.quotas(usable)
        if quotas != self._settled:
            self._settled = None
            if quotas < self._cache.pools["quota"].tolist():
                self._cache.call(self._loader.settle)
                self._is_warming = False
            moves = self._cache.resize(usable)
            self.hooks.emit(Resize(self._steps.number, usable))
            self._move(moves)
            self._slots.trim()
        self.capacity, self._settled = capacity, quotas

    def _listed(self, experts: Collection[int]) -> Ints:
        if not len(experts):
            return _NONE
        return np.array([e for e in experts if 0 <= e < self.geometry.experts], np.int32)

    def _move(self, moves: list[tuple[int, int]]) -> None:
        """Bring experts' bytes to their new slots. After a failure, the rest are evicted."""
        try:
            while moves:
                key, former = moves[-1]
                self._reads.move(key, self._slots.address(key, former), self._slots.address(key))
                moves.pop()
        finally:
            self._drop([key for key, _ in moves])

    def _drop(self, keys: list[int]) -> None:
        for key in keys:
            self._cache.change(key, ABSENT)
            self.hooks.emit(Evict(*self._steps.origin(), *divmod(key, self.geometry.experts)))
