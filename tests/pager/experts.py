"""A file of random experts, and a consumer that checks every byte that the pager hands over."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.pager import queues
from woodstar.pager.formats.tensors import Extent
from woodstar.pager.kernels.read_records import READING
from woodstar.pager.kernels.table_records import ABSENT, EMPTY, LOADING, READY
from woodstar.pager.slots import geometry_of
from woodstar.traces import system
from woodstar.traces.events import Span


def row(*experts):
    return np.array([experts], np.int32)


@contextmanager
def listen(pager, *kinds):
    """A list that holds the block's events once it has ended."""
    events = []
    with pager.hooks.subscribe(events.append, *kinds):
        yield events


def resident_in(*regions):
    """The bytes that the kernel says are in memory there, whatever else the process holds."""
    if not system.LINUX:
        pytest.skip("reads /proc")
    pages = 0
    with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        for region in regions:
            pagemap.seek(region.address // system.OS_PAGE * 8)
            entries = np.frombuffer(
                pagemap.read(len(region.array) // system.OS_PAGE * 8), np.uint64
            )
            pages += np.count_nonzero(entries >> np.uint64(63))
    return pages * system.OS_PAGE


@dataclass
class Experts:
    path: Path
    data: np.ndarray
    extents: dict

    @classmethod
    def write(cls, path, part_bytes=(9000, 9000, 21000, 9000), experts=8, first_layer=1):
        """One layer for each size. Nothing is aligned, and the last part ends the file."""
        extents, offset = {}, 77
        for layer, size in enumerate(part_bytes, first_layer):
            extents[layer] = [
                [Extent(path, offset + (part * experts + expert) * size, size) for part in range(3)]
                for expert in range(experts)
            ]
            offset += 3 * experts * size
        data = np.frombuffer(np.random.default_rng(0).bytes(offset), np.uint8)
        path.write_bytes(data)
        return cls(path, data, extents)

    @property
    def geometry(self):
        return geometry_of(self.extents)

    def share(self, share):
        return max(self.geometry.smallest_capacity, int(share * self.geometry.full_capacity))

    def check(self, layer, wave):
        for resident in wave:
            parts = zip(resident.buffers, self.extents[layer][resident.expert], strict=True)
            for buffer, extent in parts:
                assert np.array_equal(buffer, self.data[extent.offset :][: extent.length])

    def consume(self, layer, routes, waves):
        seen = []
        for wave in waves:
            self.check(layer, wave)
            seen += [resident.expert for resident in wave]
        assert sorted(seen) == np.unique(routes).tolist()

    def routes(self, random, rows=1, top_k=2):
        """For each layer [rows, top_k], with a liking for low numbers."""
        liking = -np.log(np.arange(1, self.geometry.experts + 1))
        scores = liking + random.gumbel(size=(len(self.extents), rows, len(liking)))
        chosen = np.argsort(-scores)[..., :top_k].astype(np.int32)
        return dict(zip(self.extents, chosen, strict=True))

    def step(self, pager, routes, predicted=None, spans=None):
        rows = len(next(iter(routes.values())))
        pager.begin_step(spans or [Span(0, "prefill" if rows > 1 else "decode", rows)])
        try:
            for layer, chosen in routes.items():
                waves = pager.fetch(layer, chosen)
                if layer + 1 in (predicted or ()) and pager.wants_lookahead():
                    pager.lookahead(layer + 1, predicted[layer + 1])
                self.consume(layer, chosen, waves)
        finally:
            pager.end_step()


def finish_reads(pager):
    """Wait until the disk is done with every expert that it has been asked for."""
    queues.finish_reads(pager._reads)


def states(pager):
    return set(pager._cache.entries["state"].tolist())


def check_entries(pager):
    """Entries agree with their pools and their reads, and no layer's floor is above an entry."""
    cache = pager._cache
    state, slot = cache.entries["state"], cache.entries["slot"]
    assert np.array_equal(slot == EMPTY, state == ABSENT)
    assert (state[pager._reads._loads["state"][: len(state)] == READING] >= LOADING).all()
    for number, pool in enumerate(cache.pools):
        own = (cache.pool_of == number) & (state != ABSENT)
        free = cache._free_slots[number][: pool["free"]]
        assert sorted([*slot[own], *free]) == list(range(pool["quota"]))
        assert pool["incoming"] == (state[own] >= LOADING).sum()
    ready = cache.entries[state == READY]
    assert (cache._layers["floor"][ready["layer"]] <= ready["worth"]).all()
