"""The routes of the last generated tokens, carried from one process to the next.

A model's answers use other experts than its prompts do. A new process that shows these routes to
its policy knows, during its first prefill, which experts are worth keeping for the answer.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from woodstar.pager.accounting import Steps
from woodstar.pager.cache import ExpertCache
from woodstar.traces.events import Rehearsal, Route

REMEMBERED_TOKENS = 32


class RouteHistory:
    def __init__(self, cache: ExpertCache, steps: Steps) -> None:
        self._cache, self._steps = cache, steps
        self._most = REMEMBERED_TOKENS * len(cache.entries)
        self._decoded: deque[Route] = deque(maxlen=self._most)

    def report(self, route: Route) -> None:
        """Emit the event, and remember it if it is of a generated token."""
        self._steps.emit(route)
        if route.phase == "decode":
            self._decoded.append(route)

    def routes(self, request: int, earlier: Sequence[list[int]] = ()) -> list[list[int]]:
        """The last of `earlier` and of a request's routes, as [layer, *experts]. Thread-safe."""
        decoded = [] if self._cache.fits else list(self._decoded)
        own = [[route.layer, *route.experts] for route in decoded if route.request == request]
        return [*earlier, *own][-self._most :]

    def rehearse(self, rows: Sequence[Sequence[int]]) -> None:
        """Show `routes` to the policy, between steps. Rows of another model are skipped."""
        count = self._cache.experts
        for layer, *experts in filter(None, rows[-self._most :]):
            valid = 0 < len(experts) <= count and 0 <= min(experts) <= max(experts) < count
            if valid and layer in self._cache.entries:
                self._cache.observe(layer, np.array([experts], np.int32))
                self._steps.emit(Rehearsal(self._steps.number, layer, experts))
