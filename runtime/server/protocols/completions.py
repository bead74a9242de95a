"""OpenAI's /v1/completions: a prompt with no template. Chat completions are built on it."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Annotated, Any, ClassVar

from pydantic import Field, StrictInt

from woodstar.runtime.events import Choice, Result
from woodstar.runtime.replies import Call
from woodstar.runtime.server.ask import Ask
from woodstar.runtime.server.protocols.parameters import Parameters
from woodstar.runtime.server.protocols.writer import Placed, Writer, accounts, frame
from woodstar.runtime.server.refusals import Json, unsupported
from woodstar.runtime.server.settings import MAX_SAMPLES


class ChoiceParameters(Parameters):
    max_tokens: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    stop: str | list[str] = []
    stream_options: Json = {}


class CompletionParameters(ChoiceParameters):
    IDLE: ClassVar[Mapping[str, Sequence[Any]]] = {"echo": [False], "best_of": [1], "suffix": [""]}

    prompt: str | Annotated[list[Any], Field(min_length=1)]
    logprobs: StrictInt | None = None

    def ask(self) -> Ask:
        prompt = self.prompt
        if isinstance(prompt, list) and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise unsupported("prompt", "as a list of several")
            prompt = prompt[0]
        if isinstance(prompt, list) and not all(type(id) is int for id in prompt):
            raise unsupported("prompt", "other than text or token ids")
        top = self.logprobs or 0
        return Ask(
            prompt=prompt,
            sampling=self.sampling(
                self.stop, max_tokens=self.max_tokens, n=self.n, top_logprobs=top
            ),
            stream=self.stream,
            logprobs=self.logprobs is not None,
            echo=self.stream_options,
        )


class ChoiceWriter(Writer):
    OBJECT: ClassVar[str]
    CHUNK: ClassVar[str]

    def said(self, pieces: list[Placed]) -> Json:
        """A choice's own fields, for a chunk's pieces or for all of them."""
        raise NotImplementedError

    def logprobs(self, index: int) -> Json:
        raise NotImplementedError

    def on_pieces(self, index: int, pieces: list[Placed]) -> Iterator[str]:
        if pieces or self.replies[index].tokens:
            yield self.chunk(self._choice(index, pieces, None))

    def on_finish(self, choice: Choice, pieces: list[Placed]) -> Iterator[str]:
        yield from self.on_pieces(choice.index, pieces)
        yield self.chunk(self._choice(choice.index, [], choice))

    def on_result(self, result: Result) -> Iterator[str]:
        if self.ask.echo.get("include_usage"):
            yield frame(self._envelope([]) | {"usage": self._usage(result)})
        yield "data: [DONE]\n\n"

    def whole(self, result: Result) -> Json:
        choices = [
            self._choice(choice.index, list(enumerate(reply.parts)), choice)
            for choice, reply in zip(result.choices, self.replies, strict=True)
        ]
        return self._envelope(choices) | {"usage": self._usage(result)}

    def chunk(self, choice: Json) -> str:
        return frame(self._envelope([choice]))

    def _choice(self, index: int, pieces: list[Placed], ended: Choice | None) -> Json:
        reply = self.replies[index]
        logprobs = self.logprobs(index) if self.ask.logprobs else None
        reply.tokens.clear()
        reason: str | None = ended.finish_reason if ended else None
        if reason == "stop" and reply.calls:
            reason = "tool_calls"
        return {"index": index, **self.said(pieces), "logprobs": logprobs, "finish_reason": reason}

    def _envelope(self, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": self.CHUNK if self.ask.stream else self.OBJECT,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self, result: Result) -> Json:
        usage, reasoning = result.usage, sum(reply.reasoning_tokens for reply in self.replies)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
            **accounts(result),
        }


class CompletionWriter(ChoiceWriter):
    ID_PREFIX, OBJECT, CHUNK = "cmpl-", "text_completion", "text_completion"

    def said(self, pieces: list[Placed]) -> Json:
        return {"text": "".join(piece.text for _, piece in pieces if not isinstance(piece, Call))}

    def logprobs(self, index: int) -> Json:
        reply = self.replies[index]
        entries = list(map(self.logprob, reply.tokens))
        lengths = [len(token.text) for token in reply.tokens]
        written = sum(len(part.text) for part in reply.parts if not isinstance(part, Call))
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries
            ],
            "text_offset": list(accumulate(lengths, initial=written - sum(lengths)))[:-1],
        }
