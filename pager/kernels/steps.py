"""The beginning and end of a step, which `pager.accounting` describes."""

from woodstar.pager.kernels import event_log
from woodstar.pager.kernels.loader import leave_step
from woodstar.pager.kernels.read_records import NONE
from woodstar.pager.kernels.reads import queue_at
from woodstar.pager.kernels.table import span_at, table_at
from woodstar.pager.kernels.table_records import STEP, offset_of
from woodstar.traces.jit import Record, atomic_set, inner, kernel, now, record_at

_step_at = record_at(STEP)
_WRITTEN = offset_of("steps", "written")


@inner
def _announce(table: Record, step: int, spans: int, count: int) -> None:
    """What no row asks for goes to the first of the `spans`."""
    queue, first = queue_at(table.queue, 0), span_at(spans, 0)
    table.step, table.spans, table.span_count = step, spans, count
    queue.step, queue.request, queue.phase = step, first.request, first.phase
    queue.waited = queue.worked = 0


@kernel
def begin(at: int, step: int, spans: int, count: int, goes_on: bool) -> None:
    table = table_at(at, 0)
    _announce(table, step, spans, count)
    table.began = now()
    table.rest_s = (table.began - table.ended) * goes_on


@kernel
def end(at: int, rows: int, finished: bool, nobody: int) -> bool:
    """Log each request's part of these `rows`. Returns whether a read has failed."""
    table = table_at(at, 0)
    leave_step(table)
    queue, ring, table.ended = queue_at(table.queue, 0), table.steps, now()
    step, spans, count = table.step, table.spans, table.span_count
    waited_s, paging_s = queue.waited, queue.worked
    _announce(table, step + 1, nobody, 1)
    event_log.reserve(table, 0, 0, count)
    for index in range(count):
        span = span_at(spans, index)
        if span.rows:
            event = _step_at(ring.address, ring.written & (ring.size - 1))
            event.step, event.request, event.phase = step, span.request, span.phase
            event.rows, event.share = span.rows * finished, span.rows / rows
            event.compute_s = table.ended - table.began - waited_s - paging_s
            event.disk_wait_s, event.rest_s, event.paging_s = waited_s, table.rest_s, paging_s
            event.time = table.ended
            atomic_set(at + _WRITTEN, ring.written + 1)
    return queue.failed != NONE  # type: ignore[no-any-return]
