"""The expert table as it lies in memory, for Python and for the kernels. It needs no Numba.

An expert is known by its key, `layer * experts + expert`, which is also the number of its load in
the read queue. A field that is named after an array holds that array's address.
"""

import numpy as np

from woodstar.pager.kernels.wave_records import WAVES
from woodstar.traces.records import record

EMPTY = -1

# An entry's states. From LOADING on it is incoming: it has taken a slot and not yet been released.
ABSENT = 0  # It has no slot.
READY = 1  # It is whole. Only in this state can it be evicted.
HELD = 2  # It was ready when its layer asked for it, and compute has not finished with it.
LOADING = 3  # Compute waits for its read, or is using what the read has brought.
GUESSED = 4  # It is being read ahead, and its router has yet to speak.
WARMING = 5  # It is being read in idle time, since every expert fits.
DROPPED = 6  # Its read was cancelled, but may still be writing to its slot.

FORECAST, LRU, LFU, IN_PYTHON = range(4)  # policies
ROUTE, PREFETCH, EVICT = range(3)  # kinds of event

REMEMBERED_TOKENS = 256  # by the default policy; a power of two
NEIGHBOURS = 8  # past tokens that vote in the default policy
RANKS = 16  # Of a row's experts, so many are remembered and told apart by rank.
SEVERAL_ROWS = RANKS  # in place of a rank: the kind of a prediction that several rows made
WORTH_READING, SURE = 0.5, 0.95  # shares of predictions that come true
NEEDED, ELSEWHERE = 1, 2  # Bits that mark a layer's experts in `tally` while it is being fetched.

ENTRY = record(
    worth=np.float64,  # The lowest goes first.
    fast=np.float32,  # The default policy's moving averages of its use.
    slow=np.float32,
    slot=np.int32,
    layer=np.int16,
    state=np.int16,
)
LAYER = record(
    "pool expert_bytes cheapest",  # `pool` is EMPTY in a layer that has no experts.
    floor=np.float64,  # No ready expert of the layer is worth less.
    bid=np.float64,  # None costs less to evict. Unless `cheapest` is EMPTY, that one costs this.
    urgency=np.float64,
    tokens=np.float64,  # in the slow average
)
POOL = record("memory slot_size quota free_slots free incoming ranked_at")
SPAN = record("request phase rows")

# `written` and `taken` count from the start, and the size of a ring is a power of two.
RING = record("address size written taken")
EVENT = record(
    "step request length",
    time=np.float64,
    layer=np.int32,
    expert=np.int32,
    top_k=np.int32,
    experts_count=np.int32,
    hits_count=np.int32,
    misses_count=np.int32,
    kind=np.int8,
    phase=np.int8,
    used=np.int8,
)
STEP = record("step request phase rows", floats="share compute_s disk_wait_s rest_s paging_s time")

_FORECAST = record("history overlaps likeness votes neighbours voters width tokens rows layer")

# `keys` lists the layer's hits, and then its other experts in the order of their reads. The ones
# before `released` are done with, those up to `served` are the wave that compute has, those up to
# `admitted` are being read, and the rest wait for slots.
_FETCH = record("layer keys owners hits released served admitted count")

# `predicted` lists the absent experts of the prediction for `layer`, and `kinds` has each one's
# kind. `guesses` are the keys that are worth reading, and the first `admitted` have slots.
_LOOKAHEAD = record(
    "layer predicted predictions kinds guesses count admitted depth precision",
    overall=np.float64,  # the precision of each layer's most trusted prediction
    missed_bytes=np.float64,  # in a layer, lately
    smoothing=np.float64,  # of these averages
)

TABLE = record(
    "address entries layers layer_count experts pools fits reads_ahead queue dropped dropped_count "
    "policy clock rows tally distinct starts starts_step step spans span_count "
    "on_observe on_rank on_full on_stranger interrupted",
    floats="began ended rest_s",  # of the latest step
    waves=WAVES,
    forecast=_FORECAST,
    fetch=_FETCH,
    lookahead=_LOOKAHEAD,
    events=RING,
    steps=RING,
    numbers=RING,  # the Route events' lists: each one's experts, then its hits, then its misses
)


def offset_of(*path: str) -> int:
    """Where a field of TABLE, or a field of that field, begins."""
    dtype, offset = TABLE, 0
    for name in path:
        dtype, own = dtype.fields[name][:2]  # type: ignore[index]
        offset += own
    return offset
