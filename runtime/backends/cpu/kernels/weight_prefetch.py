"""Keeps memory busy between operations.

Decoding is bound by memory, which would idle while Python picks the next operation. Matrices are
used in the same order at every token, so a thread with nothing to do pulls in the ones that came
next last time. It reads them, since a burst of prefetches is mostly dropped; so a matrix that has
been used must live as long as the pool does.
"""

from woodstar.runtime.backends.cpu.sizes import UPCOMING_BYTES
from woodstar.traces.jit import (
    Record,
    atomic_add,
    atomic_get,
    atomic_set,
    inner,
    int64_fields,
    record_at,
    touch,
    words,
)

_ENTRY = int64_fields("address", "size", "fetched", "following")
_entry_at = record_at(_ENTRY)
_ENTRY_BYTES, _FETCHED, _FOLLOWING = _ENTRY.itemsize, 16, 24
_LATEST, _COUNT = 0, 8  # entry 0 is no matrix, and holds these words
_HORIZON, _HOPS, _PIECE = 2**22, 16, 4096


@inner
def note_use(me: Record, part: Record) -> None:
    table = me.upcoming
    if not part.entry:
        if words(table + _COUNT)[0] + 1 == UPCOMING_BYTES // _ENTRY_BYTES:
            return
        part.entry = atomic_add(table + _COUNT, 1) + 1
        new = _entry_at(table, part.entry)
        new.address, new.size = part.weights, part.heads * part.outputs * part.row_bytes
    atomic_set(table + part.entry * _ENTRY_BYTES + _FETCHED, 0)
    atomic_set(table + words(table + _LATEST)[0] * _ENTRY_BYTES + _FOLLOWING, part.entry)
    atomic_set(table + _LATEST, part.entry)


@inner
def latest_use(me: Record) -> int:
    return atomic_get(me.upcoming + _LATEST)  # type: ignore[no-any-return]


@inner
def fetch_a_piece(me: Record, latest: int) -> bool:
    """Whether there was anything left to fetch."""
    index, room = latest, _HORIZON
    for _ in range(_HOPS):
        index = atomic_get(me.upcoming + index * _ENTRY_BYTES + _FOLLOWING)
        if index in (0, latest) or room <= 0:
            break
        entry = _entry_at(me.upcoming, index)
        if entry.fetched < min(entry.size, room):
            start = atomic_add(me.upcoming + index * _ENTRY_BYTES + _FETCHED, _PIECE)
            for offset in range(start, min(start + _PIECE, entry.size), 64):
                touch(entry.address + offset)
            return True
        room -= entry.size
    return False
