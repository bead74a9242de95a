"""OpenAI's /v1/completions: prompts with no template, and the scores of their own tokens."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any

from pydantic import Field, StrictInt

from woodstar.runtime.replies import Text
from woodstar.runtime.server.logprobs import Scored
from woodstar.runtime.server.prompts import Job
from woodstar.runtime.server.protocols.choices import ChoiceWriter, SampleCount
from woodstar.runtime.server.protocols.parameters import Parameters
from woodstar.runtime.server.refusals import Json, Refusal, unsupported
from woodstar.runtime.server.reply import Placed
from woodstar.runtime.server.request import ParsedRequest
from woodstar.runtime.server.scoring import Scores, unpacked
from woodstar.runtime.server.settings import MAX_CHOICES
from woodstar.runtime.server.wire import Frame
from woodstar.runtime.text import Tokenizer


class CompletionParameters(Parameters):
    IDLE = {"add_special_tokens": [True]}

    prompt: str | Annotated[list[Any], Field(min_length=1)]
    n: SampleCount = 1
    logprobs: StrictInt | bool = False
    echo: bool = False
    stream_options: Json = {}

    def to_request(self) -> ParsedRequest:
        several = isinstance(self.prompt, list) and isinstance(self.prompt[0], str | list)
        prompts = self.prompt if several else [self.prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise Refusal(
                f"prompt: the prompts times n are more than {MAX_CHOICES}", param="prompt"
            )
        if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in prompts):
            raise unsupported("prompt", "other than text or token ids")
        return self.request(
            prompts=prompts,
            top_logprobs=int(self.logprobs),
            logprobs=self.logprobs is not False,
            echo=self.echo,
            for_writer=self.stream_options,
        )


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(type(id) is int for id in prompt)


@dataclass(frozen=True)
class _Echo:
    text: str
    ids: list[int]
    scores: Scores | None
    tokenizer: Tokenizer

    def __iter__(self) -> Iterator[Scored]:
        assert self.scores is not None
        # Encoding may have put a beginning-of-text token or a space before the client's text.
        offset = len(self.text) - len(self.tokenizer.decode(self.ids))
        decoder, scores = self.tokenizer.stream(), chain([(None, ())], unpacked(self.scores))
        for id, (logprob, top) in zip(self.ids, scores, strict=True):
            yield Scored(id, logprob, top, max(offset, 0))
            offset += len(decoder.push(id))


class CompletionWriter(ChoiceWriter):
    ID_PREFIX, OBJECT, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, job: Job, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(job, model, tokenizer)
        self._echoes: dict[int, _Echo] = {}  # by sample, until they are written

    def take_prompt(self, prompt: int, scores: Scores | None) -> Iterable[Frame]:
        given, ids, n = self.request.prompts[prompt], self.prompts[prompt], self.request.sampling.n
        text = given if isinstance(given, str) else self.tokenizer.decode(ids)
        indices = range(prompt * n, (prompt + 1) * n)
        for index in indices:
            self._echoes[index] = _Echo(text, ids, scores, self.tokenizer)
            self.samples[index].characters = len(text)
        return [self.envelope([self.choice(index, [])]) for index in indices if self.request.stream]

    def choice(self, index: int, pieces: list[Placed], *, ended: bool = False) -> Json:
        choice = super().choice(index, pieces, ended=ended)
        self._echoes.pop(index, None)
        return choice

    def said(self, index: int, pieces: list[Placed]) -> Json:
        echoed = self._echoes[index].text if index in self._echoes else ""
        return {"text": echoed + "".join(p.text for _, p in pieces if isinstance(p, Text))}

    def logprobs(self, index: int) -> Json:
        tokens = self._echoes.get(index, ()), self.samples[index].logprobs.take_new()
        return {
            "tokens": (self.spell(token.id) for token in chain(*tokens)),
            "token_logprobs": (token.logprob for token in chain(*tokens)),
            "top_logprobs": map(self._alternatives, chain(*tokens)),
            "text_offset": (token.offset for token in chain(*tokens)),
        }

    def _alternatives(self, token: Scored) -> dict[str, float] | None:
        """The likeliest tokens and the one that is there. Of two spelled alike, the likelier."""
        if token.logprob is None:
            return None
        found: dict[str, float] = {}
        for id, logprob in (*token.top, (token.id, token.logprob)):
            found.setdefault(self.spell(id), logprob)
        return found
