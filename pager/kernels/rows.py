"""The work of the row reader, which `pager.rows` describes."""

import numpy as np

from woodstar.pager.kernels import reads
from woodstar.pager.kernels.pieces import part_at
from woodstar.pager.kernels.read_records import ALL, DEMAND, PART
from woodstar.pager.kernels.row_records import LOAD, LOAD_ROWS, LOADS, READER, SHARD, TABLE, WANTED
from woodstar.pager.kernels.table import span_at, table_at
from woodstar.traces.jit import (
    Addresses,
    ByteRows,
    IndexColumns,
    Indices,
    Record,
    address,
    copy,
    empty,
    inner,
    kernel,
    record_at,
    words,
)
from woodstar.traces.system import OS_PAGE

_reader_at, _table_at, _shard_at, _load_at, _wanted_at = map(
    record_at, (READER, TABLE, SHARD, LOAD, WANTED)
)
_PART_BYTES, _BYTE, _INT = PART.itemsize, np.dtype(np.uint8), np.dtype(np.int32)
_SCATTER = 0x9E3779B1


@inner
def _aim(part: Record, table: Record, number: int) -> None:
    """At the whole pages that hold this row."""
    index = 0
    while index < table.shard_count and _shard_at(table.shards, index).end <= number:
        index += 1
    if number < 0 or index == table.shard_count:
        raise IndexError("a row lies outside its table")
    shard = _shard_at(table.shards, index)
    start = shard.origin + number * table.row_bytes
    stop = min(start + table.row_bytes + OS_PAGE - 1 & -OS_PAGE, shard.file_size)
    part.file, part.offset, part.skip = shard.file, start & -OS_PAGE, start % OS_PAGE
    part.length = stop - part.offset


@inner
def _start(reader: Record, table: int, count: int, request: int, phase: int) -> None:
    queue, slot = reads.queue_at(reader.queue, 0), reader.started % LOADS
    load, number = _load_at(reader.loads, slot), reader.first_load + slot
    load.table, load.count, load.request, load.phase = table, count, request, phase
    reads.aim(queue, number, reader.parts + slot * LOAD_ROWS * _PART_BYTES, count)
    reads.submit(queue, number, reader.memory, DEMAND, True, request, phase)
    reads.poll(queue)
    reader.started += 1


@inner
def _finish_oldest(reader: Record) -> None:
    queue, slot = reads.queue_at(reader.queue, 0), reader.finished % LOADS
    load = _load_at(reader.loads, slot)
    reads.require(queue, reader.first_load + slot, ALL, load.request, load.phase)
    table = _table_at(load.table, 0)
    for index in range(slot * LOAD_ROWS, slot * LOAD_ROWS + load.count):
        part, wanted = part_at(reader.parts, index), _wanted_at(reader.wanted, index)
        row, place = reader.memory + part.start + part.skip, wanted.number % table.places
        copy(wanted.target, row, table.row_bytes)
        copy(table.cache + place * table.row_bytes, row, table.row_bytes)
        words(table.held)[place] = wanted.number
    reader.finished += 1


@inner
def _first_use(
    numbers: IndexColumns, offsets: Addresses, seen: Indices, row: int, column: int
) -> int:
    """The first index at which this number was asked for. `seen` is a hash table of indices."""
    number, columns = numbers[row, column] + offsets[column], len(offsets)
    place = number * _SCATTER % len(seen)
    while seen[place] >= 0:
        other_row, other_column = divmod(seen[place], columns)
        if numbers[other_row, other_column] + offsets[other_column] == number:
            break
        place = (place + 1) % len(seen)
    else:
        seen[place] = row * columns + column
    return seen[place]  # type: ignore[no-any-return]


@inner
def _want(reader: Record, table: Record, count: int, number: int, target: int) -> bool:
    """Copy a row from the cache, or else have it follow `count` others in the next load."""
    place = number % table.places
    if number >= 0 and words(table.held)[place] == number:
        copy(target, table.cache + place * table.row_bytes, table.row_bytes)
        return False
    if reader.started - reader.finished == LOADS:
        _finish_oldest(reader)
    index = reader.started % LOADS * LOAD_ROWS + count
    _aim(part_at(reader.parts, index), table, number)
    wanted = _wanted_at(reader.wanted, index)
    wanted.number, wanted.target = number, target
    return True


@kernel
def _ask(
    at: int,
    table_address: int,
    numbers: IndexColumns,
    offsets: Addresses,
    seen: Indices,
    firsts: Indices,
    out: ByteRows,
) -> None:
    reader, table, columns = _reader_at(at, 0), _table_at(table_address, 0), len(offsets)
    if numbers.shape[1] != columns:
        raise ValueError("ask: shapes differ")
    step, stop = table_at(reader.experts, 0), 0
    seen[:] = -1
    for owner in range(step.span_count):
        span, start, count = span_at(step.spans, owner), stop, 0
        stop = len(numbers) if owner + 1 == step.span_count else min(stop + span.rows, len(numbers))
        for index in range(start * columns, stop * columns):
            row, column = divmod(index, columns)
            firsts[index] = _first_use(numbers, offsets, seen, row, column)
            if firsts[index] == index:
                number = numbers[row, column] + offsets[column]
                count += _want(reader, table, count, number, address(out[index]))
            if count == LOAD_ROWS or (count and index + 1 == stop * columns):
                _start(reader, table_address, count, span.request, span.phase)
                count = 0


def ask(
    at: int, table_address: int, row_bytes: int, numbers: IndexColumns, offsets: Addresses
) -> tuple[ByteRows, Indices]:
    count = numbers.size
    out, firsts = empty((count, row_bytes), _BYTE), empty((count,), _INT)
    _ask(at, table_address, numbers, offsets, empty((2 * count + 1,), _INT), firsts, out)
    return out, firsts


@kernel
def finish(at: int) -> None:
    reader = _reader_at(at, 0)
    while reader.finished < reader.started:
        _finish_oldest(reader)


@kernel
def abandon(at: int) -> None:
    """On return, no read is under way, and nothing more is written to any `out`."""
    reader = _reader_at(at, 0)
    if reader.finished == reader.started:
        return
    queue, reader.finished = reads.queue_at(reader.queue, 0), reader.started
    for number in range(reader.first_load, reader.first_load + LOADS):
        reads.cancel(queue, number)
        reads.wait(queue, number)
