"""The engine: one model, one memory budget, any number of requests.

One task reacts to callers and has the compute thread run the scheduler until it has news. Callers
take their events in between, so the event loop is idle, and off the GIL, while a step runs.
Call an engine from its event loop only.
"""

import asyncio
import sys
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import fields, replace
from functools import partial
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio
import numpy as np
from anyio.lowlevel import checkpoint
from anyio.to_thread import run_sync

from woodstar.kv.conversation import Conversation
from woodstar.kv.keys import content_key, tainted_key, token_of
from woodstar.kv.state import State
from woodstar.runtime.audio.frames import Frame
from woodstar.runtime.backends.base import Floats
from woodstar.runtime.events import Progress
from woodstar.runtime.generation import Generation, Prefix
from woodstar.runtime.loading import Parts, identity_of, load
from woodstar.runtime.options import DEFAULT_MODEL, Options
from woodstar.runtime.request import Branch, Request, Sample
from woodstar.runtime.sampling import Constraint, Sampling
from woodstar.runtime.worker import Worker
from woodstar.traces.errors import WoodstarError
from woodstar.traces.hooks import Hooks

if TYPE_CHECKING:
    from woodstar.runtime.audio.decode import Sound

# Text with no template, token ids, or chat messages.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]

# A step takes the GIL back after each kernel, and waits this long for a thread busy in Python.
SWITCH_INTERVAL_S = 0.0002

_COUNTED_CHARACTERS = 1 << 16  # at a time, of a text that may be far too long

_request_numbers = count()  # across engines, which may share hooks


class ContextFull(WoodstarError):
    """The prompt leaves no room for an answer."""


