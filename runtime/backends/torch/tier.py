"""`Experts` on a device, which keeps the hottest in their checkpoint's format.

The pager's own cache and policy decide what stays. An expert that is here costs the pager no read,
and any other passes through RAM. A slot is refilled only after the compute that last read it.
"""

from collections import deque
from collections.abc import Iterator
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from woodstar.pager.cache import Entry, ExpertCache, Pool
from woodstar.pager.pager import Pager
from woodstar.pager.policies import find_policy
from woodstar.pager.slots import Resident
from woodstar.runtime.backends.base import ExpertShape, Ints, Pending, Routes, Waves
from woodstar.runtime.backends.paged import PagedExperts
from woodstar.runtime.backends.torch.backend import TorchBackend
from woodstar.runtime.backends.torch.device import Uploader
from woodstar.traces.system import round_up


class OnDevice(NamedTuple):
    expert: int
    buffers: tuple[Tensor, ...]


class ExpertTier(PagedExperts):
    def __init__(self, backend: TorchBackend, pager: Pager, capacity: int, policy: str) -> None:
        super().__init__(backend, pager)
        device, geometry = backend.device, pager.geometry
        ranking = find_policy(policy)(geometry.layers, geometry.experts)
        self._cache = ExpertCache(geometry, ranking)
        self._latest: list[Entry] = []  # the last upload, which compute may still be reading
        self._cache.resize(capacity)
        self._slots = {
            pool: torch.zeros(pool.quota, pool.slot_size, dtype=torch.uint8, device=device)
            for pool in self._cache.pools
        }
        self._uploader = Uploader(device)
        zeroed = self._uploader.mark()
        self._last_read: dict[Pool, list[Any]] = {p: [zeroed] * p.quota for p in self._slots}

    def start(self, shape: ExpertShape, x: Tensor, routes: Routes, rows: Ints | None) -> Pending:
        entries, chosen = self._cache.entries[shape.layer], routes.experts
        own = (entries[e] for e in chosen.ravel().tolist() if e not in routes.elsewhere)
        here = {entry.expert: entry for entry in own if entry.contents}
        arriving = self._pager.fetch(shape.layer, chosen, rows, {*here, *routes.elsewhere})
        self._cache.observe(shape.layer, chosen)
        uploaded = (self._upload(entries[each.expert], each) for wave in arriving for each in wave)
        waves = self._one_by_one(chain(here.values(), uploaded))
        return Pending(self._backend.expert_sums, x, routes, shape, waves)

    def lookahead(self, layer: int, predicted: Ints) -> None:
        here = [expert for expert, entry in self._cache.entries[layer].items() if entry.contents]
        self._pager.lookahead(layer, predicted, above=here)

    def close(self) -> None:
        self._slots.clear()
        self._cache.entries.clear()
        self._latest.clear()
        del self._uploader

    def _one_by_one(self, entries: Iterator[Entry]) -> Waves:
        """So that each upload overlaps the compute of the expert before it."""
        for entry in entries:
            yield [entry.contents]
            self._last_read[entry.pool][entry.slot] = self._uploader.mark()

    def _upload(self, entry: Entry, resident: Resident) -> Entry:
        # The last upload's slot is still being read, so it is taken only if there is no other.
        self._cache.admit(waiting := deque([entry]), "held")
        self._cache.release(self._latest)
        self._latest = []
        self._cache.admit(waiting, "held")
        sources, memory = resident.buffers, self._slots[entry.pool][entry.slot]
        starts = accumulate((round_up(len(source)) for source in sources), initial=0)
        targets = tuple(memory[at : at + len(s)] for s, at in zip(sources, starts, strict=False))
        try:
            last_read = self._last_read[entry.pool][entry.slot]
            self._uploader.upload(zip(sources, targets, strict=True), last_read)
        except BaseException:
            self._cache.discard(entry)
            raise
        self._latest, entry.contents = [entry], OnDevice(entry.expert, targets)
        return entry
