"""The way from events to totals and subscribers.

Emitting only appends to a queue, and compiled code writes to logs of its own. Now and then all
these become one batch of columns, which is summed and handed on. Each subscriber runs on its own
thread behind a bounded queue, so one that raises or lags loses its own events and nothing else.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from heapq import merge
from operator import attrgetter
from threading import Event as Flag
from threading import Lock, Thread, current_thread
from time import perf_counter
from typing import Any, NamedTuple, Self, TypeVar

from woodstar.traces.columns import Tables, join, to_columns, to_events
from woodstar.traces.events import Event, Hit, Route
from woodstar.traces.totals import Totals

FLUSH_INTERVAL_S = 0.2
# With no subscriber, events wait for longer, since each flush costs most of a millisecond.
UNWATCHED_INTERVAL_S, MOST_UNWATCHED = 3.0, 256
BACKLOG_BATCHES = 64
CLOSE_TIMEOUT_S = 5.0

E = TypeVar("E", bound=Event)
log = logging.getLogger(__name__)


class Flushed(NamedTuple):
    emitted: list[Event]
    logged: Tables
    batch: Tables  # both together


class Hooks:
    """Safe to use from any thread. `settings` describes the run, and goes into its trace."""

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self._totals = Totals()
        self._pending: deque[Event] = deque()
        self._logs: list[Callable[[], Tables]] = []
        self._subscriptions: list[Subscription] = []
        self._lock = Lock()
        self._due = 0.0

    def emit(self, event: Event) -> None:
        self._pending.append(event)
        is_full = len(self._pending) >= MOST_UNWATCHED and not self._subscriptions
        if is_full or event.time > self._due:
            self.flush()

    @contextmanager
    def draining(self, drain: Callable[[], Tables]) -> Iterator[None]:
        """Meanwhile, and once more at the end, each flush takes what `drain` returns."""
        with self._lock:
            self._logs.append(drain)
        try:
            yield
        finally:
            self.flush()
            with self._lock:
                self._logs.remove(drain)

    @property
    def totals(self) -> Totals:
        """The sums of everything emitted so far."""
        self.flush()
        return self._totals

    def forget(self, request: int) -> None:
        """Free a request's own totals. It stays in the overall ones."""
        with self._lock:
            self._totals.by_request.pop(request, None)

    def subscribe(self, callback: Callable[[E], object], *kinds: type[E]) -> "Subscription":
        """Call `callback` with each later event of these kinds, or of all kinds, in order."""

        def deliver(subscription: Subscription, flushed: Flushed) -> None:
            wanted = (*kinds, Route) if Hit in kinds else kinds or (Event,)
            logged = {k: table for k, table in flushed.logged.items() if issubclass(k, wanted)}
            events = merge(flushed.emitted, to_events(logged), key=attrgetter("time"))
            for event in _with_hits(events) if Hit in kinds else events:
                if not kinds or isinstance(event, kinds):
                    subscription.guard(callback, event)

        return self._attach(deliver)

    def subscribe_batches(self, callback: Callable[[Tables], object]) -> "Subscription":
        """Like `subscribe`, with events as columns: far cheaper for a subscriber to everything."""
        return self._attach(
            lambda subscription, flushed: subscription.guard(callback, flushed.batch)
        )

    def flush(self) -> None:
        with self._lock:
            interval = FLUSH_INTERVAL_S if self._subscriptions else UNWATCHED_INTERVAL_S
            self._due = perf_counter() + interval
            events = [self._pending.popleft() for _ in range(len(self._pending))]
            logged = join(drain() for drain in self._logs)
            if batch := join([to_columns(events), logged]):
                self._totals.add(batch)
                for subscription in self._subscriptions:
                    subscription.offer(Flushed(events, logged, batch))

    def close(self) -> None:
        """Deliver what is left, and end every subscription."""
        for subscription in list(self._subscriptions):
            subscription.close()

    def _attach(self, deliver: "Deliver") -> "Subscription":
        self.flush()
        subscription = Subscription(self, deliver)
        with self._lock:
            self._subscriptions.append(subscription)
            self._due = perf_counter() + FLUSH_INTERVAL_S
        return subscription

    def _detach(self, subscription: "Subscription") -> None:
        self.flush()
        with self._lock:
            self._subscriptions = [s for s in self._subscriptions if s is not subscription]


Deliver = Callable[["Subscription", Flushed], None]


class Subscription:
    """`dropped` counts the events lost to lag, and `errors` the calls that raised."""

    def __init__(self, hooks: Hooks, deliver: Deliver) -> None:
        self.dropped = 0
        self.errors = 0
        self._hooks = hooks
        self._deliver = deliver
        self._backlog: deque[Flushed] = deque()
        self._wake = Flag()
        self._closed = False
        self._thread = Thread(target=self._run, name="woodstar-subscriber", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Deliver what was emitted before this call, unless the subscriber is stuck."""
        self._hooks._detach(self)
        self._closed = True
        self._wake.set()
        if current_thread() is not self._thread:
            self._thread.join(CLOSE_TIMEOUT_S)

    def offer(self, flushed: Flushed) -> None:
        if len(self._backlog) < BACKLOG_BATCHES:
            self._backlog.append(flushed)
            self._wake.set()
        else:
            self.dropped += sum(len(table["time"]) for table in flushed.batch.values())

    def guard(self, callback: Callable[[Any], object], argument: object) -> None:
        try:
            callback(argument)
        except Exception as error:
            self.errors += 1
            if self.errors == 1:
                log.warning("A subscriber raised %r; its later errors are only counted", error)

    def _run(self) -> None:
        while not self._closed or self._backlog:
            if not self._wake.wait(FLUSH_INTERVAL_S):
                self._hooks.flush()  # Compiled code, which logs most events, never asks for one.
            self._wake.clear()
            while self._backlog:
                self._deliver(self, self._backlog.popleft())


def _with_hits(events: Iterable[Event]) -> Iterator[Event]:
    for event in events:
        yield event
        if isinstance(event, Route):
            for expert in event.hits:
                yield Hit(
                    event.step, event.request, event.phase, event.layer, expert, time=event.time
                )
