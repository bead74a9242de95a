"""The default eviction policy: keep the experts most likely to be used soon.

An expert's chance of being chosen when its layer next runs blends three signs: a fast and a slow
moving average of its use, and what followed the past moments whose routing looked most like the
last few layers'. Routing follows the token closely, so a token that was seen before tells both
the rest of this pass and, through its successor, the next one. To evict an expert costs that chance
over the wait for its layer.

The averages are an entry's worth, and change only when its layer runs. The votes of the past
change with every layer, so they are counted only for the layers that eviction looks into.
"""

from woodstar.pager.kernels.table import entry_at, layer_at
from woodstar.pager.kernels.table_records import NEIGHBOURS, RANKS, REMEMBERED_TOKENS
from woodstar.traces.jit import (
    IndexRows,
    Record,
    clear,
    floats,
    inner,
    integers,
    octets,
    words,
)

FAST_RATE, SLOW_RATE, FAST_WEIGHT = 0.3, 0.03, 0.4
ROW_WEIGHT, MOST_WEIGHT = 0.25, 8.0  # in tokens: what a batch's rows count for in the slow average
COMPARED_LAYERS = 8
EXTRA_WAIT = 0.5  # in passes: an expert that is passed over still has later chances
_LEAST_USE = 1e-30  # It keeps the averages out of the subnormal range, where arithmetic is slow.


@inner
def _routes_at(table: Record, layer: int, back: int) -> int:
    """Where the history holds a layer's experts for the token `back` before the latest."""
    state = table.forecast
    token = (state.tokens - 1 - back) & (REMEMBERED_TOKENS - 1)
    return state.history + 4 * (layer * REMEMBERED_TOKENS + token) * state.width  # type: ignore[no-any-return]


@inner
def remember(table: Record, layer: int, routes: IndexRows) -> None:
    """Add the routes to the history, and count what their last row shares with each past token."""
    state, rows, width = table.forecast, len(routes), min(routes.shape[1], RANKS)
    if layer <= state.layer or width != state.width:  # A pass begins.
        state.rows = min(rows, REMEMBERED_TOKENS // 2)
        state.tokens = state.rows + (state.tokens if width == state.width else 0)
        state.width = width
        for each in range(table.layer_count):
            for back in range(state.rows):
                for rank in range(width):  # No expert has this number.
                    integers(_routes_at(table, each, back))[rank] = table.experts
    state.layer = layer
    for back in range(min(rows, state.rows)):
        for rank in range(width):
            integers(_routes_at(table, layer, back))[rank] = routes[rows - 1 - back, rank]

    is_chosen, overlaps = octets(table.tally), octets(state.overlaps + layer * REMEMBERED_TOKENS)
    clear(table.tally, table.experts + 1)
    for rank in range(width):
        is_chosen[routes[rows - 1, rank]] = 1
    for back in range(min(state.tokens, REMEMBERED_TOKENS)):
        past, shared = integers(_routes_at(table, layer, back)), 0
        for rank in range(width):
            shared += is_chosen[past[rank]]
        overlaps[back] = shared


@inner
def average(table: Record, number: int, rows: int, top_k: int) -> None:
    """Move a layer's averages toward `tally`, which holds how many of the rows chose each."""
    layer, experts, uses = layer_at(table.layers, number), table.experts, integers(table.tally)
    is_first, weight = not layer.tokens, min(max(1.0, rows * ROW_WEIGHT), MOST_WEIGHT)
    layer.tokens += weight
    fast_rate = 1 - (1 - FAST_RATE) ** float(rows)
    slow_rate = weight * max(SLOW_RATE, 1 / (layer.tokens + 2))
    share, even = 1 / rows, top_k / experts
    for expert in range(experts):
        entry = entry_at(table.entries, number * experts + expert)
        use, slow = uses[expert] * share + _LEAST_USE, even if is_first else entry.slow
        fast, slow = entry.fast + fast_rate * (use - entry.fast), slow + slow_rate * (use - slow)
        entry.fast, entry.slow = fast, slow
        entry.worth = FAST_WEIGHT * fast + (1 - FAST_WEIGHT) * slow


@inner
def urgency(table: Record, layer: int) -> float:
    wait = layer - table.forecast.layer
    return 1 / (wait + (wait <= 0) * table.layer_count + EXTRA_WAIT * table.layer_count)  # type: ignore[no-any-return]


@inner
def find_neighbours(table: Record) -> None:
    """Choose the past tokens whose routing in the last few layers was most like the latest's."""
    state, known = table.forecast, min(table.forecast.tokens, REMEMBERED_TOKENS)
    state.voters = 0
    if state.rows != 1:
        return
    likeness = integers(state.likeness)
    clear(state.likeness, 4 * REMEMBERED_TOKENS)
    for earlier in range(min(COMPARED_LAYERS, table.layer_count)):
        layer = (state.layer - earlier) % table.layer_count
        overlaps = octets(state.overlaps + layer * REMEMBERED_TOKENS)
        for back in range(REMEMBERED_TOKENS):
            likeness[back] += overlaps[back]
    backs, least = words(state.neighbours), 0  # They are kept likest first, then latest first.
    for back in range(1, known - 1):
        if likeness[back] > least:
            place = min(state.voters, NEIGHBOURS - 1)
            state.voters = place + 1
            while place and likeness[backs[place - 1]] < likeness[back]:
                backs[place] = backs[place - 1]
                place -= 1
            backs[place] = back
            least = likeness[backs[NEIGHBOURS - 1]] if state.voters == NEIGHBOURS else 0


@inner
def count_votes(table: Record, layer: int) -> None:
    """Fill `votes` with what this layer chose the next time that it ran after each neighbour."""
    state, votes = table.forecast, floats(table.forecast.votes)
    clear(state.votes, 4 * (table.experts + 1))
    for index in range(state.voters):
        back = words(state.neighbours)[index]
        share = integers(state.likeness)[back] / integers(state.likeness)[0]
        sequel = integers(_routes_at(table, layer, back - (layer <= state.layer)))
        for rank in range(state.width):
            votes[sequel[rank]] += share * share * share
