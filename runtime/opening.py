"""Lets one `open` serve both `await` and `async with`."""

from collections.abc import Callable, Coroutine, Generator
from functools import cached_property, partial, wraps
from typing import Any, ParamSpec, Protocol, TypeVar


class Closeable(Protocol):
    async def aclose(self) -> None: ...


C = TypeVar("C", bound=Closeable)
P = ParamSpec("P")


class Opening(Coroutine[Any, Any, C]):
    """Await it and call `aclose` later, or enter it and have the block's end do that."""

    def __init__(self, begin: Callable[[], Coroutine[Any, Any, C]]) -> None:
        self._begin = begin

    @cached_property
    def _opening(self) -> Coroutine[Any, Any, C]:
        return self._begin()

    def __await__(self) -> Generator[Any, None, C]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> C:
        self._opened = await self
        return self._opened

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()


def opens(function: Callable[P, Coroutine[Any, Any, C]]) -> Callable[P, Opening[C]]:
    return wraps(function)(lambda *given, **named: Opening(partial(function, *given, **named)))
