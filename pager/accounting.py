"""The current step: whose rows it holds, and where its time goes. See `kernels.steps`."""

from collections.abc import Sequence

import numpy as np

from woodstar.pager import kernels
from woodstar.pager.cache import ExpertCache
from woodstar.traces.events import NOBODY, PHASES, Phase, Span
from woodstar.traces.hooks import Hooks


class _Listing:
    """Spans, with their SPAN records for compiled code."""

    def __init__(self, spans: tuple[Span, ...]) -> None:
        fields = [(request, PHASES.index(phase), rows) for request, phase, rows in spans]
        self._records = np.array(fields, np.int64)
        self.spans, self.address = spans, self._records.ctypes.data
        self.requests = {span.request for span in spans if span.rows}
        self.rows = sum(span.rows for span in spans)


class Steps:
    def __init__(self, hooks: Hooks, cache: ExpertCache) -> None:
        self.number = self.rows = 0  # `rows` are those of the step that began last.
        self.emit, self._cache, self._kernels = hooks.emit, cache, kernels.load("steps")
        self._listing = self._latest = self._nobody = _Listing((NOBODY,))
        self._kernels.begin(cache.address, 0, self._nobody.address, 1, False)

    def begin(self, spans: Sequence[Span]) -> None:
        listing = previous = self._latest
        if spans != previous.spans:  # A stream's steps have the same.
            listing = self._latest = _Listing(tuple(spans) or (NOBODY,))
        goes_on = not listing.requests.isdisjoint(previous.requests)
        self._listing, self.rows = listing, listing.rows
        spans_at, count = listing.address, len(listing.spans)
        self._kernels.begin(self._cache.address, self.number, spans_at, count, goes_on)

    def end(self, finished: bool) -> bool:
        """Returns whether a read has failed.

        A step that was stopped or failed took its time, but it processed no row.
        """
        self.number, self._listing = self.number + 1, self._nobody
        return self._cache.call(self._kernels.end, self.rows, finished, self._nobody.address)  # type: ignore[no-any-return]

    def origin(self) -> tuple[int, int, Phase]:
        """The first fields of an event. What no row asked for goes to the step's first request."""
        request, phase, _ = self._listing.spans[0]
        return self.number, request, phase
