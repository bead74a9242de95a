"""Turns a request into what the engine takes. This can take a while, so it runs off the loop."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from woodstar.runtime.engine import Engine
from woodstar.runtime.replies import ReplyParser, detect
from woodstar.runtime.replies.constraint import Constraints
from woodstar.runtime.replies.formats import FORMATS, Opening
from woodstar.runtime.replies.history import History
from woodstar.runtime.sampling import Constraint
from woodstar.runtime.server.ask import Ask
from woodstar.runtime.server.refusals import Refusal
from woodstar.runtime.server.settings import Settings
from woodstar.runtime.text import Message
from woodstar.runtime.text.messages import normalise

# A coding agent puts this first, and changes it in every request, so nothing could be reused.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")
_MARKER_TOKENS = 16  # enough of a prompt's end to hold a marker and its padding


@dataclass(frozen=True)
class Job:
    ask: Ask  # without its messages, which are no longer needed
    ids: list[int]
    constraint: Callable[[], Constraint] | None
    parser: Callable[[], ReplyParser]


class Prompter:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self.format = detect(engine.chat_format.source)
        self._history = History(engine.chat_format, self.format)
        self._constraints = Constraints(engine.tokenizer, self.format)

    def prepare(self, ask: Ask) -> Job:
        ids, opening = self.encode(ask)
        if len(ids) >= (context := self._engine.plan.context):
            # Coding agents know these words, and shorten their transcript.
            message = f"prompt is too long: {len(ids)} tokens > {context - 1} maximum"
            raise Refusal(f"{message}, in a context of {context}", code="context_length_exceeded")
        format, tools = self.format if ask.prompt is None else FORMATS["plain"], ask.rules.tools
        # Some templates cannot switch thinking off. A grammar can.
        allowed = "decided" if opening == "free" and self._thinks(ask) is False else opening
        room = min(context - len(ids), ask.sampling.max_tokens or context)
        return Job(
            replace(ask, messages=(), prompt=None),
            ids,
            self._constraints.compile(allowed, ask.rules.within(room)),
            lambda: ReplyParser(format, opening, tools),
        )

    def encode(self, ask: Ask) -> tuple[list[int], Opening]:
        if ask.prompt is not None:
            return self._engine.encode(ask.prompt), "answering"
        settings, tokenizer = self._settings, self._engine.tokenizer
        messages = list(map(_without_billing_line, ask.messages))
        if settings.system and messages and messages[0].get("role") != "system":
            messages.insert(0, {"role": "system", "content": settings.system})
        variables = {**(settings.template_kwargs or {}), **ask.template_kwargs}
        # A forced call keeps every tool in the prompt, so that the turns round it are reused.
        tools = ask.tools if ask.rules.must_call else ask.rules.tools
        ids = self._history.encode(messages, tools, self._thinks(ask), variables)
        opening = self.format.opening(tokenizer.decode(ids[-_MARKER_TOKENS:]))
        if not ask.answer_start:
            return ids, opening
        reasoning, answers = self.format.reasoning, self.format.answers
        markers = reasoning.end if reasoning and opening == "reasoning" else ""
        markers += answers[0].begin if answers and opening != "answering" else ""
        start = tokenizer.encode_shielded(markers + tokenizer.shield(ask.answer_start))
        return ids + start, "answering"

    def _thinks(self, ask: Ask) -> bool | None:
        choices = (ask.think, self._settings.think, ask.think_by_default)
        return False if ask.answer_start else next((c for c in choices if c is not None), None)


def _without_billing_line(message: Message) -> Message:
    if message.get("role") not in ("system", "developer"):
        return message
    system = normalise(message, audio=False)
    return {**system, "content": _BILLING_LINE.sub("", system["content"])}
