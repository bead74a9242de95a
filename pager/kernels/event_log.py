"""Writes events to rings, which one thread at a time drains. A table without rings logs nothing."""

from woodstar.pager.kernels.table import call_python, span_at
from woodstar.pager.kernels.table_records import EVENT, offset_of
from woodstar.traces.jit import Record, atomic_set, inner, integers, now, record_at

_event_at = record_at(EVENT)
_WRITTEN = offset_of("events", "written")


@inner
def reserve(table: Record, events: int, numbers: int, steps: int) -> None:
    """Have the rings drained, and grown, if they lack this much room. No event is ever lost."""
    for ring, wanted in (table.events, events), (table.numbers, numbers), (table.steps, steps):
        if ring.size and ring.written + wanted > ring.taken + ring.size:
            call_python(table, table.on_full, events, numbers, steps, 0)


@inner
def draft(table: Record, kind: int, span: int, layer: int) -> Record:
    """The next event, which belongs to the step's request number `span`."""
    ring, owner = table.events, span_at(table.spans, span)
    event = _event_at(ring.address, ring.written & (ring.size - 1))
    event.kind, event.time, event.step, event.layer = kind, now(), table.step, layer
    event.request, event.phase = owner.request, owner.phase
    return event


@inner
def add_number(table: Record, number: int) -> None:
    ring = table.numbers
    integers(ring.address)[ring.written & (ring.size - 1)] = number
    ring.written += 1


@inner
def publish(table: Record) -> None:
    """Show the drafted event, and the numbers that were added for it, to whoever drains."""
    atomic_set(table.address + _WRITTEN, table.events.written + 1)
