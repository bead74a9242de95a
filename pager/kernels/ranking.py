"""Shows routing to the policy, and finds the expert that costs least to evict.

That cost is an entry's worth, plus any votes of the default policy, times its layer's urgency. Each
layer keeps a bid that none of its ready experts undercuts. The search looks into the layer with the
lowest bid, which makes that bid exact, until the lowest is an exact one. So it finds what ranking
all experts would, and reads only a few layers' entries.
"""

from math import inf

from woodstar.pager.kernels import forecast
from woodstar.pager.kernels.table import call_python, entry_at, layer_at, pool_at
from woodstar.pager.kernels.table_records import EMPTY, FORECAST, IN_PYTHON, LRU, READY
from woodstar.traces.jit import IndexRows, Record, clear, floats, inner, integers


@inner
def observe(table: Record, layer: int, routes: IndexRows) -> None:
    """`layer` is about to use `routes`, whose experts are known to exist."""
    rows, top_k = routes.shape
    table.rows = rows
    if table.fits or not rows * top_k:
        return
    table.clock += 1
    if table.policy == IN_PYTHON:
        call_python(table, table.on_observe, layer, routes.ctypes.data, rows, top_k)
        return
    if table.policy == FORECAST:
        forecast.remember(table, layer, routes)
    uses = integers(table.tally)
    clear(table.tally, 4 * table.experts)
    for row in range(rows):
        for rank in range(top_k):
            uses[routes[row, rank]] += 1
    if table.policy == FORECAST:
        forecast.average(table, layer, rows, top_k)
        layer_at(table.layers, layer).floor = -inf
        return
    for expert in range(table.experts):  # Under LRU and LFU worth only rises, so the floor holds.
        if uses[expert]:
            entry = entry_at(table.entries, layer * table.experts + expert)
            entry.worth = table.clock if table.policy == LRU else entry.worth + 1


@inner
def reconsider(layer: Record, entry: Record) -> None:
    """Keep the layer's floor and bid true, after one of its entries has changed state."""
    layer.cheapest = EMPTY
    if entry.state == READY:
        layer.floor = min(layer.floor, entry.worth)
        layer.bid = min(layer.bid, entry.worth * layer.urgency)


@inner
def open_bids(table: Record, pool: int) -> None:
    """Bring a pool's bids up to date with what the policy has seen. Call it before `cheapest`."""
    if table.policy == IN_PYTHON:
        call_python(table, table.on_rank, pool, 0, 0, 0)
    elif pool_at(table.pools, pool).ranked_at == table.clock:
        return
    pool_at(table.pools, pool).ranked_at = table.clock
    if table.policy == FORECAST:
        forecast.find_neighbours(table)
    for number in range(table.layer_count):
        layer = layer_at(table.layers, number)
        if layer.pool == pool:
            layer.urgency = forecast.urgency(table, number) if table.policy == FORECAST else 1.0
            layer.bid, layer.cheapest = layer.floor * layer.urgency, EMPTY


@inner
def cheapest(table: Record, pool: int) -> int:
    """The key of the pool's ready expert that costs least to evict, or EMPTY if none is ready."""
    while True:
        best, lowest = EMPTY, inf
        for number in range(table.layer_count):
            layer = layer_at(table.layers, number)
            if layer.bid < lowest and layer.pool == pool:
                best, lowest = number, layer.bid
        if best == EMPTY:
            return EMPTY
        layer = layer_at(table.layers, best)
        if layer.cheapest != EMPTY:
            return layer.cheapest  # type: ignore[no-any-return]
        forecast.count_votes(table, best)
        votes, floor, lowest = floats(table.forecast.votes), inf, inf
        for expert in range(table.experts):
            entry = entry_at(table.entries, best * table.experts + expert)
            worth = entry.worth if entry.state == READY else inf
            floor = min(floor, worth)
            if worth + votes[expert] < lowest:
                layer.cheapest, lowest = best * table.experts + expert, worth + votes[expert]
        layer.floor, layer.bid = floor, lowest * layer.urgency
