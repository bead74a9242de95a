"""Tables that stay on disk, of which a step needs a few scattered rows.

Rows are asked for together, and those that a small cache lacks go through the read queue in loads
of up to `LOAD_ROWS`. A few loads are in flight at once, so the disk stays busy and the memory is
the same however many rows a step needs.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from woodstar.pager import kernels
from woodstar.pager.formats.tensors import Extent
from woodstar.pager.kernels.read_records import PART
from woodstar.pager.kernels.row_records import LOAD, LOAD_ROWS, LOADS, READER, SHARD, TABLE, WANTED
from woodstar.pager.policies import Ints
from woodstar.pager.reads import ReadQueue, Source
from woodstar.traces.events import TABLE_ROWS
from woodstar.traces.system import OS_PAGE, Region, round_up

Bytes: TypeAlias = NDArray[np.uint8]
Longs: TypeAlias = NDArray[np.int64]

CACHE_BYTES = 16 << 20  # for all tables together


class RowTable(NamedTuple):
    """Rows of one size, numbered on through the shards."""

    shards: tuple[Extent, ...]
    row_bytes: int


def sources(tables: Collection[RowTable]) -> list[Source]:
    """The reader's loads, for the read queue. They name every shard, so that its file is opened."""
    shards = [shard for table in tables for shard in table.shards]
    return [Source(0, TABLE_ROWS, shards)] * (LOADS if tables else 0)


def reader_bytes(tables: Collection[RowTable]) -> int:
    """The most memory that a reader of these tables keeps."""
    return CACHE_BYTES + LOADS * LOAD_ROWS * _row_span(tables) if tables else 0


def _row_span(tables: Collection[RowTable]) -> int:
    """Room for the whole pages that any one row touches."""
    return round_up(max((table.row_bytes for table in tables), default=0)) + OS_PAGE


class _Table:
    """A TABLE record, and the memory that it points to."""

    def __init__(self, table: RowTable, reads: ReadQueue, cache_bytes: int) -> None:
        size, places = table.row_bytes, max(cache_bytes // (table.row_bytes + 8), 1)
        shards, before = [], 0
        for shard in table.shards:
            end = (before + shard.length) // size
            shards.append((end, *reads.file_of(shard.path), shard.offset - before))
            before += shard.length
        self._shards, self._held = np.array(shards, SHARD), np.full(places, -1, np.int64)
        self._cache = Region(places * size, huge=True)
        fields = size, self._shards.ctypes.data, len(shards), places, self._held.ctypes.data
        self._record = np.array([(*fields, self._cache.address)], TABLE)
        self.address = self._record.ctypes.data


class RowReader:
    """Its `sources` are the queue's loads from `first_load` on."""

    def __init__(
        self, tables: Collection[RowTable], reads: ReadQueue, first_load: int, expert_table: int
    ) -> None:
        self._reads = reads
        self._kernels: Any = kernels.load("rows") if tables else None
        self._tables = {each: _Table(each, reads, CACHE_BYTES // len(tables)) for each in tables}
        count, span = LOADS * LOAD_ROWS, _row_span(tables)
        self._region, parts = Region(count * span), np.zeros(count, PART)
        parts["start"] = span * np.arange(count)
        self._arrays = np.zeros(LOADS, LOAD), parts, np.zeros(count, WANTED)
        fields = expert_table, reads.address, first_load, self._region.address
        self._record = np.array([(*fields, *(a.ctypes.data for a in self._arrays), 0, 0)], READER)
        self._address = self._record.ctypes.data

    def ask(self, table: RowTable, numbers: Ints, offsets: Longs) -> tuple[Bytes, Ints]:
        """Start to read the rows `numbers + offsets`, which are [the step's rows, n] and [n].

        Returns where their bytes will lie after `finish`, and each number's index there. A row
        that several of the step's need is read once, for the first request that needs it.
        """
        own = self._tables[table].address
        return self._call(self._kernels.ask, own, table.row_bytes, numbers, offsets)  # type: ignore[no-any-return]

    def finish(self) -> None:
        self._call(self._kernels.finish)

    def abandon(self) -> None:
        """Give up what was asked for. On return nothing more is written."""
        if self._kernels:
            self._kernels.abandon(self._address)

    def close(self) -> None:
        """Call once the queue is closed."""
        self._region.release(0, len(self._region.array))

    def _call(self, kernel: Callable[..., Any], *arguments: object) -> Any:
        try:
            return kernel(self._address, *arguments)
        except BaseException:
            self.abandon()
            self._reads.check()
            raise
