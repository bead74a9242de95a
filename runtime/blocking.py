"""An engine for scripts that have no event loop."""

import asyncio
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from woodstar.runtime.engine import Engine
from woodstar.runtime.events import Event, Result
from woodstar.runtime.options import DEFAULT_MODEL, Options, Settings
from woodstar.runtime.requests import Prompt
from woodstar.runtime.sampling import Sampling
from woodstar.traces.errors import WoodstarError

T = TypeVar("T")


class BlockingEngine:
    """Runs an `Engine` on a loop of its own, in the calling thread. Ctrl-C cancels a request."""

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        options: Options | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            self._runner = asyncio.Runner()
        else:
            raise WoodstarError("an event loop is running, as in a notebook: await Engine.open")
        try:
            self.engine = self.wait(Engine.open(model, options, **settings))
        except BaseException:
            self._runner.close()
            raise
        self._closed = False

    def generate(self, prompt: Prompt, sampling: Sampling | None = None, **more: Any) -> Result:
        """The whole answer. The arguments are those of `Engine.generate`."""
        return self.wait(self.engine.generate(prompt, sampling, **more).result())

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, **more: Any
    ) -> Iterator[Event]:
        """The same, event by event. Leaving the loop cancels the request."""
        generation = self.engine.generate(prompt, sampling, **more)
        while event := self.wait(anext(generation, None)):
            yield event

    def wait(self, work: Awaitable[T]) -> T:
        """Wait for any other call of `engine`, or of a `Chat` on it."""

        async def awaited() -> T:
            return await work

        return self._runner.run(awaited())

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with self._runner:
                self.wait(self.engine.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
