"""Counts the requests that are in the server, and the memory that they hold.

Invariant: a request is refused before it would pass either limit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from woodstar.runtime.options import format_size
from woodstar.runtime.server.refusals import Refusal

STOPPING = "the server is stopping"


class Ticket:
    def __init__(self, admission: "Admission", stop: Callable[[], None]) -> None:
        self._admission, self.stop = admission, stop
        self.held = 0

    def hold(self, size: int, *, refusable: bool = True) -> None:
        """Hold `size` bytes in place of what was held."""
        admission = self._admission
        others = admission.held - self.held
        if refusable and size > admission.capacity:
            message = f"this request needs more than the {format_size(admission.capacity)} for all"
            raise Refusal(f"{message}: lower n, stream logprobs or raise --max-body", 413)
        if refusable and size > self.held and others + size > admission.capacity:
            raise Refusal("the requests in progress fill their memory: try again soon", 429)
        admission.held, self.held = others + size, size


class Admission:
    def __init__(self, most_requests: int, capacity: int) -> None:
        self.most_requests, self.capacity = most_requests, capacity
        self.tickets: set[Ticket] = set()
        self.held = 0
        self.closed = False

    @contextmanager
    def enter(self, stop: Callable[[], None]) -> Iterator[Ticket]:
        """`stop` is called if the server closes meanwhile."""
        if self.closed:
            raise Refusal(STOPPING, 503)
        if len(self.tickets) >= self.most_requests:
            raise Refusal(f"{self.most_requests} requests are in progress: try again soon", 429)
        self.tickets.add(ticket := Ticket(self, stop))
        try:
            yield ticket
        finally:
            ticket.hold(0)
            self.tickets.remove(ticket)

    def close(self) -> None:
        self.closed = True
        for ticket in self.tickets:
            ticket.stop()
