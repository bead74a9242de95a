"""Counts the requests that are in the server, and the memory that they hold.

Invariant: a request is refused before it would pass either limit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from woodstar.runtime.options import format_size
from woodstar.runtime.server.refusals import Refusal


def stopping() -> Refusal:
    return Refusal("the server is stopping", 503, code="server_stopping")


class Ticket:
    def __init__(self, admission: "Admission") -> None:
        self._admission = admission
        self.held = 0
        self.on_close: Callable[[], None] | None = None  # called if the server closes meanwhile

    def hold(self, size: int, *, refusable: bool = True) -> None:
        """Hold `size` bytes in place of what was held."""
        admission = self._admission
        others = admission.held - self.held
        if refusable and size > admission.capacity:
            message = f"this request needs more than the {format_size(admission.capacity)} for all"
            advice = "send fewer prompts, lower n or logprobs, or raise --max-body"
            raise Refusal(f"{message}: {advice}", 413, code="request_too_large")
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
    def enter(self) -> Iterator[Ticket]:
        self.check_open()
        if len(self.tickets) >= self.most_requests:
            raise Refusal(f"{self.most_requests} requests are in progress: try again soon", 429)
        self.tickets.add(ticket := Ticket(self))
        try:
            yield ticket
        finally:
            ticket.hold(0)
            ticket.on_close = None  # which would keep the request in memory until a collection
            self.tickets.remove(ticket)

    def check_open(self) -> None:
        if self.closed:
            raise stopping()

    def close(self) -> None:
        self.closed = True
        for ticket in self.tickets:
            if ticket.on_close:
                ticket.on_close()
