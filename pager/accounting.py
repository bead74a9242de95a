"""The current step: whose rows it holds, and where its time goes."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from time import perf_counter

from woodstar.pager.disk import Disk, Load
from woodstar.pager.policies import Ints
from woodstar.traces import system
from woodstar.traces.errors import WoodstarError
from woodstar.traces.events import NOBODY, EmbeddingRead, Phase, Route, Span, Stall, Step
from woodstar.traces.hooks import Hooks


class Steps:
    def __init__(self, hooks: Hooks) -> None:
        self.number = 0
        self.spans: Sequence[Span] = (NOBODY,)
        self.disk_wait_s = 0.0
        self.emit = hooks.emit
        self._began = self._ended = self._rest_s = 0.0
        self._previous: set[int] = set()

    def begin(self, spans: Sequence[Span]) -> None:
        self.spans, self.disk_wait_s, self._began = spans or (NOBODY,), 0.0, perf_counter()
        requests = {span.request for span in spans}
        self._rest_s = self._began - self._ended if requests & self._previous else 0.0
        self._previous = requests

    def end(self) -> None:
        self._ended = perf_counter()
        times = self._ended - self._began - self.disk_wait_s, self.disk_wait_s, self._rest_s
        total = sum(span.rows for span in self.spans)
        for request, phase, rows in self.spans if total else ():
            self.emit(
                Step(self.number, request, phase, rows, rows / total, *times, time=self._ended)
            )
        self.number += 1
        self.spans = (NOBODY,)

    def origin(self, owner: Span | None = None) -> tuple[int, int, Phase]:
        """The first fields of an event. What no row asked for goes to the step's first request."""
        request, phase, _ = owner or self.spans[0]
        return self.number, request, phase

    def wait(self, disk: Disk, load: Load, owner: Span) -> None:
        """Stand still until the load has arrived, or raise why it will not."""
        if not load.finished:
            began = perf_counter()
            disk.wait(load)
            seconds = perf_counter() - began
            self.disk_wait_s += seconds
            self.emit(Stall(*self.origin(owner), load.layer, load.expert, seconds))
        if not load.arrived:
            raise load.error or WoodstarError("The pager was closed during a step")

    @contextmanager
    def reading_embeddings(self, ids: list[int], row_bytes: int) -> Iterator[None]:
        """Report the rows that this thread reads meanwhile, each for its first request."""
        began, before = perf_counter(), system.thread_device_bytes()
        yield
        seconds, physical = perf_counter() - began, system.thread_device_bytes() - before
        ends = [*accumulate(span.rows for span in self.spans[:-1]), len(ids)]
        distinct = [len(set(ids[:end])) for end in [0, *ends]]
        for span, (earlier, so_far) in zip(self.spans, pairwise(distinct), strict=True):
            if rows := so_far - earlier:
                total = distinct[-1]
                own = physical * so_far // total - physical * earlier // total
                sizes = rows * row_bytes, own, seconds * rows / total
                self.emit(EmbeddingRead(*self.origin(span), *sizes))

    def routes(
        self, layer: int, top_k: int, chosen: list[int], rows: Ints | None, missed: Container[int]
    ) -> Iterator[tuple[Span, Route]]:
        """A layer's routing by request. An expert is a hit or a miss for the first that uses it."""
        seen: set[int] = set()
        cuts = list(accumulate(span.rows for span in self.spans[:-1]))
        if rows is not None:
            cuts = rows.searchsorted(cuts).tolist()
        for span, start, stop in zip(self.spans, [0, *cuts], [*cuts, len(chosen)], strict=True):
            own = chosen[start * top_k : stop * top_k]
            hits: list[int] = []
            misses: list[int] = []
            for expert in dict.fromkeys(own):
                if expert not in seen:
                    (misses if expert in missed else hits).append(expert)
            seen.update(own)
            yield span, Route(*self.origin(span), layer, top_k, own, hits, misses)
