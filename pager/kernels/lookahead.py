"""Which predicted experts are worth reading before their router has spoken.

Every prediction is scored against the real routing, whether or not it was read. A kind of
prediction is read only while most of that kind come true, and only as many are read as the disk
lately had idle time to begin. A prediction's kind is its rank in the one row that made it, or
SEVERAL_ROWS.
"""

from woodstar.pager.kernels.table import entry_at
from woodstar.pager.kernels.table_records import (
    ABSENT,
    HELD,
    NEEDED,
    RANKS,
    READY,
    SEVERAL_ROWS,
    SURE,
    WORTH_READING,
)
from woodstar.traces.jit import IndexRows, Indices, Record, clear, floats, inner, integers, words


@inner
def choose(table: Record, layer: int, routes: IndexRows, above: Indices) -> None:
    """List the experts of `routes` that are not in memory, and of those the ones to read."""
    state, votes, first_key = table.lookahead, integers(table.tally), layer * table.experts
    predicted, kinds, count = words(state.predicted), words(state.kinds), 0
    clear(table.tally, 4 * table.experts)
    for expert in above:
        votes[expert] = 1  # So it is never listed.
    for rank in range(routes.shape[1]):  # every row's first choice, then the second ones
        for row in range(len(routes)):
            expert = routes[row, rank]
            if not 0 <= expert < table.experts:
                continue
            kinds[expert] = SEVERAL_ROWS if votes[expert] else min(rank, RANKS - 1)
            in_memory = READY <= entry_at(table.entries, first_key + expert).state <= HELD
            if not (votes[expert] or in_memory):
                predicted[count] = expert
                count += 1
            votes[expert] += 1
    for index in range(1, count):  # A stable sort puts those with the most votes first.
        expert, place = predicted[index], index
        while place and votes[predicted[place - 1]] < votes[expert]:
            predicted[place] = predicted[place - 1]
            place -= 1
        predicted[place] = expert
    state.layer, state.predictions = layer, count
    for index in range(count):
        expert = predicted[index]
        if (
            floats(state.precision)[kinds[expert]] >= WORTH_READING
            and entry_at(table.entries, first_key + expert).state == ABSENT
            and (len(routes) > 1 or state.count < state.depth)
        ):
            words(state.guesses)[state.count] = first_key + expert
            state.count += 1


@inner
def is_sure(table: Record, expert: int) -> bool:
    state = table.lookahead
    return floats(state.precision)[words(state.kinds)[expert]] >= SURE  # type: ignore[no-any-return]


@inner
def score(table: Record, begun: int) -> None:
    """The router has spoken, and `tally` marks its choice. The disk had `begun` some guesses."""
    state, precision = table.lookahead, floats(table.lookahead.precision)
    for index in range(state.predictions):
        expert = words(state.predicted)[index]
        kind, came_true = words(state.kinds)[expert], integers(table.tally)[expert] == NEEDED
        precision[kind] += state.smoothing * (came_true - precision[kind])
        if index == 0:
            state.overall += state.smoothing * (came_true - state.overall)
    if state.admitted:
        state.depth = begun + 1 if begun < state.admitted else max(state.depth, begun + 1)
