"""The routes of the last answers, carried from one process to the next.

Answers route unlike prompts, so a new process that rehearses these rows knows, during its first
prefill, which experts to keep.
"""

from collections.abc import Sequence

import numpy as np

from woodstar.pager.cache import Cache, Geometry
from woodstar.pager.steps import Steps
from woodstar.traces.events import Rehearsal
from woodstar.traces.hooks import Hooks

REHEARSED_TOKENS = 32


class Answers:
    def __init__(self, geometry: Geometry, cache: Cache, steps: Steps, hooks: Hooks) -> None:
        self._geometry, self._cache, self._steps, self._hooks = geometry, cache, steps, hooks
        self._most = REHEARSED_TOKENS * len(geometry.sizes)

    def routes(self, request: int, earlier: Sequence[list[int]] = ()) -> list[list[int]]:
        """The last of `earlier` and of a request's decoded rows, each as [layer, *experts].

        Safe from any thread.
        """
        decoded = [] if self._cache.fits else list(self._steps.decoded)
        own = [[route.layer, *route.experts] for route in decoded if route.request == request]
        return [*earlier, *own][-self._most :]

    def rehearse(self, rows: Sequence[Sequence[int]]) -> None:
        """Show `routes` to the policy, between steps. Rows of another model are skipped."""
        count = self._geometry.experts
        for layer, *experts in filter(None, rows[-self._most :]):
            valid = 0 < len(experts) <= count and 0 <= min(experts) <= max(experts) < count
            if valid and layer in self._geometry.sizes:
                self._cache.observe(layer, np.array([experts], np.int32))
                self._hooks.emit(Rehearsal(self._steps.number, layer, experts))
