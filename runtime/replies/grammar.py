"""The Lark grammar, in llguidance's dialect, of the replies that a request allows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from woodstar.runtime.replies.formats import Calls, Opening, ReplyFormat, pieces, type_fields
from woodstar.runtime.replies.parts import JSON_TYPES, Schema, Tool

_ANYTHING = "/(?s:.*)/"
# With free whitespace a model can pad for ever, and a call would be rendered again differently.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COUNT = "/[0-9]{1,6}/"
_NOT_STRINGS = sorted({*JSON_TYPES.values()} - {"string"})
REASONING_SHARE = 0.75


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What a reply may be."""

    tools: Sequence[Tool] = ()  # those that it may call
    must_call: bool = False
    parallel: bool = True  # whether it may make several calls
    schema: Schema | None = None  # of an answer; None: any text
    thinking_budget: int | None = None  # in tokens

    @property
    def force_a_form(self) -> bool:
        return self.must_call or self.schema is not None

    @property
    def need_grammar(self) -> bool:
        return self.force_a_form or any(tool.strict for tool in self.tools)

    def within(self, room: int) -> Self:
        """For a reply of at most `room` tokens: reasoning must leave some to a forced form."""
        budget = self.thinking_budget
        if not self.force_a_form or (budget is not None and budget < room):
            return self
        return replace(self, thinking_budget=int(REASONING_SHARE * room))


def grammar(format: ReplyFormat, opening: Opening, rules: Rules) -> str:
    return _Grammar(format, opening, rules).text()


class _Grammar:
    """Methods return an expression, and add the named rules that it needs."""

    def __init__(self, format: ReplyFormat, opening: Opening, rules: Rules) -> None:
        self._format, self._opening, self._rules = format, opening, rules
        self._named: dict[tuple[str, str], str] = {}

    def text(self) -> str:
        spellings = self._format.calls if self._rules.tools else ()
        if self._rules.force_a_form:
            opened = self._opening == "answering"
            forms = [
                f"{'' if opened else _quote(spelling.answer)} {self._group(spelling, 0)}"
                for spelling in spellings[:1]
            ]
            forms += [] if self._rules.must_call else [self._answer(self._rules.schema or {})]
            start = f"{self._reasoning()} {_either(forms)}"
        else:
            start = self._text_or_calls(spellings)
        rules = (f"{name}{option}: {rule}" for (rule, option), name in self._named.items())
        return "\n".join([f"start: {start}", *rules])

    def _text_or_calls(self, spellings: Sequence[Calls]) -> str:
        triggers = [spelling.trigger.strip() for spelling in spellings]
        forms = [
            f"{self._until(trigger)} {self._group(each, len(each.trigger) - len(each.before))}"
            for trigger, each in zip(triggers, spellings, strict=True)
        ]
        free = f"{_ANYTHING} & ~({_ANYTHING} {_either([*map(_quote, triggers)])} {_ANYTHING})"
        return (
            f"{self._reasoning(padded=False)} {_either([*forms, self._name(free, terminal=True)])}?"
        )

    def _reasoning(self, padded: bool = True) -> str:
        span = self._format.reasoning
        if span is None or self._opening not in ("free", "reasoning"):
            return ""
        optional, end = self._opening == "free", span.end.strip()
        thought = self._until(end, _quote(span.begin.rstrip()) * optional)
        return f"({thought} {_quote(span.end.partition(end)[2]) * padded}){'?' * optional}"

    def _answer(self, schema: Schema) -> str:
        begins = [_quote(span.begin) for span in self._format.answers[:2]]
        marker = _either(begins) if begins and self._opening != "answering" else ""
        return f"{marker} {self._json(schema, strict=True)}"

    def _group(self, spelling: Calls, start: int) -> str:
        """A group of calls, from its character `start` on."""
        if spelling.begin:
            first = f"{_quote(spelling.begin[start:])} {self._calls(spelling, spelling.call)}"
        else:
            first = self._calls(spelling, spelling.call[start:])
        if self._rules.parallel and spelling.between is not None:
            first += f" ({_quote(spelling.between)} {self._calls(spelling, spelling.call)})*"
        return f"{first} {_quote(spelling.end)}"

    def _calls(self, spelling: Calls, pattern: str) -> str:
        pattern = pattern.replace("{object}", '{{"name": "{name}", "arguments": {arguments}}}')
        return self._name(_either([self._call(spelling, pattern, t) for t in self._rules.tools]))

    def _call(self, spelling: Calls, pattern: str, tool: Tool) -> str:
        if spelling.argument:
            required = tool.parameters.get("required")
            arguments = " ".join(
                self._argument(spelling.argument, tool, key)
                + ("" if isinstance(required, list) and key in required else "?")
                for key in tool.properties
            )
        else:
            closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
            arguments = self._json({**closed, **tool.parameters, "type": "object"}, tool.strict)
        fields = {"arguments": arguments, "index": _COUNT, "number": _COUNT, None: ""}
        named = pieces(pattern.replace("{name}", tool.name))
        return " ".join(f"{_quote(literal)} {fields[field]}" for literal, field in named)

    def _argument(self, pattern: str, tool: Tool, key: str) -> str:
        opening, closing = pattern.split("{value}")
        shared = {k: v for k, v in tool.parameters.items() if k in ("$defs", "definitions")}
        values: dict[str, list[str]] = {}
        for schema in tool.alternatives(key):
            listed = [schema["const"]] if "const" in schema else schema.get("enum")
            if isinstance(listed, list) and listed and all(isinstance(v, str) for v in listed):
                kinds, value = ["string"], _either([_quote(text + closing) for text in listed])
            elif schema.get("type", "string") == "string" and listed is None:
                tag = closing.strip()
                kinds, value = ["string"], f"{self._until(tag)} {_quote(closing.partition(tag)[2])}"
            else:
                kind = "number" if schema.get("type") == "integer" else schema.get("type")
                kinds = [str(kind)] if kind in _NOT_STRINGS else _NOT_STRINGS
                value = f"{self._json(shared | schema, tool.strict)} {_quote(closing)}"
            for start in dict.fromkeys(opening.format(key=key, **type_fields(k)) for k in kinds):
                values.setdefault(start, []).append(value)
        return _either([f"{_quote(start)} {_either(rest)}" for start, rest in values.items()])

    def _json(self, schema: Schema, strict: bool) -> str:
        options = {**_SPACING, "lenient": not strict, "coerce_one_of": not strict}
        return self._name(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def _until(self, marker: str, start: str = "") -> str:
        return self._name(f"{start} {_ANYTHING} {_quote(marker)}", "[lazy]")

    def _name(self, rule: str, option: str = "", *, terminal: bool = False) -> str:
        name = f"{'RULE' if terminal else 'rule'}{len(self._named)}"
        return self._named.setdefault((rule, option), name)


def _quote(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False) if literal else ""


def _either(forms: Sequence[str]) -> str:
    return f"({' | '.join(forms)})"
