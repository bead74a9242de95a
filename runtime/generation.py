"""A caller's end of one request."""

from collections.abc import AsyncIterator
from typing import Self

from woodstar.runtime.events import Event, Result


class Generation:
    """Iterate it for events, or await `result()`. The request is queued on first use.

    Leaving `async with`, or cancelling the task that iterates, cancels the request. A request
    whose events are not taken pauses without holding up others.
    """

    id: int  # the request's number in hook events

    def __aiter__(self) -> AsyncIterator[Event]:
        raise NotImplementedError

    async def result(self) -> Result:
        """Take the remaining events, and return the last."""
        raise NotImplementedError

    def cancel(self) -> None:
        """Stop within a layer's time. Events still run to a Result, with reason "cancelled"."""

    async def aclose(self) -> None:
        """Cancel, and wait until the engine has let go of the request."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
