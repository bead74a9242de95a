"""Users' files of prompts and conversations, as JSON or JSON Lines.

A record is a string, token ids, OpenAI messages, a ShareGPT conversation or an MT-Bench question.
"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from woodstar.runtime.options import MIB, format_size
from woodstar.traces.errors import WoodstarError

MAX_CHARACTERS = 64 * MIB
STDIN = Path("-")

_CONTENT_KEYS = ("messages", "conversations", "conversation", "turns", "prompt", "ids")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_VISIBLE = re.compile(r"\S")


@dataclass(frozen=True, slots=True)
class Record:
    """Exactly one of `messages` and `ids` is filled."""

    place: str  # where it was read, for an error
    messages: list[dict[str, Any]] = field(default_factory=list)
    follow_ups: list[str] = field(default_factory=list)  # said once the messages are answered
    ids: list[int] = field(default_factory=list)


def read_text(path: Path) -> str:
    """A UTF-8 file, or standard input for `-`."""
    source = sys.stdin.fileno() if path == STDIN else path
    try:
        with open(source, encoding="utf-8-sig", closefd=path != STDIN) as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise WoodstarError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    if len(text) > MAX_CHARACTERS:
        raise WoodstarError(f"{path} is larger than the limit of {format_size(MAX_CHARACTERS)}")
    if "\0" in text:
        raise WoodstarError(f"{path} is not UTF-8 text: it holds a zero byte")
    return text


def read_records(path: Path) -> list[Record]:
    values = list(_values(path))
    if values and all(_is_message(value) for _, value in values):  # a message a line
        values = [(str(path), [value for _, value in values])]
    elif len(values) == 1 and _is_collection(items := values[0][1]):
        values = [(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]
    if not values:
        raise WoodstarError(f"{path} holds no prompt")
    return [_record(place, value) for place, value in values]


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    text, decoder = read_text(path), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _VISIBLE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise WoodstarError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise WoodstarError(f"{path}, line {line}: a value is too long or too deep") from None
        yield f"{path}, line {line}", value


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def _is_collection(value: object) -> bool:
    """Whether it is a list of records, as against one record's list of ids or messages."""
    return isinstance(value, list) and not any(type(v) is int or _is_message(v) for v in value)


def _record(place: str, value: Any) -> Record:
    key, system = None, []
    if isinstance(value, dict):
        if value.get("system"):
            system = [{"role": "system", "content": value["system"]}]
        key = next((key for key in _CONTENT_KEYS if value.get(key)), None)
        value = value.get(key)
    items = [value] if isinstance(value, str) and value and key != "ids" else value
    if isinstance(items, list) and items:
        if all(type(item) is int for item in items):
            return Record(place, ids=items)
        if all(map(_is_message, items)):
            return Record(place, [*system, *(_message(place, item) for item in items)])
        if (key == "turns" or items is not value) and all(isinstance(i, str) for i in items):
            return Record(place, [*system, {"role": "user", "content": items[0]}], items[1:])
    raise WoodstarError(
        f"{place}: expected text, whole token ids or messages, alone or under one of the keys "
        + ", ".join(_CONTENT_KEYS)
    )


def _message(place: str, item: dict[str, Any]) -> dict[str, Any]:
    message = item if "role" in item else {"role": item["from"], "content": item["value"]}
    if (role := _ROLES.get(str(message["role"]).strip().lower())) is None:
        raise WoodstarError(f"{place}: the role {message['role']!r:.40} is not one that is known")
    return {**message, "role": role}
