"""A conversation that keeps the ids that it generated, and may live in a named file.

Earlier turns are never rendered again, so a template that would write them differently today
(a new date, reasoning dropped) costs no prefill.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from woodstar.kv.companion import Turn
from woodstar.kv.conversation import Conversation
from woodstar.kv.keys import token_of
from woodstar.kv.resume import Transfer
from woodstar.kv.state import State
from woodstar.runtime.audio.frames import Frame
from woodstar.runtime.audio.parts import audio_parts, with_audio
from woodstar.runtime.engine import Engine
from woodstar.runtime.generation import Generation
from woodstar.runtime.request import Branch, Request
from woodstar.runtime.sampling import Sampling
from woodstar.traces.errors import WoodstarError

# Stands for earlier turns whose words are not on record: only what follows them is rendered.
_UNRECORDED = ({"role": "user", "content": "?"}, {"role": "assistant", "content": "."})


class Chat:
    """A turn is committed, and saved, before its Result. A cancelled answer is kept as it stands.

    With n > 1 the first sample goes on. A turn that doesn't fit raises `ContextFull` and changes
    nothing.
    """

    def __init__(
        self,
        engine: Engine,
        file: Conversation | None,
        system: str | None,
        think: bool | None,
        template_kwargs: Mapping[str, Any] | None,
    ) -> None:
        self.think, self.template_kwargs = think, template_kwargs
        self.ids = [token_of(key) for key in file.keys] if file else []
        self.notices = list(file.notices) if file else []  # what to tell the user on opening
        self._engine, self._file, self._branch = engine, file, Branch()
        self._turns = list(file.turns) if file else []
        self._latest: Request | None = None
        saved = [turn for turn in self._turns if turn.message["role"] == "system"]
        given = [] if system is None else [Turn({"role": "system", "content": system}, 0)]
        self._system = saved if self.ids else given
        if file and self.ids:
            count = f"{self.turns} turn{'s' * (self.turns != 1)}, " if self.turns else ""
            self.notices.insert(0, f"resumed {file.path}: {count}{len(self.ids)} tokens")
            if given and given != saved:
                self.notices.append(f"{file.path} keeps the system prompt that it began with")

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        engine: Engine,
        path: Path | str | None = None,
        *,
        system: str | None = None,
        think: bool | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        rebuild: bool = False,
    ) -> AsyncIterator["Chat"]:
        """Begin a chat, or resume the one in `path`. With `rebuild` its rows are computed anew."""
        file = None if path is None else await engine.open_conversation(path, rebuild=rebuild)
        chat = cls(engine, file, system, think, template_kwargs)
        try:
            if file:
                chat._restore_audio(file)
            if rebuild and not all(map(chat._spells, chat._exchanges())):
                await chat._rewrite(0)
            yield chat
        finally:
            with anyio.CancelScope(shield=True):
                if chat._latest:
                    await Generation(engine, chat._latest).aclose()
                engine.forget(chat._branch)
                if file:
                    file.close()

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [dict(turn.message) for turn in self._turns or self._system]

    @property
    def turns(self) -> int:
        return len(self._exchanges())

    def send(
        self,
        text: str,
        sampling: Sampling | None = None,
        *,
        audio: Sequence[Mapping[str, Any]] = (),
    ) -> Generation:
        """`audio` holds parts from `Engine.read_audio`, which come before the text."""
        self._check_idle()
        self._engine.check_length(text)
        return self._answer(*self._ask(self.ids, self._turns, with_audio(audio, text)), sampling)

    def send_raw(self, prompt: str | Sequence[int], sampling: Sampling | None = None) -> Generation:
        """Go on with no template. A prompt that repeats the conversation so far adds the rest."""
        self._check_idle()
        tokenizer, known = self._engine.tokenizer, self.ids
        if not known:
            added = self._engine.encode(prompt)
        elif isinstance(prompt, str):
            so_far = tokenizer.decode(map(token_of, known[known[0] == tokenizer.bos_id :]))
            self._engine.check_length(rest := prompt.removeprefix(so_far))
            added = tokenizer.encode(rest, special=True)
        else:
            added = self._engine.encode(prompt)
            # The last token was sampled but never fed, so a caller may well leave it out.
            unfed = max(len(known) - 1, self._turns[-1].start) if self._turns else len(known)
            if added[:unfed] == known[:unfed]:
                same = len(known) if added[: len(known)] == known else unfed
                known, added = known[:same], added[same:]
        if any(isinstance(key, Frame) for key in added):
            raise WoodstarError("a chat takes audio through send, which keeps it in the transcript")
        asked = Turn({"role": "user", "content": tokenizer.decode(added)}, len(known))
        return self._answer([*known, *added], [*self._turns, asked], sampling)

    def retry(self, sampling: Sampling | None = None, *, text: str | None = None) -> Generation:
        """Answer the last turn again, with `text` in place of what the user said if given."""
        asked, answered = self._last_exchange()
        if text is None:
            return self._answer(self.ids[: answered.start], self._turns[:-1], sampling)
        self._engine.check_length(text)
        said = with_audio(audio_parts([asked.message]), text)
        return self._answer(*self._ask(self.ids[: asked.start], self._turns[:-2], said), sampling)

    def prefill(self) -> Generation:
        """Compute and save whatever rows the conversation lacks, as after `rebuild`."""
        self._check_idle()
        return self._submit(self.ids, Sampling(max_tokens=0), lambda _: self._turns)

    async def undo(self) -> None:
        """Forget the last turn."""
        start = self._last_exchange()[0].start
        self.ids, self._turns = self.ids[:start], self._turns[:-2] if start else []
        await self._save_edit()

    async def drop_oldest(self, turns: int) -> None:
        """Forget the first turns, keeping the system prompt. The rest is prefilled again."""
        self._last_exchange()
        await self._rewrite(max(turns, 0))

    def _restore_audio(self, file: Conversation) -> None:
        """The file's keys name its frames, and its transcript has their codes."""
        format, parts = self._engine.architecture.audio_format, audio_parts(self.messages)
        frames: dict[int, int] = {each: each for part in parts for each in format().frames(part)}
        self.ids = [frames.get(key, id) for key, id in zip(file.keys, self.ids, strict=True)]
        if self.ids != file.keys:
            self.notices.append(
                f"{file.path} was fed audio or embeddings that it does not hold, "
                "and goes on without them"
            )

    async def _rewrite(self, first: int) -> None:
        self.ids, self._turns = await run_sync(self._retell, first)
        await self._save_edit()

    async def _save_edit(self) -> None:
        """A file keeps the rows that still apply."""
        if self._file:
            self._file.routes = []  # they would tell of what was taken back
            save = partial(self._file.save, self._engine.empty_state(), edit=True)
            if problem := (await run_sync(save, self._turns, self.ids)).problem:
                raise WoodstarError(problem)

    def _ask(self, ids: list[int], turns: list[Turn], said: object) -> tuple[list[int], list[Turn]]:
        """The prompt and the turns once the user has added a message with that content."""
        chat_format, asked = self._engine.chat_format, {"role": "user", "content": said}
        settings: dict[str, Any] = {"think": self.think, "template_kwargs": self.template_kwargs}
        if ids:
            earlier = [turn.message for turn in turns] or _UNRECORDED
            prompt = chat_format.extend(ids, earlier, [asked], **settings)
        else:
            turns = self._system
            prompt = chat_format.encode([*(turn.message for turn in turns), asked], **settings)
        return prompt, [*turns, Turn(asked, len(ids))]

    def _answer(self, ids: list[int], turns: list[Turn], sampling: Sampling | None) -> Generation:
        def transcript(answer: str) -> list[Turn]:
            return [*turns, Turn({"role": "assistant", "content": answer}, len(ids))]

        return self._submit(ids, sampling, transcript)

    def _submit(
        self, ids: list[int], sampling: Sampling | None, transcript: Callable[[str], list[Turn]]
    ) -> Generation:
        def commit(request: Request, state: State) -> Transfer:
            choice = request.samples[0].choice
            if choice is None or not request.prefilled_at:
                return Transfer()
            before = self._turns
            self.ids, self._turns = ids + choice.token_ids, transcript(choice.text)
            if self._file is None:
                return Transfer()
            replaced = self._turns[: len(before)] != before  # as in `_save_edit`, its routes go too
            earlier = [] if replaced else self._file.routes
            self._file.routes = self._engine.pager.answers.routes(request.id, earlier)
            return self._file.save(state, self._turns, self.ids, edit=True, request=request.id)

        request = self._engine.request(ids, sampling)
        request.source = self._branch if self._engine.options.reuse else None
        request.target, request.conversation, request.commit = self._branch, self._file, commit
        self._latest = request
        return self._engine.submit(request)

    def _retell(self, first: int) -> tuple[list[int], list[Turn]]:
        """The conversation from one turn on, rendered anew around the ids of its answers."""
        ids: list[int] = []
        turns: list[Turn] = []
        for exchange in self._exchanges()[first:]:
            asked, answered, said = exchange
            if not self._spells(exchange):
                said = self._engine.tokenizer.encode(answered.message["content"], special=False)
            ids, turns = self._ask(ids, turns, asked.message["content"])
            ids, turns = ids + said, [*turns, Turn(answered.message, len(ids))]
        return ids, turns

    def _spells(self, exchange: tuple[Turn, Turn, list[int]]) -> bool:
        """Whether an answer's ids still spell its text. Under another vocabulary they don't."""
        _, answered, said = exchange
        return self._engine.tokenizer.decode(said).startswith(answered.message["content"])

    def _exchanges(self) -> list[tuple[Turn, Turn, list[int]]]:
        """Each question with its answer and the answer's ids."""
        ends = [turn.start for turn in self._turns[2:]] + [len(self.ids)]
        return [
            (asked, answered, self.ids[answered.start : end])
            for (asked, answered), end in zip(pairwise(self._turns), ends, strict=False)
            if answered.message["role"] == "assistant"
        ]

    def _last_exchange(self) -> tuple[Turn, Turn]:
        self._check_idle()
        if not self.turns:
            raise WoodstarError("the conversation has no turn to go back on")
        return self._turns[-2], self._turns[-1]

    def _check_idle(self) -> None:
        if self._latest and not self._latest.settled:
            raise WoodstarError("the last answer is still running: await its result, or close it")
