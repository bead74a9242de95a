"""What OpenAI's completions and chat completions share: an answer that is a list of choices."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, TypeAlias

from pydantic import Field

from woodstar.runtime.events import Result
from woodstar.runtime.server.protocols.writer import Writer, accounts
from woodstar.runtime.server.refusals import Json
from woodstar.runtime.server.reply import Placed
from woodstar.runtime.server.settings import MAX_SAMPLES
from woodstar.runtime.server.wire import Frame

SampleCount: TypeAlias = Annotated[int, Field(ge=1, le=MAX_SAMPLES)]


class ChoiceWriter(Writer):
    OBJECT: ClassVar[str]
    CHUNK: ClassVar[str]

    def said(self, index: int, pieces: list[Placed]) -> Json:
        """A choice's own fields, for a chunk's pieces or for all of its parts."""
        raise NotImplementedError

    def logprobs(self, index: int) -> Json:
        """Those that have not been written yet."""
        raise NotImplementedError

    def on_pieces(self, index: int, pieces: list[Placed]) -> Iterator[Frame]:
        if pieces or self.samples[index].logprobs.has_new:
            yield self.envelope([self.choice(index, pieces)])

    def on_finish(self, index: int) -> Iterator[Frame]:
        yield self.envelope([self.choice(index, [], ended=True)])

    def on_result(self, result: Result) -> Iterator[Frame]:
        if self.request.for_writer.get("include_usage"):
            yield self.envelope([]) | {"usage": self._usage(result)}
        yield "data: [DONE]\n\n"

    def whole(self, result: Result) -> Json:
        choices = (
            self.choice(index, list(enumerate(sample.reply.parts)), ended=True)
            for index, sample in enumerate(self.samples)
        )
        return self.envelope(choices) | {"usage": self._usage(result)}

    def choice(self, index: int, pieces: list[Placed], *, ended: bool = False) -> Json:
        sample = self.samples[index]
        reason = "length" if sample.out_of_room else "tool_calls" if sample.reply.calls else "stop"
        return {
            "index": index,
            **self.said(index, pieces),
            "logprobs": self.logprobs(index) if self.request.logprobs else None,
            "finish_reason": reason if ended else None,
        }

    def envelope(self, choices: list[Json] | Iterator[Json]) -> Json:
        return {
            "id": self.id,
            "object": self.CHUNK if self.request.stream else self.OBJECT,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self, result: Result) -> Json:
        usage, reasoning = result.usage, sum(each.reply.reasoning_tokens for each in self.samples)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
            **accounts(result),
        }
