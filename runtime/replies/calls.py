"""Tool calls to text and back, by a format's patterns."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from woodstar.runtime.replies.formats import Calls, pieces, type_fields
from woodstar.runtime.replies.parts import INPUT, JSON_TYPES, Call, Text, Tool, as_json

NAME = r"[\w.\-/]+"
MOST_FALSE_STARTS = 64  # each may search the rest of the text, and a model can write them in a loop
_FIELDS = {
    "name": re.compile(rf"\s*({NAME})"),
    "index": re.compile(r"(\d+)"),
    "number": re.compile(r"(\d+)"),
    "key": re.compile(r'([^<>"\n]+)'),
    "type": re.compile("([a-z]+)"),
    "string": re.compile("(true|false)"),
}
_SPACE = re.compile(r"\s*")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # as Qwen's template prints them
_NOT_A_CALL = (ValueError, RecursionError)


def write_calls(spelling: Calls, calls: Sequence[Call]) -> str:
    def arguments(call: Call) -> str:
        if not spelling.argument:
            return as_json(call.arguments)
        return "".join(
            spelling.argument.format(
                key=key,
                value=value if isinstance(value, str) else as_json(value),
                **type_fields(JSON_TYPES[type(value)]),
            )
            for key, value in call.arguments.items()
        )

    written = (
        spelling.call.format(
            name=call.name,
            index=index,
            number=index + 1,
            arguments=arguments(call),
            object=as_json({"name": call.name, "arguments": call.arguments}),
        )
        for index, call in enumerate(calls)
    )
    return spelling.begin + (spelling.between or "").join(written) + spelling.end


def read_calls(
    text: str, spellings: Sequence[Calls], tools: Mapping[str, Tool]
) -> Iterator[Text | Call]:
    """The calls in `text`. What is not a whole call comes out as text, so nothing is lost."""
    triggers = "|".join(re.escape(spelling.trigger.strip()) for spelling in spellings)
    taken = false_starts = 0
    for trigger in re.finditer(triggers, text):
        if trigger.start() < taken or false_starts == MOST_FALSE_STARTS:
            continue
        for spelling in spellings:
            reader = _Reader(text, trigger.start(), spelling, tools)
            if calls := reader.group():
                if between := text[taken : trigger.start()].rstrip():
                    yield Text(between)
                yield from calls
                taken = reader.at
                break
        else:
            false_starts += 1
    if text[taken:].strip():
        yield Text(text[taken:])


class _Reader:
    """Methods advance `at`, and raise ValueError where the text doesn't fit."""

    def __init__(self, text: str, at: int, spelling: Calls, tools: Mapping[str, Tool]) -> None:
        self._text, self.at, self._spelling, self._tools = text, at, spelling, tools

    def group(self) -> list[Call]:
        spelling, end = self._spelling, self.at
        calls: list[Call] = []
        with suppress(*_NOT_A_CALL):
            self._match(_loosely(spelling.begin))
            while True:
                calls.append(self._call())
                end = self.at
                self._match(_loosely(spelling.between or ""))
        self.at = end
        with suppress(ValueError):
            self._match(_loosely(spelling.end))
        return calls

    def _call(self) -> Call:
        fields: dict[str, Any] = {}
        for literal, field in pieces(self._spelling.call):
            self._match(_loosely(literal))
            if field == "object":
                fields = self._object()
            elif field == "arguments" and self._spelling.argument:
                fields[field] = self._arguments(self._tools.get(fields["name"], Tool("")))
            elif field:
                fields[field] = (
                    self._match(_FIELDS[field])[1] if field in _FIELDS else self._object()
                )
        name, arguments = fields.get("name"), fields.get("arguments", fields.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not (isinstance(name, str) and re.fullmatch(NAME, name) and isinstance(arguments, dict)):
            raise ValueError
        json.dumps(arguments, allow_nan=False)  # which no client could read
        free_form = name in self._tools and self._tools[name].free_form
        if free_form and not isinstance(arguments.get(INPUT), str):
            raise ValueError
        return Call(name, arguments, free_form=free_form)

    def _object(self) -> dict[str, Any]:
        self._match(_SPACE)
        value, self.at = json.JSONDecoder(strict=False).raw_decode(self._text, self.at)
        if not isinstance(value, dict):
            raise ValueError
        return value

    def _arguments(self, tool: Tool) -> dict[str, Any]:
        *opening, (closing, _) = pieces(self._spelling.argument)
        arguments = {}
        while _loosely(opening[0][0]).match(self._text, self.at):
            fields = {}
            for literal, field in opening:
                self._match(_loosely(literal))
                if field in _FIELDS:
                    fields[field] = self._match(_FIELDS[field])[1]
            start, end = self.at, self._text.index(closing.strip(), self.at)
            self.at = end + len(closing.strip())
            value = self._text[start:end]
            if closing.startswith("\n"):  # the value stands on lines of its own
                value = value.removeprefix("\n").removesuffix("\n")
            arguments[fields["key"]] = _typed(value, fields, tool)
        return arguments

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if (match := pattern.match(self._text, self.at)) is None:
            raise ValueError
        self.at = match.end()
        return match


@cache
def _loosely(literal: str) -> re.Pattern[str]:
    """Matches a literal with any whitespace before it, between words or tags, and before a list."""
    words = re.sub(r"(?<=>)(?=<)|(?=\[$)", " ", literal).split()
    return re.compile("".join(rf"\s*{re.escape(word)}" for word in words))


def _typed(value: str, fields: Mapping[str, str], tool: Tool) -> Any:
    """A value is JSON if it parses, and its fields or else the tool say that it may be."""
    if said := {fields[name] for name in ("type", "string") if name in fields}:
        types = ["string"] if said & {"string", "true"} else []
    else:
        types = [str(schema.get("type")) for schema in tool.alternatives(fields["key"])]
    if types == ["string"]:
        return value
    try:
        parsed = _PYTHON_CONSTANTS[value] if value in _PYTHON_CONSTANTS else json.loads(value)
        json.dumps(parsed, allow_nan=False)
    except _NOT_A_CALL:
        return value
    kind = JSON_TYPES[type(parsed)]
    fits = (kind in types and kind != "string") or (type(parsed) is int and "integer" in types)
    return parsed if fits or "string" not in types else value
