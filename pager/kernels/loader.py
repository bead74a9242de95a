"""The order in which a layer's experts take slots, are read, go to compute and are released.

Cached experts go to compute first, and the others in the order of their reads. So without prefetch,
what is evicted does not depend on timing. In a table that has no read queue a read takes no time,
which is what replay needs. An entry keeps its slot for as long as its read may write to it.
"""

from woodstar.pager.kernels import event_log, lookahead, ranking, reads
from woodstar.pager.kernels.cache import check_routes, make_room, set_state, window
from woodstar.pager.kernels.read_records import ALL, ARRIVED, DEMAND, READING, WARM
from woodstar.pager.kernels.read_records import PREFETCH as GUESS
from woodstar.pager.kernels.table import entry_at, layer_at, pool_at, span_at, table_at
from woodstar.pager.kernels.table_records import (
    ABSENT,
    DROPPED,
    ELSEWHERE,
    EMPTY,
    GUESSED,
    HELD,
    LOADING,
    NEEDED,
    PREFETCH,
    READY,
    ROUTE,
    WARMING,
    offset_of,
)
from woodstar.traces.events import NO_REQUEST, PHASES
from woodstar.traces.jit import (
    IndexRows,
    Indices,
    Record,
    by_address,
    clear,
    inner,
    integers,
    kernel,
    touch,
    words,
)

_IDLE, _PREFILL, _WAVES_AT = PHASES.index("idle"), PHASES.index("prefill"), offset_of("waves")


@inner
def _begin_work(table: Record) -> float:
    """The time, or 0 if all experts fit and none is being read: that work is too short to time."""
    queue, misses = reads.queue_at(table.queue, 0), table.fetch.count - table.fetch.hits
    is_paging = table.queue and (not table.fits or misses or queue.flying)
    return reads.work_clock(queue) if is_paging else 0.0


@inner
def _book_work(table: Record, began: float) -> None:
    """Count the time since `_begin_work` as the pager's, so that it is not taken for compute."""
    if began:
        queue = reads.queue_at(table.queue, 0)
        queue.worked += reads.work_clock(queue) - began


@inner
def _slot_address(table: Record, key: int) -> int:
    entry = entry_at(table.entries, key)
    pool = pool_at(table.pools, layer_at(table.layers, entry.layer).pool)
    return pool.memory + entry.slot * pool.slot_size  # type: ignore[no-any-return]


@inner
def _owner(table: Record, key: int) -> Record:
    """The first request that needs this expert of the layer that is being fetched."""
    return span_at(table.spans, words(table.fetch.owners)[key % table.experts])


@inner
def _drop(table: Record, key: int) -> None:
    reads.cancel(reads.queue_at(table.queue, 0), key)
    set_state(table, key, DROPPED)
    words(table.dropped)[table.dropped_count] = key
    table.dropped_count += 1


@inner
def _retire(table: Record, key: int) -> None:
    """Wait for the end of a read that nobody needs. Its expert joins the cache if it is whole."""
    queue = reads.queue_at(table.queue, 0)
    reads.wait(queue, key)
    set_state(table, key, READY if reads.state(queue, key) == ARRIVED else ABSENT)


@inner
def _reap(table: Record, waits: bool) -> None:
    dropped, kept = words(table.dropped), 0
    for index in range(table.dropped_count):
        key = dropped[index]
        if entry_at(table.entries, key).state != DROPPED:
            continue
        if waits or reads.state(reads.queue_at(table.queue, 0), key) != READING:
            _retire(table, key)
        else:
            dropped[kept] = key
            kept += 1
    table.dropped_count = kept


