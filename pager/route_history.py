"""The routes of the last generated tokens, carried from one process to the next.

A model's answers use other experts than its prompts do. A new process that shows these routes to
its policy knows, during its first prefill, which experts are worth keeping for the answer.
"""

from collections.abc import Sequence

import numpy as np

from woodstar.pager.cache import ExpertCache
from woodstar.traces.columns import Table, Tables, lists_of
from woodstar.traces.events import Rehearsal, Route
from woodstar.traces.hooks import Hooks

REMEMBERED_TOKENS = 32


class RouteHistory:
    def __init__(self, cache: ExpertCache, hooks: Hooks) -> None:
        self._cache, self._hooks = cache, hooks
        self._most = REMEMBERED_TOKENS * len(cache.geometry.sizes)
        self._decoded: Table = {}  # the latest Route events of generated tokens

    def note(self, batch: Tables) -> Tables:
        """Remember the generated tokens' routes, and pass the batch on."""
        if (table := batch.get(Route)) and not self._cache.fits:
            is_decoded = table["phase"] == "decode"
            new = {name: table[name][is_decoded] for name in ("request", "layer", "experts_count")}
            new["experts"] = table["experts"][is_decoded.repeat(table["experts_count"])]
            joined = {n: np.append(self._decoded.get(n, new[n][:0]), new[n]) for n in new}
            forgotten = joined["experts_count"][: -self._most].sum()
            kept = {name: column[-self._most :] for name, column in joined.items()}
            self._decoded = kept | {"experts": joined["experts"][forgotten:]}
        return batch

    def routes(self, request: int, earlier: Sequence[list[int]] = ()) -> list[list[int]]:
        """The last of `earlier` and of a request's routes, as [layer, *experts]. Thread-safe."""
        self._hooks.flush()
        own = []
        if (table := self._decoded) and not self._cache.fits:
            columns = table["request"], table["layer"].tolist(), lists_of(table, "experts")
            routes = zip(*columns, strict=True)
            own = [[layer, *experts.tolist()] for its, layer, experts in routes if its == request]
        return [*earlier, *own][-self._most :]

    def rehearse(self, rows: Sequence[Sequence[int]]) -> None:
        """Show `routes` to the policy, between steps. Rows of another model are skipped."""
        geometry, step = self._cache.geometry, int(self._cache.table["step"])
        for layer, *experts in filter(None, rows[-self._most :]):
            count = geometry.experts
            valid = 0 < len(experts) <= count and 0 <= min(experts) <= max(experts) < count
            if valid and layer in geometry.sizes:
                self._cache.observe(layer, np.array([experts], np.int32))
                self._hooks.emit(Rehearsal(step, layer, experts))
