"""The memory behind the cache's slots, and where an expert's bytes go in it.

A slot holds an expert's extents one after another, each widened to whole pages of its file, which
is what both direct reads and mappings need. A pool's slots are packed from the start of one
region, so its resident size is at most its quota of slots.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from threading import Thread
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.cache import Entry, Geometry, Pool
from woodstar.pager.formats.tensors import Extent
from woodstar.pager.readers import Piece, Reader
from woodstar.traces.errors import WoodstarError
from woodstar.traces.system import OS_PAGE, Region, round_up, total_memory

ExpertExtents: TypeAlias = Mapping[int, Sequence[Sequence[Extent]]]  # [layer][expert][part]

CLAIM_BYTES = 4 << 20  # at a time, so that a first read never waits long
UNCLAIMED_BYTES = 256 << 20  # This is left for what the program allocates while it loads.


@dataclass(frozen=True, slots=True)
class Resident:
    """An expert in memory: one address and one buffer for each of its extents."""

    expert: int
    addresses: tuple[int, ...]
    extents: Sequence[Extent]
    region: Region

    @property
    def buffers(self) -> tuple[NDArray[np.uint8], ...]:
        starts = (address - self.region.address for address in self.addresses)
        parts = zip(starts, self.extents, strict=True)
        return tuple(self.region.array[start : start + extent.length] for start, extent in parts)


def _widened(extent: Extent) -> int:
    return extent.offset % OS_PAGE + extent.length


def span_of(extents: Iterable[Extent]) -> int:
    """The bytes that `lay_out` takes."""
    return sum(round_up(_widened(extent)) for extent in extents)


def lay_out(extents: Iterable[Extent], region: Region, start: int) -> list[Piece]:
    pieces = []
    for extent in extents:
        offset, length = extent.offset // OS_PAGE * OS_PAGE, _widened(extent)
        pieces.append(Piece(extent.path, offset, length, region, start))
        start += round_up(length)
    return pieces


def all_extents(extents: ExpertExtents) -> list[Extent]:
    return [part for experts in extents.values() for expert in experts for part in expert]


def geometry_of(extents: ExpertExtents) -> Geometry:
    """What sizes a cache for these experts. It needs no file, so it serves a plan too."""
    sizes = {layer: max(map(span_of, experts)) for layer, experts in extents.items()}
    return Geometry(max(map(len, extents.values()), default=0), sizes)


class Slots:
    def __init__(self, extents: ExpertExtents, pools: Sequence[Pool]) -> None:
        self._extents = extents
        self.limit = total_memory()  # A larger cache could not be filled.
        self._regions = {
            pool: Region(min(len(pool.keys) * pool.slot_size, self.limit)) for pool in pools
        }
        self._claimed = dict.fromkeys(pools, 0)  # bytes from the start of each region
        self._claimer: Thread | None = None
        self._used = False

    @property
    def resident_bytes(self) -> int:
        return sum(
            max((pool.quota - len(pool.free)) * pool.slot_size, claimed)
            for pool, claimed in self._claimed.items()
        )

    def claim(self) -> None:
        """Take the slots' memory from the OS in the background, until the first slot is used.

        A first touch can cost more than the read that it is for, most of all in a virtual machine.
        """
        if not self._used and not self._claimer:
            sizes = {pool: pool.quota * pool.slot_size for pool in self._regions}
            share = 1 - UNCLAIMED_BYTES / max(sum(sizes.values()), 1)
            sizes = {pool: int(size * share) for pool, size in sizes.items()}
            self._claimer = Thread(target=self._touch, args=[sizes], daemon=True)
            self._claimer.start()

    def claim_again(self) -> None:
        """Take it now, for pools that have just grown from their first slot."""
        self._stop_claiming()
        self._claimed, self._used = {pool: pool.slot_size for pool in self._claimed}, False
        self.claim()
        if self._claimer:
            self._claimer.join()

    def _touch(self, sizes: Mapping[Pool, int]) -> None:
        for pool, size in sizes.items():
            while self._claimer and (start := self._claimed[pool]) < size:
                stop = min(start + CLAIM_BYTES, size)
                self._regions[pool].array[start:stop:OS_PAGE] = 0
                self._claimed[pool] = stop

    def _stop_claiming(self) -> bool:
        """Returns whether there was anything to stop."""
        claimer, self._claimer = self._claimer, None
        if claimer:
            claimer.join()
        return claimer is not None

    def pieces(self, entry: Entry) -> list[Piece]:
        """Where each of the expert's extents goes."""
        if not self._used:
            self._used = True
            self._stop_claiming()
        extents, pool = self._extents[entry.layer][entry.expert], entry.pool
        return lay_out(extents, self._regions[pool], entry.slot * pool.slot_size)

    def resident(self, entry: Entry) -> Resident:
        extents, pieces = self._extents[entry.layer][entry.expert], self.pieces(entry)
        addresses = tuple(
            piece.region.address + piece.start + extent.offset - piece.offset
            for piece, extent in zip(pieces, extents, strict=True)
        )
        return Resident(entry.expert, addresses, extents, pieces[0].region)

    def move(self, entry: Entry, former_slot: int, reader: Reader) -> None:
        for piece in self.pieces(entry):
            reader.move(piece, piece.start + (former_slot - entry.slot) * entry.pool.slot_size)
        entry.contents = self.resident(entry)

    def trim(self) -> None:
        """Match the memory to the pools' quotas."""
        claiming = self._stop_claiming()
        for pool, region in self._regions.items():
            try:
                region.release(pool.quota * pool.slot_size, len(region.array))
            except OSError as error:
                raise WoodstarError(f"Cannot shrink the expert cache: {error.strerror}") from error
            region.use_huge_pages(pool.quota * pool.slot_size)
            self._claimed[pool] = min(self._claimed[pool], pool.quota * pool.slot_size)
        if claiming:
            self.claim()

    def close(self) -> None:
        self._stop_claiming()
        for region in self._regions.values():
            region.release(0, len(region.array))
