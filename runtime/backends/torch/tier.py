"""`Experts` on a device, which keeps the hottest in their checkpoint's format.

The pager's own cache and policy decide what stays. An expert that is here costs the pager no read,
and any other passes through RAM. A slot is refilled only after the compute that last read it.
"""

from collections.abc import Iterator
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from woodstar.pager.cache import ExpertCache
from woodstar.pager.kernels.table_records import ABSENT, LOADING, READY
from woodstar.pager.pager import Pager
from woodstar.pager.waves import Resident
from woodstar.runtime.backends.base import ExpertShape, Ints, Pending, Routes, Waves
from woodstar.runtime.backends.paged import PagedExperts
from woodstar.runtime.backends.torch.backend import TorchBackend
from woodstar.runtime.backends.torch.device import Uploader
from woodstar.traces.system import round_up


class OnDevice(NamedTuple):
    expert: int
    buffers: tuple[Tensor, ...]


class _Slot(NamedTuple):
    pool: int
    number: int


class ExpertTier(PagedExperts):
    def __init__(self, backend: TorchBackend, pager: Pager, capacity: int, policy: str) -> None:
        super().__init__(backend, pager)
        self._cache = ExpertCache(pager.geometry, policy)
        self._cache.resize(capacity)
        self._experts = pager.geometry.experts
        self._latest: int | None = None  # the key of the last upload, which compute may be reading
        self._memory = [
            torch.zeros(quota, size, dtype=torch.uint8, device=backend.device)
            for quota, size in self._cache.pools[["quota", "slot_size"]].tolist()
        ]
        self._uploader = Uploader(backend.device)
        self._zeroed = self._uploader.mark()
        self._contents: dict[_Slot, OnDevice] = {}
        self._last_read: dict[_Slot, Any] = {}

    def start(self, shape: ExpertShape, x: Tensor, routes: Routes, rows: Ints | None) -> Pending:
        layer, chosen, cached = shape.layer, routes.experts, set(self._cached(shape.layer))
        own = (e for e in dict.fromkeys(chosen.ravel().tolist()) if e not in routes.elsewhere)
        here = {e: self._slot(layer * self._experts + e) for e in own if e in cached}
        arriving = self._pager.fetch(layer, chosen, rows, {*here, *routes.elsewhere})
        self._cache.observe(layer, chosen)
        uploaded = (self._upload(layer, each) for wave in arriving for each in wave)
        waves = self._one_by_one(chain(here.values(), uploaded))
        return Pending(self._backend.expert_sums, x, routes, shape, waves)

    def lookahead(self, layer: int, predicted: Ints) -> None:
        self._pager.lookahead(layer, predicted, above=self._cached(layer))

    def close(self) -> None:
        self._memory.clear()
        self._contents.clear()
        del self._uploader

    def _cached(self, layer: int) -> list[int]:
        states = self._cache.entries["state"][layer * self._experts :][: self._experts]
        return list(np.flatnonzero(states != ABSENT).tolist())

    def _slot(self, key: int) -> _Slot:
        return _Slot(int(self._cache.pool_of[key]), int(self._cache.entries["slot"][key]))

    def _one_by_one(self, slots: Iterator[_Slot]) -> Waves:
        """So that each upload overlaps the compute of the expert before it."""
        for slot in slots:
            yield [self._contents[slot]]
            self._last_read[slot] = self._uploader.mark()

    def _upload(self, layer: int, resident: Resident) -> _Slot:
        # The last upload's slot is still being read, so it is taken only if there is no other.
        cache, key = self._cache, layer * self._experts + resident.expert
        has_slot = cache.change(key, LOADING)
        if self._latest is not None:
            cache.change(self._latest, READY)
            self._latest = None
        if not has_slot:
            cache.change(key, LOADING)
        slot, sources = self._slot(key), resident.buffers
        memory = self._memory[slot.pool][slot.number]
        starts = accumulate((round_up(len(source)) for source in sources), initial=0)
        targets = tuple(memory[at : at + len(s)] for s, at in zip(sources, starts, strict=False))
        try:
            last_read = self._last_read.get(slot, self._zeroed)
            self._uploader.upload(zip(sources, targets, strict=True), last_read)
        except BaseException:
            cache.change(key, ABSENT)
            raise
        self._latest, self._contents[slot] = key, OnDevice(resident.expert, targets)
        return slot
