"""The compute thread: it loads the model, and then schedules, runs and commits one step at a time.

It has one channel each way. Other threads put messages in its inbox, and it calls `send` with its
reports. It sleeps only on the inbox, so a message that is put there is never missed.
"""

import atexit
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread
from time import perf_counter
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from woodstar.runtime.scheduling.messages import Cancel, Command, Report
from woodstar.runtime.scheduling.reuse import Post
from woodstar.runtime.scheduling.scheduler import Scheduler
from woodstar.runtime.scheduling.step import Bell, StepOutput, StepPlan
from woodstar.traces.errors import WoodstarError

BURST_S = 0.05  # quick tokens go out a few at a time, since each delivery competes for the GIL
PROGRESS_INTERVAL_S = 0.5
# A step takes the GIL back after each kernel, and waits this long for a thread busy in Python.
SWITCH_INTERVAL_S = 0.0002

_usual_intervals: list[float] = []  # one for each open engine; the first is the program's own


class Stop(NamedTuple):
    """Cancel all requests, wait for their saves, and close everything."""


class Runner(Protocol):
    def run(self, plan: StepPlan, go_on: Callable[[float], bool], bell: Bell) -> StepOutput: ...


class Loaded(Protocol):
    """What the thread needs of all that was loaded."""

    @property
    def scheduler(self) -> Scheduler: ...
    @property
    def runner(self) -> Runner: ...


Message: TypeAlias = Command | Stop | Callable[[], object]
Reports: TypeAlias = list[tuple[int, Report]]
L = TypeVar("L", bound=Loaded)
T = TypeVar("T")


class ComputeThread(Generic[L]):
    def __init__(
        self, load: Callable[[ExitStack, Post], L], send: Callable[[Reports], object]
    ) -> None:
        """`load` puts what must be closed on the stack. It and `send` run on the new thread."""
        self.loaded: Future[L] = Future()
        self.stopped: Future[None] = Future()  # done once everything is closed
        self._send = send
        self._inbox: SimpleQueue[list[Message]] = SimpleQueue()  # finalisers may put, too
        self._unread: deque[Message] = deque()  # taken from the inbox in the middle of a step
        self._bell = np.zeros(1, np.int64)  # Set after a message that a running step should hear.
        self._stopping = False
        self._sent_at = self._progress_at = 0.0
        self._thread = Thread(target=self._main, args=(load,), name="woodstar-compute", daemon=True)
        self._thread.start()

    def post(self, *messages: Message) -> None:
        """Safe in any thread. Messages that are posted together are read together."""
        self._inbox.put(list(messages))
        if any(map(_is_urgent, messages)):
            self._bell[0] = 1

    def call(self, work: Callable[[], T]) -> T:
        """Have the thread do `work` between two steps, and wait for that."""
        done: Future[T] = Future()
        self.post(lambda: _resolve(done, work))
        wait(list[Future[Any]]([done, self.stopped]), return_when=FIRST_COMPLETED)
        if not done.done():
            raise WoodstarError("the engine is closed")
        return done.result()

    def join(self) -> None:
        """The thread outlives `stopped` by a moment, and until then keeps the model in memory."""
        self._thread.join()

    def _main(self, load: Callable[[ExitStack, Post], L]) -> None:
        def stop_at_exit() -> None:
            self.post(Stop())
            self.join()

        def live() -> None:
            with ExitStack() as stack:
                atexit.register(stop_at_exit)
                stack.callback(atexit.unregister, stop_at_exit)
                _resolve(self.loaded, lambda: load(stack, self.post))
                if not self.loaded.exception():
                    self._serve(self.loaded.result())

        _resolve(self.stopped, live)

    def _serve(self, loaded: L) -> None:
        scheduler, runner = loaded.scheduler, loaded.runner
        began = 0.0
        while scheduler.groups or not self._stopping:
            previous, began = began, perf_counter()
            self._progress_at = began
            if self._unread or not self._inbox.empty():
                self._read_inbox(scheduler)
            if plan := scheduler.schedule():
                ends_in_burst = began + (began - previous) < self._sent_at + BURST_S
                if not (ends_in_burst and scheduler.reports_can_wait()):
                    self._send_reports(scheduler)
                go_on = partial(self._between_layers, scheduler, plan)
                output = runner.run(plan, go_on, self._bell)
                scheduler.commit(plan, output)
                del output  # or a block of logits would outlive its step
                if not scheduler.reports_can_wait():
                    self._send_reports(scheduler)
            elif scheduler.reports:
                self._send_reports(scheduler)
            elif scheduler.groups or not self._stopping:
                with suppress(Empty):
                    self._unread += self._inbox.get(timeout=scheduler.rest())
        self._send_reports(scheduler)

    def _read_inbox(self, scheduler: Scheduler) -> None:
        while not self._inbox.empty():
            self._unread += self._inbox.get()
        while self._unread:
            self._handle(scheduler, self._unread.popleft())

    def _handle(self, scheduler: Scheduler, message: Message) -> None:
        if isinstance(message, Stop):
            self._stopping = True
            for request in scheduler.groups:
                scheduler.handle(Cancel(request))
        elif callable(message):
            message()
        else:
            scheduler.handle(message)

    def _between_layers(self, scheduler: Scheduler, plan: StepPlan, share: float) -> bool:
        """Heed cancels, and tell of a long step's progress. Returns whether the step goes on."""
        self._bell[0] = 0  # First, so that a message which comes too late for the loop rings anew.
        while not self._inbox.empty():
            self._unread += (messages := self._inbox.get())
            if urgent := list(filter(_is_urgent, messages)):
                for message in urgent:
                    self._handle(scheduler, message)
                if not scheduler.worth_finishing(plan):
                    return False
        if (now := perf_counter()) > self._progress_at + PROGRESS_INTERVAL_S:
            self._progress_at = now
            scheduler.report_progress(plan, share)
            self._send_reports(scheduler)
        return True

    def _send_reports(self, scheduler: Scheduler) -> None:
        if scheduler.reports:
            self._sent_at = perf_counter()
            self._send(scheduler.take_reports())


@contextmanager
def quick_switching() -> Iterator[None]:
    """Engines may close in any order, and the last one restores the program's own interval."""
    _usual_intervals.append(sys.getswitchinterval())
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    try:
        yield
    finally:
        sys.setswitchinterval(_usual_intervals.pop())


def _is_urgent(message: Message) -> bool:
    return isinstance(message, Cancel | Stop)


def _resolve(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