@inner
def _admit(table: Record) -> None:
    """Start every read that can have a slot. Guesses wait until all needed reads have one."""
    fetch, ahead, queue = table.fetch, table.lookahead, reads.queue_at(table.queue, 0)
    _reap(table, False)
    if fetch.admitted < fetch.count:
        for _ in range(make_room(table, fetch.layer, fetch.count - fetch.admitted)):
            key = words(fetch.keys)[fetch.admitted]
            set_state(table, key, LOADING)
            fetch.admitted += 1
            if table.queue:
                owner, address = _owner(table, key), _slot_address(table, key)
                reads.submit(queue, key, address, DEMAND, True, owner.request, owner.phase)
    if fetch.admitted == fetch.count and ahead.admitted < ahead.count:
        for _ in range(make_room(table, ahead.layer, ahead.count - ahead.admitted)):
            key, owner = words(ahead.guesses)[ahead.admitted], span_at(table.spans, 0)
            set_state(table, key, GUESSED)
            ahead.admitted += 1
            address, sure = _slot_address(table, key), lookahead.is_sure(table, key % table.experts)
            reads.submit(queue, key, address, GUESS, sure, owner.request, owner.phase)
    if table.queue:
        reads.poll(queue)


@inner
def _abandon(table: Record) -> None:
    """Let go of whatever a consumer that stopped early has left behind."""
    fetch = table.fetch
    for index in range(fetch.released, fetch.admitted):
        if index < fetch.hits or not table.queue:
            set_state(table, words(fetch.keys)[index], READY)
        else:
            _drop(table, words(fetch.keys)[index])
    fetch.hits = fetch.released = fetch.served = fetch.admitted = fetch.count = 0


@inner
def _enlist(table: Record, key: int, state: int) -> None:
    """Add an expert to those of the layer. One that is already being read is hurried."""
    fetch = table.fetch
    words(fetch.keys)[fetch.count] = key
    fetch.count += 1
    if state != ABSENT:
        set_state(table, key, state)
        fetch.admitted += 1
    if state == LOADING:
        owner = _owner(table, key)
        reads.promote(reads.queue_at(table.queue, 0), key, owner.request, owner.phase)


@inner
def _judge_guesses(table: Record, layer: int) -> None:
    """The guesses that `layer` needs become its first reads, and the others are cancelled."""
    ahead, queue, begun = table.lookahead, reads.queue_at(table.queue, 0), 0
    event_log.reserve(table, ahead.admitted, 0, 0)
    for index in range(ahead.admitted):
        key = words(ahead.guesses)[index]
        used = layer == ahead.layer and integers(table.tally)[key % table.experts] == NEEDED
        if not used:
            _drop(table, key)
        length = reads.issued(queue, key)
        if length:
            event = event_log.draft(table, PREFETCH, 0, ahead.layer)
            event.expert, event.used, event.length = key % table.experts, used, length
            event_log.publish(table)
            begun += 1
        if used:
            _enlist(table, key, LOADING)
    if layer == ahead.layer != EMPTY:
        lookahead.score(table, begun)
    ahead.layer, ahead.count, ahead.admitted = EMPTY, 0, 0


@inner
def _is_miss(table: Record, expert: int) -> bool:
    key = table.fetch.layer * table.experts + expert
    is_needed = integers(table.tally)[expert] == NEEDED
    return is_needed and entry_at(table.entries, key).state != READY  # type: ignore[no-any-return]


