"""The hottest experts, on the device, in their checkpoint's format. It stands where the pager does.

The pager's own cache and policy decide what stays. An expert that is here costs the pager no read,
and any other passes through RAM. A slot is refilled only after the compute that last read it.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from woodstar.pager.cache import Cache, Pool
from woodstar.pager.pager import Pager
from woodstar.pager.policies import find_policy
from woodstar.pager.slots import Resident
from woodstar.runtime.backends.base import Ints
from woodstar.runtime.backends.torch.device import Uploader
from woodstar.traces.system import round_up


@dataclass(frozen=True, slots=True)
class OnDevice:
    expert: int
    buffers: tuple[Tensor, ...]


class ExpertTier:
    """`hits` and `uploads` count experts, once for each step that used them."""

    def __init__(self, pager: Pager, device: str, capacity: int, policy: str) -> None:
        self.hits = self.uploads = 0
        self._pager, geometry = pager, pager.geometry
        self._held: dict[int, dict[int, OnDevice]] = {layer: {} for layer in geometry.sizes}
        ranking = find_policy(policy)(geometry.layers, geometry.experts)
        self._cache = Cache(geometry, ranking, self._evicted)
        self._cache.resize(capacity)
        self._slots = {
            pool: torch.zeros(pool.quota, pool.slot_size, dtype=torch.uint8, device=device)
            for pool in self._cache.pools
        }
        self._uploader = Uploader(device)
        zeroed = self._uploader.mark()
        self._last_read: dict[Pool, list[Any]] = {p: [zeroed] * p.quota for p in self._slots}

    def fetch(
        self, layer: int, routes: Ints, rows: Ints | None = None
    ) -> Iterator[Sequence[OnDevice]]:
        """As `Pager.fetch`."""
        held = self._held[layer]
        here = {e: held[e] for e in routes.ravel().tolist() if e in held}
        arriving = self._pager.fetch(layer, routes, rows, above=here)
        self._cache.observe(layer, routes)
        self.hits += len(here)
        uploaded = (self._upload(layer, resident) for wave in arriving for resident in wave)
        return self._one_by_one(layer, chain(here.values(), uploaded))

    def wants_lookahead(self, layer: int) -> bool:
        return self._pager.wants_lookahead(layer)

    def lookahead(self, layer: int, predicted: Ints) -> None:
        self._pager.lookahead(layer, predicted, above=self._held[layer])

    def close(self) -> None:
        self._slots.clear()
        self._held.clear()
        del self._uploader

    def _one_by_one(self, layer: int, experts: Iterator[OnDevice]) -> Iterator[Sequence[OnDevice]]:
        """So that each upload overlaps the compute of the expert before it."""
        cache = self._cache
        for each in experts:
            yield [each]
            slot = cache.slots[layer * cache.experts + each.expert]
            self._last_read[cache.pool_of[layer]][slot] = self._uploader.mark()

    def _upload(self, layer: int, resident: Resident) -> OnDevice:
        cache, pool = self._cache, self._cache.pool_of[layer]
        key = layer * cache.experts + resident.expert
        # The last upload's slot is still being read, so it is taken only if there is no other.
        previous = list(cache.held)
        admitted = cache.admit(deque([key]))
        cache.release(previous)
        if not admitted:
            cache.admit(deque([key]))
        slot, sources = cache.slots[key], resident.buffers
        starts = accumulate((round_up(len(source)) for source in sources), initial=0)
        memory = self._slots[pool][slot]
        targets = tuple(memory[at : at + len(s)] for s, at in zip(sources, starts, strict=False))
        try:
            self._uploader.upload(zip(sources, targets, strict=True), self._last_read[pool][slot])
        except BaseException:
            cache.discard(key)
            raise
        self.uploads += 1
        self._held[layer][resident.expert] = uploaded = OnDevice(resident.expert, targets)
        return uploaded

    def _evicted(self, key: int) -> None:
        layer, expert = divmod(key, self._cache.experts)
        del self._held[layer][expert]
