"""What the protocols' answers share: the engine's events go in, and stream frames come out."""

import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import ClassVar, TypeAlias

from woodstar.runtime.events import Choice, Event, Finished, Result, Started, Token
from woodstar.runtime.replies import Call, Part, ReplyParser
from woodstar.runtime.server.prompts import Job
from woodstar.runtime.server.refusals import Json, Refusal, dumps
from woodstar.runtime.text import Tokenizer

Placed: TypeAlias = tuple[int, Part]  # a new piece, and the number of the part that it belongs to


class Reply:
    """One sample's answer so far."""

    def __init__(self, parser: ReplyParser, parallel: bool) -> None:
        self._parser, self._parallel = parser, parallel
        self.parts: list[Part] = []
        self.tokens: list[Token] = []  # those whose logprobs are still to be written
        self.reasoning_tokens = 0

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if isinstance(part, Call)]

    @property
    def reasoning(self) -> bool:
        return self._parser.place == "reasoning"

    def push(self, text: str) -> list[Placed]:
        self.reasoning_tokens += self.reasoning
        return list(self._place(self._parser.push(text)))

    def finish(self) -> list[Placed]:
        return list(self._place(self._parser.finish()))

    def _place(self, pieces: Iterable[Part]) -> Iterator[Placed]:
        for piece in pieces:
            last = self.parts[-1] if self.parts else None
            if isinstance(piece, Call):
                if not self._parallel and self.calls:
                    continue
                self.parts.append(piece)
            elif type(last) is type(piece) and not isinstance(last, Call | None):
                last.text += piece.text
            else:
                self.parts.append(type(piece)(piece.text))
            yield len(self.parts) - 1, piece


class Writer:
    """The `on_` methods are generators, which only a stream runs."""

    ID_PREFIX: ClassVar[str]

    def __init__(self, job: Job, model: str, tokenizer: Tokenizer) -> None:
        self.ask, self.model, self.tokenizer = job.ask, model, tokenizer
        self.id, self.created = self.ID_PREFIX + secrets.token_hex(12), int(time.time())
        self.replies = [
            Reply(job.parser(), job.ask.rules.parallel) for _ in range(job.ask.sampling.n)
        ]

    def take(self, event: Event) -> Iterable[str]:
        if isinstance(event, Token):
            reply = self.replies[event.index]
            stops = event.id in self.tokenizer.stop_ids and not self.ask.sampling.ignore_eos
            if self.ask.logprobs and not stops and not reply.reasoning:
                reply.tokens.append(event)
            return self.on_pieces(event.index, reply.push(event.text))
        if isinstance(event, Finished):
            return self.on_finish(event.choice, self.replies[event.choice.index].finish())
        if isinstance(event, Started):
            return self.on_start(event)
        return self.on_result(event) if isinstance(event, Result) else ()

    def on_start(self, started: Started) -> Iterator[str]:
        yield from ()

    def on_pieces(self, index: int, pieces: list[Placed]) -> Iterator[str]:
        raise NotImplementedError

    def on_finish(self, choice: Choice, pieces: list[Placed]) -> Iterator[str]:
        raise NotImplementedError

    def on_result(self, result: Result) -> Iterator[str]:
        raise NotImplementedError

    def whole(self, result: Result) -> Json:
        """The answer to a request that is not streamed."""
        raise NotImplementedError

    def failure(self, refusal: Refusal) -> str:
        return frame(refusal.for_openai())

    def ping(self) -> str:
        """An event that means nothing, for clients whose timeouts don't count comments."""
        return ""

    def logprob(self, token: Token) -> Json:
        def entry(id: int, logprob: float) -> Json:
            spelled = self.tokenizer.token_bytes(id)
            text = spelled.decode(errors="backslashreplace")
            return {"token": text, "logprob": logprob, "bytes": list(spelled)}

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*top) for top in token.top]}


class BlockWriter(Writer):
    """For protocols that stream one sample as blocks, each opened, filled and closed in turn."""

    _open: int | None = None

    def on_pieces(self, index: int, pieces: list[Placed]) -> Iterator[str]:
        for position, piece in pieces:
            if position != self._open:
                yield from self._close()
                self._open = position
                yield from self.open_block(position)
            yield self.fill_block(position, piece)

    def on_finish(self, choice: Choice, pieces: list[Placed]) -> Iterator[str]:
        yield from self.on_pieces(0, pieces)
        yield from self._close()

    def _close(self) -> Iterable[str]:
        return () if self._open is None else self.close_block(self._open)

    def open_block(self, position: int) -> Iterator[str]:
        raise NotImplementedError

    def fill_block(self, position: int, piece: Part) -> str:
        raise NotImplementedError

    def close_block(self, position: int) -> Iterator[str]:
        raise NotImplementedError


def frame(data: Json) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {dumps(data)}\n\n"


def accounts(result: Result) -> Json:
    """What we add to every protocol's usage. The text that was cached may be another client's."""
    divergence = result.divergence
    return {
        "io": asdict(result.io),
        "timing": {
            name: value for name, value in asdict(result.timing).items() if name != "load_s"
        },
        "divergence": divergence and {"position": divergence.position, "text": divergence.prompt},
    }
