"""Between the layers of a step: it may be given up, and a long one tells its progress."""

from collections.abc import Callable, Mapping
from time import perf_counter

from woodstar.runtime.events import Prefilled
from woodstar.runtime.feeding import Feed
from woodstar.runtime.request import Sample

PROGRESS_INTERVAL_S = 0.5


class Abandoned(Exception):
    """Most of the step is for cancelled requests. Less is lost by running the rest again."""


class Watch:
    """Called before each layer."""

    def __init__(
        self, feeds: Mapping[Sample, Feed], layers: int, announce: Callable[[], object]
    ) -> None:
        self._feeds, self._layers, self._announce = feeds, layers, announce
        self._rows = [(sample.request, len(fed.keys)) for sample, fed in feeds.items()]
        # Carried state is half written between layers, and would go back to its last snapshot.
        self._half = sum(len(fed.keys) + fed.state.at_risk for fed in feeds.values()) / 2
        self._layer, self._reported_at = 0, perf_counter()

    def __call__(self) -> None:
        cancelled = 0
        for request, count in self._rows:
            cancelled += count * request.cancelled
        if cancelled > self._half:
            raise Abandoned
        if perf_counter() > self._reported_at + PROGRESS_INTERVAL_S:
            self._report()
        self._layer += 1

    def _report(self) -> None:
        self._reported_at = perf_counter()
        for sample, fed in self._feeds.items():
            request = sample.request
            if not sample.tokens and request.logits is None and not request.paused:
                done = len(fed.state) + len(fed.keys) * self._layer // self._layers
                request.events.append(Prefilled(done, sample.length))
        self._announce()
