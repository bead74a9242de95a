"""Lets one `open` serve both `await` and `async with`."""

from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import wraps
from typing import Any, Generic, ParamSpec, Protocol, TypeVar


class Closeable(Protocol):
    async def aclose(self) -> None: ...


C = TypeVar("C", bound=Closeable)
P = ParamSpec("P")


class Opening(Generic[C]):
    """Await it and call `aclose` later, or enter it and have the block's end do that."""

    def __init__(self, opening: Awaitable[C]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, C]:
        return self._opening.__await__()

    async def __aenter__(self) -> C:
        self._opened = await self
        return self._opened

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()


def opens(function: Callable[P, Coroutine[Any, Any, C]]) -> Callable[P, Opening[C]]:
    return wraps(function)(lambda *given, **named: Opening(function(*given, **named)))
