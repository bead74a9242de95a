"""How kernels reach the table's records, and how they call back into Python."""

from woodstar.pager.kernels.table_records import ENTRY, LAYER, POOL, SPAN, TABLE
from woodstar.pager.kernels.wave_records import Interrupted
from woodstar.traces.jit import Record, call, inner, record_at

table_at, entry_at, layer_at = record_at(TABLE), record_at(ENTRY), record_at(LAYER)
pool_at, span_at = record_at(POOL), record_at(SPAN)


@inner
def call_python(table: Record, function: int, a: int, b: int, c: int, d: int) -> None:
    """Python clears `interrupted` if the function returns, and otherwise keeps what it raised."""
    table.interrupted = 1
    call(function, a, b, c, d)
    if table.interrupted:
        raise Interrupted("The pager stopped the step")