class Engine:
    def __init__(self, parts: Parts, options: Options, worker: Worker, load_s: float) -> None:
        self.name, self.options, self.plan = parts.checkpoint.name, options, parts.plan
        self.checkpoint, self.architecture = parts.checkpoint, parts.architecture
        self.chat_format, self.tokenizer = parts.chat_format, parts.chat_format.tokenizer
        self.pager, self.hooks, self.load_s = parts.pager, parts.pager.hooks, load_s
        self._parts, self._worker, self._inbox = parts, worker, parts.scheduler.inbox
        self._loop = asyncio.get_running_loop()
        self._live: list[Request] = []
        self._awaited: defaultdict[Request, anyio.Event] = defaultdict(anyio.Event)
        self._woken = anyio.Event()
        self._closing = False
        parts.scheduler.announce = partial(self._loop.call_soon_threadsafe, self._announce)

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        model: str | Path = DEFAULT_MODEL,
        options: Options | None = None,
        *,
        hooks: Hooks | None = None,
        progress: Progress | None = None,
        **settings: Any,
    ) -> AsyncIterator["Engine"]:
        """`settings` are fields of `Options`. `progress` is called from another thread.

        Leaving the block cancels what still runs, and flushes the store and the trace.
        """
        if unknown := settings.keys() - {field.name for field in fields(Options)}:
            raise WoodstarError(f"there is no option named {min(unknown)!r}")
        began, options = perf_counter(), replace(options or Options(), **settings)
        worker, stack, abandoned = Worker(), ExitStack(), False

        def report(stage: str, done: int, total: int) -> None:
            if abandoned:
                raise WoodstarError("opening was cancelled")
            if progress:
                progress(stage, done, total)

        if hooks is None:
            hooks = Hooks()
            stack.callback(hooks.close)
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        failure: BaseException | None = None
        try:
            parts = await worker.run(partial(load, model, options, hooks, report, stack))
            engine = cls(parts, options, worker, perf_counter() - began)
            async with anyio.create_task_group() as group:
                group.start_soon(engine._serve)
                try:
                    yield engine
                except BaseException as error:  # raised below, so that it is not put in a group
                    failure = error
                engine._close()
        finally:
            abandoned = True
            closed = worker.run(stack.close)
            worker.shutdown(wait=False)
            with anyio.CancelScope(shield=True):
                await asyncio.shield(closed)
        if failure:
            raise failure

    @property
    def queued(self) -> int:
        """How many requests have not started."""
        return sum(not (r.started or r.cancelled or r.done) for r in self._live)

    @property
    def running(self) -> int:
        return sum(bool(request.started) and not request.done for request in self._live)

    @property
    def kv_bytes(self) -> int:
        """State in RAM, running or idle."""
        return self._parts.reuse.pool.resident_bytes

    def encode(self, prompt: Prompt) -> list[int]:
        """Checked ids. For tools or thinking, use `encode_messages`. Safe in any thread."""
        if isinstance(prompt, str):
            self.check_length(prompt)
            prompt = self.tokenizer.encode_prompt(prompt)
        items: list[Any] = list(prompt)
        if items and isinstance(items[0], Mapping):
            items = self.encode_messages(items)
        return list(map(self._checked, items))

    def encode_messages(self, messages: Sequence[Mapping[str, Any]], **framing: Any) -> list[int]:
        """`chat_format.encode`, after `check_length`. A template may cut what a model said."""
        for message in messages:
            asked = isinstance(message, Mapping) and message.get("role") in ("system", "user")
            if asked and isinstance(text := message.get("content"), str):
                self.check_length(text)
        return self.chat_format.encode(messages, **framing)

    def check_length(self, text: str) -> None:
        """Refuse text that is far longer than the context, before its ids can pass the budget."""
        context, tokens = self.plan.context, 0
        if len(text) <= max(2 * context, _COUNTED_CHARACTERS):
            return
        for start in range(0, len(text), _COUNTED_CHARACTERS):
            piece = text[start : start + _COUNTED_CHARACTERS]
            if (tokens := tokens + len(self.tokenizer.encode(piece, special=True))) > 2 * context:
                about = tokens * len(text) // (start + len(piece))
                raise ContextFull(
                    f"the prompt has about {about} tokens, and the context is {context}"
                )

    def _checked(self, token: object) -> int:
        if isinstance(token, Frame):
            checked = self.architecture.audio_format().frame(token.codes)
            return token if token == checked else checked
        size = self.architecture.vocabulary
        if not (isinstance(token, int | np.integer) and 0 <= token < size):
            raise WoodstarError(f"token id {token!r:.40} is outside the vocabulary of {size}")
        return int(token)

    def _checked_embedding(self, position: int, given: Floats) -> Floats:
        hidden = self.architecture.hidden
        with suppress(TypeError, ValueError):
            vector = np.array(given, np.float32)
            if vector.shape == (hidden,) and np.isfinite(vector).all():
                return vector
        raise WoodstarError(f"the embedding at {position} must be {hidden} finite numbers")

    async def read_audio(self, sound: "Sound") -> dict[str, str]:
        """A content part for a message, from a file or from `(samples, rate)`."""
        from woodstar.runtime.audio.spectrum import read_audio

        return await run_sync(read_audio, sound, self.architecture.audio_format())

    def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        embeddings: Mapping[int, Floats] | None = None,
        hash_embeddings: bool = False,
        constraint: Callable[[], Constraint] | None = None,
        after: Prefix | None = None,
    ) -> Generation:
        """Queue a request, or refuse it at once.

        `embeddings` stand in for the prompt's tokens at their positions. They taint the state,
        unless `hash_embeddings` keys it on their content. `constraint` is called once for each
        sample. With `after`, the prompt goes on from a fork of that prefix.
        """
        request = self.request(prompt, sampling, embeddings, after, hash_embeddings)
        request.constraint = constraint
        return self.submit(request)

    async def prefill(
        self,
        prompt: Prompt,
        *,
        embeddings: Mapping[int, Floats] | None = None,
        after: Prefix | None = None,
    ) -> Prefix:
        """Compute a prompt's state, to fork from."""
        request = self.request(prompt, Sampling(max_tokens=0), embeddings, after)
        prefix = Prefix(self, request, request.keys)
        request.target = prefix.branch
        await self.submit(request).result()
        return prefix

    async def logits(self, prompt: Prompt) -> AsyncIterator[Floats]:
        """Teacher-forced logits of every position, as blocks of [rows, vocabulary]."""
        request = self.request(prompt, Sampling(max_tokens=0))
        blocks = request.logits = deque()
        async with self.submit(request) as generation:
            while not request.done or blocks:
                if blocks:
                    yield blocks[0]
                    blocks.popleft()
                    self.wake()
                else:
                    await self.news(request)
            await generation.result()
            if request.cancelled:
                raise WoodstarError("the engine was closed")

    async def flush(self) -> None:
        """Wait until the saves that have begun are on disk."""
        await run_sync(await self._worker.run(self._parts.reuse.flusher))

    async def empty_expert_cache(self) -> None:
        """Drop all experts but one of each size, so that a benchmark starts from a known state."""
        await self._worker.run(self.pager.empty)

    # The rest serves `Generation`, `Prefix` and `Chat`.

    def request(
        self,
        prompt: Prompt,
        sampling: Sampling | None,
        embeddings: Mapping[int, Floats] | None = None,
        after: Prefix | None = None,
        hashed: bool = False,
    ) -> Request:
        """A checked request, not yet submitted."""
        if after is not None and isinstance(prompt, str):  # no second beginning-of-text token
            self.check_length(prompt)
            prompt = self.tokenizer.encode(prompt, special=True)
        if after is not None and after.engine is not self:
            raise WoodstarError("the prefix belongs to another engine")
        keys, vectors, context = self.encode(prompt), {}, self.plan.context
        start = 0 if after is None else len(after)
        for position, given in (embeddings or {}).items():
            if not (isinstance(position, int | np.integer) and 0 <= position < len(keys)):
                raise WoodstarError(f"an embedding at {position!r} is outside the prompt")
            vector = vectors[start + position] = self._checked_embedding(position, given)
            token = token_of(keys[position])
            keys[position] = content_key(token, vector.tobytes()) if hashed else tainted_key(token)
        if after is not None:
            keys, vectors = after.keys + keys, {**after.embeddings, **vectors}
        if not keys:
            raise WoodstarError("the prompt is empty")

        sampling = (sampling or Sampling()).with_defaults(self.checkpoint.generation)
        self.encode(list(sampling.logit_bias))
        if (room := context - len(keys)) < (sampling.max_tokens != 0):
            raise ContextFull(
                f"the prompt has {len(keys)} tokens, which leaves no room in a context of {context}"
            )
        return Request(
            id=next(_request_numbers),
            keys=keys,
            sampling=sampling,
            max_tokens=room if sampling.max_tokens is None else min(sampling.max_tokens, room),
            embeddings=vectors,
            source=None if after is None else after.branch,
        )

    def submit(self, request: Request) -> Generation:
        if self._closing:
            raise WoodstarError("the engine is closed")
        request.samples = [Sample(request, i, self.tokenizer) for i in range(request.sampling.n)]
        self._live.append(request)
        self._post(partial(self._parts.scheduler.add, request))
        return Generation(self, request)

    def empty_state(self) -> State:
        return State(self._parts.reuse.pool)

    def keep(self, sample: Sample, branch: Branch) -> None:
        self._post(partial(self._parts.scheduler.keep, sample, branch))

    def forget(self, branch: Branch) -> None:
        self._post(partial(self._parts.reuse.keep, branch, None))

    async def open_conversation(self, path: Path | str, *, rebuild: bool) -> Conversation:
        parts = self._parts

        def open_file() -> Conversation:
            file = Conversation.open(
                Path(path).expanduser(),
                parts.model.layout,
                identity_of(parts.checkpoint, parts.backend),
                context=self.plan.context,
                recompute=parts.model.first_rows,
                rebuild=rebuild,
                hooks=self.hooks,
            )
            with ExitStack() as unless_done:  # a user's policy may raise
                unless_done.enter_context(file)
                self.pager.answers.rehearse(file.routes)
                unless_done.pop_all()
            return file

        return await self._worker.run(open_file)

    def wake(self) -> None:
        """Tell the scheduler that a caller has acted. Safe in any thread, as finalisers need."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(lambda: self._woken.set())

    async def news(self, request: Request) -> None:
        """Wait until a request that is not done has something for its caller, or is done."""
        await self._awaited[request].wait()

    def _post(self, work: Callable[[], None]) -> None:
        self._inbox.append(work)
        self.wake()

    def _announce(self) -> None:
        """Wake only those who have news, or each step would wake the whole queue."""
        for request in [r for r in self._awaited if r.events or r.logits or r.done]:
            self._awaited.pop(request).set()

    def _close(self) -> None:
        self._closing = True
        for request in self._live:
            request.cancelled = True
        self.wake()

    async def _serve(self) -> None:
        try:
            with anyio.CancelScope(shield=True):  # it ends by `_close`, once all have let go
                while self._live or not self._closing:
                    if self._woken.is_set():
                        self._woken = anyio.Event()
                    busy = await self._worker.run(self._parts.scheduler.run)
                    self._live = [request for request in self._live if not request.done]
                    self._announce()
                    await (checkpoint() if busy else self._woken.wait())
        finally:
            self._close()
            for request in self._live:  # none, unless the scheduler itself failed
                request.error, request.done = WoodstarError("the engine has stopped"), True
            self._announce()
