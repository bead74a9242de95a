"""Keeps memory busy while the leader works alone.

Decoding is bound by memory, which would idle during norms, routing and other short stages. Every
token uses the matrices in the same order, so an idle thread prefetches its share of the next few.
A prefetch never faults, so it does no harm if a matrix has been freed or paged out.
"""

from woodstar.runtime.backends.cpu.codegen.emitter import Value
from woodstar.runtime.backends.cpu.codegen.isa import Portable
from woodstar.runtime.backends.cpu.kernels.emitted import emitted
from woodstar.runtime.backends.cpu.sizes import UPCOMING_BYTES
from woodstar.traces.jit import Record, atomic_get, inner, int64_fields, publish, record_at, words

# The table lists matrices in the order of their first use. Two words come before them.
_ENTRY = int64_fields("address", "size")
_entry_at = record_at(_ENTRY)
_LATEST, _COUNT, _FIRST = 0, 8, 128
_CAPACITY = (UPCOMING_BYTES - _FIRST) // _ENTRY.itemsize

_MATRICES_AHEAD = 8
_MOST_BYTES = 256 << 10  # of one matrix for one thread: a part of its second level of cache
_PIECE = 768  # for each poll, which is about the rate of one core. More would only be dropped.


@emitted
def _prefetch_piece(v: Portable, start: Value) -> None:
    for offset in range(0, _PIECE, 64):
        v.prefetch(start + offset)


@inner
def note_use(me: Record, part: Record) -> None:
    """`part.entry` is one more than its place in the table, and 0 before its first use."""
    table = me.upcoming
    if not part.entry and words(table + _COUNT)[0] < _CAPACITY:
        part.entry = words(table + _COUNT)[0] + 1
        new = _entry_at(table + _FIRST, part.entry - 1)
        new.address, new.size = part.weights, part.heads * part.outputs * part.row_bytes
        publish(table + _COUNT, part.entry)
    publish(table + _LATEST, part.entry)


@inner
def prefetch_a_piece(me: Record, place: int, fetched: int) -> tuple[int, int]:
    """Takes and returns a place in the table, and how much this thread has fetched there."""
    count, following = atomic_get(me.upcoming + _COUNT), atomic_get(me.upcoming + _LATEST)
    if not count:
        return 0, 0
    lead = (place - following) % count
    if lead > _MATRICES_AHEAD:  # The leader has passed it.
        return following % count, 0
    if lead == _MATRICES_AHEAD:
        return place, fetched
    entry = _entry_at(me.upcoming + _FIRST, place)
    share = entry.size // me.threads
    wanted = min(share, _MOST_BYTES)
    if fetched < wanted:
        _prefetch_piece(entry.address + me.index * share + fetched)
    elif fetched < 2 * wanted and me.index == 1:  # The leader is never idle.
        _prefetch_piece(entry.address + fetched - wanted)
    else:
        return (place + 1) % count, 0
    return place, fetched + _PIECE
