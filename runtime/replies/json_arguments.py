"""Reads arguments that are written as JSON, and tells them in our own spacing as they come.

Only slips with one possible meaning are forgiven: a raw line break in a string, a comma before a
closing bracket, and Python's quotes and names for the constants.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from woodstar.runtime.replies.parts import as_json
from woodstar.runtime.replies.progress import Members, Progress, untold
from woodstar.runtime.replies.source import Malformed, Mark, Reading, Source

MOST_DEPTH = 64
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_STRING_STOPS = {quote: re.compile(rf"[{quote}\\]") for quote in "\"'"}
_ESCAPED_APOSTROPHE = Mark(r"\\", "'")
_NULL = Mark(*"null")
_SCALAR = Mark(r"[\w.+\-]{1,300}")
_HEX = "[0-9a-fA-F]"
_ESCAPES = (
    Mark(r"\\", r'["\\/bfnrt]'),
    Mark(r"\\", "u", "[dD]", "[89abAB]", _HEX, _HEX, r"\\", "u", "[dD]", "[c-fC-F]", _HEX, _HEX),
    Mark(r"\\", "u", "[0-9a-cefA-CEF]", _HEX, _HEX, _HEX),
    Mark(r"\\", "u", "[dD]", "[0-7]", _HEX, _HEX),
)


def read_arguments(source: Source, progress: Progress) -> Reading[dict[str, Any]]:
    """An object, a string that holds one, or null. Its closing brace is not told."""
    if (yield from source.take(_NULL)):
        return {}
    if (yield from source.skip_space()) != '"':
        return (yield from _object(source, progress, 0))
    inner = Source.of((yield from _string(source, untold())) or "{}")
    arguments = yield from _object(inner, progress, 0)
    if (yield from inner.skip_space()):
        raise Malformed
    return arguments


def parse_value(text: str) -> Any:
    """The value that is all of a finished text."""
    source = Source.of(text)
    try:
        next(read_value(source, untold()))
    except StopIteration as read:
        if source.at == source.length:
            return read.value
    raise Malformed


def read_key(source: Source) -> Reading[str]:
    key = yield from _string(source, untold())
    yield from expect(source, ":")
    return key


def read_value(source: Source, progress: Progress, depth: int = 1) -> Reading[Any]:
    if depth > MOST_DEPTH:
        raise Malformed
    first = yield from source.skip_space()
    value: Any
    if first in _STRING_STOPS:
        progress.syntax('"')
        value = yield from _string(source, progress)
        progress.syntax('"')
    elif first == "{":
        value = yield from _object(source, progress, depth)
        progress.syntax("}" if value else "{}")
    elif first == "[":
        value = yield from _array(source, progress, depth)
    else:
        value = yield from _scalar(source)
        progress.syntax(as_json(value))
    return value


def expect(source: Source, character: str) -> Reading[None]:
    if not (yield from accept(source, character)):
        raise Malformed


def accept(source: Source, character: str) -> Reading[bool]:
    there = (yield from source.skip_space()) == character
    source.at += there
    return there


def _object(source: Source, progress: Progress, depth: int) -> Reading[dict[str, Any]]:
    members = Members(progress)
    yield from expect(source, "{")
    while not (yield from accept(source, "}")):
        key = yield from read_key(source)
        if depth == 0:
            progress.argument = key
        members.close(key, (yield from read_value(source, members.open(key), depth + 1)))
        yield from _comma_unless(source, "}")
    return members.values


def _array(source: Source, progress: Progress, depth: int) -> Reading[list[Any]]:
    items: list[Any] = []
    yield from expect(source, "[")
    progress.syntax("[")
    while not (yield from accept(source, "]")):
        progress.syntax(", " if items else "")
        items.append((yield from read_value(source, progress, depth + 1)))
        yield from _comma_unless(source, "]")
    progress.syntax("]")
    return items


def _comma_unless(source: Source, closer: str) -> Reading[None]:
    if (yield from source.skip_space()) != closer:
        yield from expect(source, ",")


def _string(source: Source, progress: Progress) -> Reading[str]:
    if (quote := (yield from source.skip_space())) not in _STRING_STOPS:
        raise Malformed
    source.at += 1
    escapes = _ESCAPES if quote == '"' else (*_ESCAPES, _ESCAPED_APOSTROPHE)
    chunks: list[str] = []
    start = source.at

    def take(decode: Callable[[str], str] = str) -> None:
        nonlocal start
        chunks.append(decode(source.text(start, source.at)))
        progress.characters(chunks[-1])
        start = source.at

    while True:
        yield from source.skip_to(_STRING_STOPS[quote], take)
        take()
        if (yield from source.next()) == quote:
            source.at += 1
            return "".join(chunks)
        if not (yield from source.sees(*escapes)):
            raise Malformed
        source.cross()
        take(lambda escape: "'" if escape == "\\'" else json.loads(f'"{escape}"'))


def _scalar(source: Source) -> Reading[Any]:
    if not (yield from source.take(_SCALAR)):
        raise Malformed
    try:
        value = json.loads(_PYTHON_CONSTANTS.get(source.found[0], source.found[0]))
    except ValueError:
        raise Malformed from None
    if isinstance(value, float) and not math.isfinite(value):  # No client could read it.
        raise Malformed
    return value