@inner
def _survey(table: Record, routes: IndexRows, rows: Indices) -> int:
    """List the distinct experts, mark them in `tally`, and log each request's route.

    An expert is a hit or a miss for the first request that uses it. Returns how many there are.
    """
    fetch, marks, distinct = table.fetch, integers(table.tally), words(table.distinct)
    top_k, count, start, step_rows = routes.shape[1], 0, 0, 0
    event_log.reserve(table, table.span_count, routes.size + table.experts, 0)
    for span in range(table.span_count):
        step_rows += span_at(table.spans, span).rows
        stop, first, is_last = start, count, span + 1 == table.span_count
        while stop < len(routes) and (is_last or (rows[stop] if len(rows) else stop) < step_rows):
            stop += 1
        for place in range(start * top_k, stop * top_k):
            expert = integers(routes.ctypes.data)[place]
            if marks[expert] & NEEDED:
                continue
            marks[expert] |= NEEDED
            distinct[count], words(fetch.owners)[expert] = expert, span
            count += 1
            key = fetch.layer * table.experts + expert
            if table.queue:  # Its line comes along with the entry's, and not after it.
                touch(table.starts + key * table.starts_step)
            state = entry_at(table.entries, key).state
            if state == DROPPED or (
                state == WARMING and reads.state(reads.queue_at(table.queue, 0), key) != READING
            ):
                _retire(table, key)
        if table.events.size:
            for place in range(start * top_k, stop * top_k):
                event_log.add_number(table, integers(routes.ctypes.data)[place])
            event = event_log.draft(table, ROUTE, span, fetch.layer)
            event.top_k, event.experts_count, event.hits_count = top_k, (stop - start) * top_k, 0
            for index in range(first, count):
                if not _is_miss(table, distinct[index]):
                    event_log.add_number(table, distinct[index])
                    event.hits_count += 1
            for index in range(first, count):
                if _is_miss(table, distinct[index]):
                    event_log.add_number(table, distinct[index])
            event.misses_count = count - first - event.hits_count
            event_log.publish(table)
        start = stop
    return count


@inner
def _describe(table: Record, first: int, stop: int) -> None:
    """Put these of the layer's experts in the wave's entries."""
    fetch, waves = table.fetch, table.waves
    waves.count = stop - first
    for index in range(waves.count if table.queue else 0):
        key = words(fetch.keys)[first + index]
        starts = words(table.starts + key * table.starts_step)
        waves.words = 1 + starts[0]
        entry, slot = words(waves.entries + 8 * index * waves.words), _slot_address(table, key)
        entry[0] = key - fetch.layer * table.experts
        for part in range(1, waves.words):
            entry[part] = slot + starts[part]


@kernel
def fetch(at: int, layer: int, routes: IndexRows, rows: Indices, above: Indices) -> None:
    """Begin a layer. `rows` is empty if `routes` covers all of the step's rows."""
    table = table_at(at, 0)
    check_routes(table, layer, routes)
    if len(rows) and len(rows) != len(routes):
        raise ValueError("fetch: the routes are for other rows")
    began = _begin_work(table)
    _abandon(table)
    ranking.observe(table, layer, routes)
    table.fetch.layer, marks = layer, integers(table.tally)
    clear(table.tally, 4 * table.experts)
    for expert in above:
        marks[expert] = ELSEWHERE
    count = _survey(table, routes, rows)
    for before, after in (READY, HELD), (WARMING, LOADING), (ABSENT, ABSENT):
        for index in range(count):
            expert = words(table.distinct)[index]
            key = layer * table.experts + expert
            if marks[expert] == NEEDED and entry_at(table.entries, key).state == before:
                _enlist(table, key, after)
        if before == READY:
            table.fetch.hits = table.fetch.count
            _judge_guesses(table, layer)
    if count:
        ahead, misses = table.lookahead, table.fetch.count - table.fetch.hits
        missed_bytes = misses * layer_at(table.layers, layer).expert_bytes
        ahead.missed_bytes += ahead.smoothing * (missed_bytes - ahead.missed_bytes)
    began = began or _begin_work(table)
    _admit(table)
    _describe(table, 0, table.fetch.hits)
    _book_work(table, began)


@kernel
def guess(at: int, layer: int, predicted: IndexRows, above: Indices) -> None:
    """Read a later layer's likely experts in the disk's idle time."""
    table = table_at(at, 0)
    began = _begin_work(table)
    _judge_guesses(table, EMPTY)
    if layer != table.fetch.layer or table.fetch.admitted == table.fetch.count:
        lookahead.choose(table, layer, predicted, above)
    _admit(table)
    _book_work(table, began)


