"""Turns what a caller gives into a checked request, or refuses it. Safe in any thread."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from woodstar.kv.keys import content_key, tainted_key, token_of
from woodstar.runtime.audio.frames import Frame
from woodstar.runtime.backends.base import Floats
from woodstar.runtime.events import Choice
from woodstar.runtime.models import Architecture
from woodstar.runtime.prefix import Prefix
from woodstar.runtime.sampling import Constraint, Sampling
from woodstar.runtime.sampling.answer import Answer
from woodstar.runtime.sampling.sampler import Sampler, score
from woodstar.runtime.scheduling.messages import BACKLOG, Logits, Request
from woodstar.runtime.text import ChatFormat
from woodstar.traces.errors import WoodstarError

# Text with no template, token ids, or chat messages.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]
StopWhen: TypeAlias = Callable[[], Callable[[str], bool]]

_COUNTED_CHARACTERS = 1 << 16  # at a time, of a text that may be far too long

_request_numbers = count()  # across engines, which may share hooks


class ContextFull(WoodstarError):
    """The prompt leaves no room for an answer."""


@dataclass(frozen=True)
class Requests:
    chat_format: ChatFormat
    architecture: Architecture
    context: int
    defaults: Mapping[str, Any]  # the checkpoint's sampling settings

    def encode(self, prompt: Prompt) -> list[int]:
        """Checked ids. For other template settings, use `encode_messages`."""
        if isinstance(prompt, str):
            self.check_length(prompt)
            prompt = self.chat_format.tokenizer.encode_prompt(prompt)
        items: list[Any] = list(prompt)
        if items and isinstance(items[0], Mapping):
            items = self.encode_messages(items)
        return list(map(self._checked, items))

    def encode_messages(self, messages: Sequence[Mapping[str, Any]], **framing: Any) -> list[int]:
        self.check_messages(messages)
        return self.chat_format.encode(messages, **framing)

    def check_messages(self, messages: Sequence[Any]) -> None:
        """`check_length` of what was asked. A template may cut what a model said."""
        for message in messages:
            asked = isinstance(message, Mapping) and message.get("role") in ("system", "user")
            if asked and isinstance(text := message.get("content"), str):
                self.check_length(text)

    def check_length(self, text: str) -> None:
        """Refuse text that is far longer than the context, before its ids can pass the budget."""
        context, tokenizer, tokens = self.context, self.chat_format.tokenizer, 0
        if len(text) <= max(2 * context, _COUNTED_CHARACTERS):
            return
        for start in range(0, len(text), _COUNTED_CHARACTERS):
            piece = text[start : start + _COUNTED_CHARACTERS]
            if (tokens := tokens + len(tokenizer.encode(piece, special=True))) > 2 * context:
                about = tokens * len(text) // (start + len(piece))
                raise ContextFull(
                    f"the prompt has about {about} tokens, and the context is {context}"
                )

    def build(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        embeddings: Mapping[int, Floats] | None = None,
        hash_embeddings: bool = False,
        after: Prefix | None = None,
        constraint: Callable[[], Constraint] | None = None,
        stop_when: StopWhen | None = None,
        score_from: int | None = None,
        read: Callable[[Choice], Choice] | None = None,
    ) -> Request:
        """The arguments are those of `Engine.generate`. `read` has the last word on each choice."""
        tokenizer = self.chat_format.tokenizer
        if after is not None and isinstance(prompt, str):  # no second beginning-of-text token
            self.check_length(prompt)
            prompt = tokenizer.encode(prompt, special=True)
        keys, vectors = self.encode(prompt), {}
        start = 0 if after is None else len(after)
        for position, given in (embeddings or {}).items():
            if not (isinstance(position, int | np.integer) and 0 <= position < len(keys)):
                raise WoodstarError(f"an embedding at {position!r} is outside the prompt")
            vector = vectors[start + position] = self._checked_embedding(position, given)
            token, content = token_of(keys[position]), vector.tobytes()
            keys[position] = content_key(token, content) if hash_embeddings else tainted_key(token)
        if after is not None:
            keys, vectors = after.keys + keys, {**after.embeddings, **vectors}
        sampling = self.fitted(sampling or Sampling(), len(keys))

        def answer(index: int) -> Answer:
            sampler = Sampler(sampling, index, keys, constraint() if constraint else None)
            stops = stop_when() if stop_when else None
            return Answer(index, sampling, sampler, tokenizer, stops, read)

        request = Request(
            id=next(_request_numbers),
            keys=keys,
            answers=list(map(answer, range(sampling.n))),
            backlog=BACKLOG * sampling.n,
            embeddings=vectors,
            source=None if after is None else after.branch,
        )
        if score_from is None:
            return request
        if not (isinstance(score_from, int) and 1 <= score_from <= len(keys)):
            raise WoodstarError(f"score_from must be from 1 to {len(keys)}, not {score_from!r}")
        digest = partial(_scores, keys, sampling.top_logprobs)
        return replace(request, logits_from=score_from - 1, digest=digest)

    def fitted(self, sampling: Sampling, length: int) -> Sampling:
        """With the checkpoint's defaults, and no more tokens than fit after the prompt."""
        if not length:
            raise WoodstarError("the prompt is empty")
        self.encode(list(sampling.logit_bias))
        if (room := self.context - length) < (sampling.max_tokens != 0):
            raise ContextFull(
                f"the prompt has {length} tokens, which leaves no room in a context of "
                f"{self.context}"
            )
        most = room if sampling.max_tokens is None else min(sampling.max_tokens, room)
        return replace(sampling.with_defaults(self.defaults), max_tokens=most)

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


def _scores(keys: list[int], top: int, start: int, block: Floats) -> Logits:
    """Each position's logits score the key after it."""
    pairs = zip(block, keys[start + 1 : start + 1 + len(block)], strict=False)
    return Logits(scores=tuple(score(logits, token_of(key), top) for logits, key in pairs))
