"""What another budget, policy or disk would give: recorded routing through the pager's cache."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woodstar.pager import kernels
from woodstar.pager.cache import ExpertCache
from woodstar.pager.policies import Ints, Keys
from woodstar.pager.routings import Routing
from woodstar.pager.waves import take_wave

BOUND = "belady"


class Belady:
    """Evicts the expert whose next use is furthest off. It reads the future, so it only replays."""

    def __init__(self, routing: Routing) -> None:
        upcoming = np.full((routing.geometry.layers, routing.geometry.experts), len(routing.visits))
        self._next_uses = []  # for each visit, last first
        for time, visit in reversed(list(enumerate(routing.visits))):
            self._next_uses.append(upcoming[visit.layer][visit.routes])
            upcoming[visit.layer][visit.routes] = time
        self._upcoming = upcoming

    def observe(self, layer: int, routes: Ints) -> None:
        self._upcoming[layer][routes] = self._next_uses.pop()

    def worth(self, keys: Keys) -> NDArray[Any]:
        return -self._upcoming.take(keys)


@dataclass(slots=True)
class Outcome:
    """The `decode_` figures cover steps that held nothing but decode, with their dense reads."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    decode_hits: int = 0
    decode_misses: int = 0
    decode_bytes: int = 0
    decode_tokens: int = 0
    decode_busy_s: float = 0.0

    @property
    def decode_hit_rate(self) -> float:
        return self.decode_hits / max(1, self.decode_hits + self.decode_misses)

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)

    def tokens_per_second(self, disk_rate: float) -> float | None:
        """The ceiling, with reads and recorded compute fully overlapped. None without either."""
        seconds = max(self.decode_bytes / disk_rate, self.decode_busy_s)
        return self.decode_tokens / seconds if seconds else None


def replay(routing: Routing, capacity: int | Mapping[int, int], policy: str = "default") -> Outcome:
    """`capacity` is in bytes: one size, or the size from each step on."""
    geometry, outcome = routing.geometry, Outcome()
    bound = Belady(routing) if policy == BOUND else None
    cache, loader = ExpertCache(geometry, bound or policy), kernels.load("loader")
    cache.table["reads_ahead"], fetched, none = (
        not bound,
        cache.table["fetch"],
        np.empty(0, np.int32),
    )
    changes = deque(sorted(capacity.items()) if isinstance(capacity, Mapping) else [(0, capacity)])
    cache.resize(changes.popleft()[1])
    rehearsed = deque(routing.rehearsed if not bound else ())
    previous_step = None
    for step, layer, routes, decode_rows in routing.visits:
        while rehearsed and rehearsed[0].step <= step:
            earlier = rehearsed.popleft()
            cache.observe(earlier.layer, earlier.routes.copy())
        while changes and changes[0][0] <= step:
            cache.resize(changes.popleft()[1])
        if cache.fits and bound:  # It must keep its place in the recording.
            bound.observe(layer, routes)
        cache.call(loader.fetch, layer, routes.copy(), none, none)  # A trace's are read-only.
        hits, misses = int(fetched["hits"]), int(fetched["count"] - fetched["hits"])
        while take_wave(cache):
            pass
        outcome.hits += hits
        outcome.misses += misses
        outcome.bytes_read += misses * geometry.sizes[layer]
        if step != previous_step and (decoding := decode_rows == len(routes)):
            outcome.decode_tokens += decode_rows
            outcome.decode_bytes += routing.dense_bytes
            outcome.decode_busy_s += routing.busy_s.get(step, 0.0)
        if decoding:
            outcome.decode_hits += hits
            outcome.decode_misses += misses
            outcome.decode_bytes += misses * geometry.sizes[layer]
        previous_step = step
    return outcome