@inner
def _require(table: Record, index: int, parts: int) -> None:
    if table.queue and index >= table.fetch.hits:
        key = words(table.fetch.keys)[index]
        owner = _owner(table, key)
        reads.require(reads.queue_at(table.queue, 0), key, parts, owner.request, owner.phase)


@inner
def _has_arrived(table: Record, index: int, parts: int) -> bool:
    if not table.queue or index < table.fetch.hits:
        return True
    queue, key = reads.queue_at(table.queue, 0), words(table.fetch.keys)[index]
    return reads.parts_arrived(queue, key) >= min(parts, reads.part_count(queue, key))


@inner
def _complete_wave(table: Record) -> None:
    """Wait for the parts that the wave still lacks."""
    for index in range(table.fetch.released, table.fetch.served):
        _require(table, index, ALL)


@inner
def _next_wave(table: Record, parts: int) -> None:
    """Release the last wave, and wait for more experts whose leading `parts` are in memory."""
    fetch, ahead = table.fetch, table.lookahead
    _complete_wave(table)
    while fetch.released < fetch.served:
        set_state(table, words(fetch.keys)[fetch.released], READY)
        fetch.released += 1
        # Experts that were read go one by one, so that grouping cannot change what is evicted.
        if fetch.released >= fetch.hits:
            _admit(table)
    first = fetch.served
    if first == fetch.count:
        return
    if first == fetch.admitted:  # Cancelled reads hold every slot.
        _reap(table, True)
        _admit(table)
        if first == fetch.admitted:
            raise RuntimeError("the expert cache has lost its slots")
    _require(table, first, parts)
    stop = fetch.admitted
    if fetch.admitted < fetch.count or ahead.admitted < ahead.count:
        # While reads wait for slots, a small wave gives its slots back sooner.
        stop = min(stop, max(fetch.hits, first + max(1, window(table, fetch.layer) // 4)))
    # An expert that is whole does not wait in one wave with an expert that is not.
    parts = ALL if _has_arrived(table, first, ALL) else parts
    while fetch.served < stop and _has_arrived(table, fetch.served, parts):
        fetch.served += 1


@by_address
def take(waves: int) -> None:
    """See `wave_records`."""
    table = table_at(waves - _WAVES_AT, 0)
    began = _begin_work(table)
    try:
        _next_wave(table, table.waves.leading)
        _describe(table, table.fetch.released, table.fetch.served)
        table.waves.failed = False
        _book_work(table, began)
    except Exception:
        table.waves.failed = True


@by_address
def complete(waves: int) -> None:
    table = table_at(waves - _WAVES_AT, 0)
    began = _begin_work(table)
    try:
        _complete_wave(table)
        _book_work(table, began)
    except Exception:
        table.waves.failed = True


@kernel
def warm(at: int, layers: int, request: int) -> None:
    """Read the first layers' absent experts into free slots, in idle disk time."""
    table = table_at(at, 0)
    queue = reads.queue_at(table.queue, 0)
    _reap(table, True)
    phase = _IDLE if request == NO_REQUEST else _PREFILL
    for key in range(min(layers, table.layer_count) * table.experts):
        entry = entry_at(table.entries, key)
        pool = layer_at(table.layers, entry.layer).pool
        if entry.state == ABSENT and pool != EMPTY and pool_at(table.pools, pool).free > 0:
            set_state(table, key, WARMING)
            reads.submit(queue, key, _slot_address(table, key), WARM, False, request, phase)
    reads.poll(queue)


@inner
def leave_step(table: Record) -> None:
    """Cancel what the step has left."""
    _abandon(table)
    _judge_guesses(table, EMPTY)


@kernel
def settle(at: int) -> None:
    """On return, all experts are absent or ready."""
    table = table_at(at, 0)
    leave_step(table)
    for key in range(table.layer_count * table.experts):
        if entry_at(table.entries, key).state == WARMING:
            _drop(table, key)
    _reap(table, True)
