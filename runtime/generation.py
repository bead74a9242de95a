"""A caller's end of one request."""

from typing import TYPE_CHECKING, Self

from woodstar.runtime.events import IO, Event, Result, Timing, Token, Usage
from woodstar.runtime.request import Branch, Request
from woodstar.runtime.worker import finished

if TYPE_CHECKING:
    from woodstar.runtime.engine import Engine


class Prefix:
    """A live state to fork from, with `engine.generate(more, after=prefix)`.

    Forks share its pages. Under memory pressure it gives them up, and is computed again when used.
    """

    def __init__(self, engine: "Engine", request: Request, keys: list[int]) -> None:
        self.keys, self.embeddings, self.branch = keys, request.embeddings, Branch()
        self.engine = engine

    def __len__(self) -> int:
        return len(self.keys)

    def release(self) -> None:
        self.engine.forget(self.branch)

    __del__ = release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Generation:
    """Iterate it for events, or await `result()`.

    Leaving `async with`, cancelling the task that waits on it, or dropping it cancels the request.
    A request whose events are not taken pauses, without holding up others.
    """

    def __init__(self, engine: "Engine", request: Request) -> None:
        self.id = request.id  # the request's number in hook events
        self._engine, self._request = engine, request
        self._taken = [0] * len(request.samples)  # tokens of each sample
        self._result: Result | None = None

    @property
    def ready(self) -> bool:
        """Whether the next event is here already. Tokens come in bursts."""
        return bool(self._request.events)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        request = self._request
        try:
            while not request.events and not request.done:
                await self._engine.news(request)
            if not request.events and request.committed:
                await finished(request.committed)
        except BaseException:
            self.cancel()
            raise
        if request.events:
            if request.paused:
                self._engine.wake()
            event = request.events.popleft()
            if isinstance(event, Token):
                self._taken[event.index] += 1
            return event
        if request.error:
            raise request.error
        if self._result:
            raise StopAsyncIteration
        self._result = self._summarise()
        return self._result

    async def result(self) -> Result:
        """Take the remaining events, and return the last."""
        while self._result is None:
            await anext(self)
        return self._result

    async def saved(self) -> Result:
        """The result once the store has the request's state, so that it tells of that save too."""
        await self.result()
        for save in self._request.saves:
            await finished(save)
        return self._summarise()

    def fork(self, index: int = 0) -> Prefix:
        """The prompt, and the tokens of one sample that have been taken so far."""
        request, sample = self._request, self._request.samples[index]
        prefix = Prefix(
            self._engine, request, sample.keys(0, len(request.keys) + self._taken[index])
        )
        self._engine.keep(sample, prefix.branch)
        return prefix

    def cancel(self) -> None:
        """Stop within a layer's time. Events still run to a Result, with reason "cancelled"."""
        if not self._request.done:
            self._request.cancelled = True
            self._engine.wake()

    __del__ = cancel

    async def aclose(self) -> None:
        """Cancel, and wait until the engine has let go of the request."""
        self.cancel()
        while not self._request.done:
            await self._engine.news(self._request)
        if self._request.committed:
            await finished(self._request.committed)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _summarise(self) -> Result:
        request, started = self._request, self._request.started
        choices = [sample.choice for sample in request.samples if sample.choice]
        counts = self._engine.hooks.totals.request(request.id)
        writes = filter(None, (*request.saves, request.committed))
        problems = [write.result().problem for write in writes if write.done()]
        began = request.started_at or request.ended_at
        prefilled = request.prefilled_at or request.ended_at
        return Result(
            choices,
            Usage(
                prompt_tokens=len(request.keys),
                cached_tokens=started.cached_tokens if started else 0,
                completion_tokens=sum(len(choice.token_ids) for choice in choices),
            ),
            IO(**{name: getattr(counts, name) for name in IO.__dataclass_fields__}),
            Timing(
                load_s=self._engine.load_s,
                queue_s=began - request.submitted_at,
                prefill_s=prefilled - began,
                decode_s=request.ended_at - prefilled,
            ),
            started.divergence if started else None,
            tuple(dict.fromkeys(filter(None, (*request.warnings, *problems)))),
        )
