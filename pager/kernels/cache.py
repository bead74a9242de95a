"""Which expert lies in which slot. It is bookkeeping only, so replay runs this very code."""

from woodstar.pager.kernels import event_log, ranking
from woodstar.pager.kernels.table import call_python, entry_at, layer_at, pool_at, table_at
from woodstar.pager.kernels.table_records import ABSENT, EMPTY, EVICT, LOADING
from woodstar.traces.jit import IndexRows, Record, inner, integers, kernel

# Reads may evict cached experts to run this far ahead of compute, by count or by bytes, whichever
# is more. They get only a share of the pool, so that a prefill leaves the hot experts alone.
WINDOW_EXPERTS, WINDOW_BYTES = 16, 64 << 20
WINDOWS_IN_POOL, WINDOWS_IN_POOL_ONE_ROW = 6, 24


@inner
def set_state(table: Record, key: int, state: int) -> None:
    """An absent expert takes a free slot, and one that becomes absent gives its own back."""
    entry = entry_at(table.entries, key)
    layer = layer_at(table.layers, entry.layer)
    pool = pool_at(table.pools, layer.pool)
    if entry.state == ABSENT:
        pool.free -= 1
        entry.slot = integers(pool.free_slots)[pool.free]
    if state == ABSENT:
        integers(pool.free_slots)[pool.free], entry.slot = entry.slot, EMPTY
        pool.free += 1
    pool.incoming += (state >= LOADING) - (entry.state >= LOADING)
    entry.state = state
    ranking.reconsider(layer, entry)


@inner
def window(table: Record, layer: int) -> int:
    """The most incoming experts in the layer's pool for which others are evicted."""
    if not table.reads_ahead:
        return 1
    pool = pool_at(table.pools, layer_at(table.layers, layer).pool)
    share = pool.quota // (WINDOWS_IN_POOL if table.rows > 1 else WINDOWS_IN_POOL_ONE_ROW)
    return max(2, min(max(WINDOW_EXPERTS, WINDOW_BYTES // pool.slot_size), share))


@inner
def _evict(table: Record, pool: int, count: int) -> None:
    """Evict the cheapest `count` experts, or as many as are ready."""
    if count > 0:
        ranking.open_bids(table, pool)
    for _ in range(count):
        key = ranking.cheapest(table, pool)
        if key == EMPTY:
            return
        if table.events.size:
            event_log.reserve(table, 1, 0, 0)
            event_log.draft(table, EVICT, 0, key // table.experts).expert = key % table.experts
            event_log.publish(table)
        set_state(table, key, ABSENT)


@inner
def make_room(table: Record, layer: int, wanted: int) -> int:
    """Evict for `wanted` of a layer's experts. Returns how many of them may have a slot now."""
    number = layer_at(table.layers, layer).pool
    pool = pool_at(table.pools, number)
    _evict(table, number, min(wanted, window(table, layer) - pool.incoming) - pool.free)
    return min(wanted, pool.free)


@inner
def check_routes(table: Record, layer: int, routes: IndexRows) -> None:
    """Raise unless the layer has all of these experts. Nothing is indexed by them before this."""
    is_paged = 0 <= layer < table.layer_count and layer_at(table.layers, layer).pool != EMPTY
    for row in range(len(routes)):
        for rank in range(routes.shape[1]):
            if not (is_paged and 0 <= routes[row, rank] < table.experts):
                call_python(table, table.on_stranger, layer, routes[row, rank], 0, 0)


@kernel
def observe(at: int, layer: int, routes: IndexRows) -> None:
    check_routes(table_at(at, 0), layer, routes)
    ranking.observe(table_at(at, 0), layer, routes)


@kernel
def evict(at: int, pool: int, count: int) -> None:
    _evict(table_at(at, 0), pool, count)


@kernel
def change(at: int, key: int, state: int) -> bool:
    """Set an expert's state. Returns False, and changes nothing, if it needs a slot in vain."""
    table = table_at(at, 0)
    if entry_at(table.entries, key).state == ABSENT and not make_room(
        table, key // table.experts, 1
    ):
        return False
    set_state(table, key, state)
    return True
