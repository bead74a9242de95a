"""Tells a client of a call while it is being written.

Invariant: what has been told is a beginning of the call's payload, and lacks its closing brace.
"""

import secrets
from typing import Any

from woodstar.runtime.replies.parts import (
    INPUT,
    Call,
    CallBroken,
    CallDelta,
    CallStart,
    Piece,
    Tool,
    as_json,
)
from woodstar.runtime.replies.source import Malformed


class Progress:
    """One call's pieces go to `pieces`. Nothing is told early until `follow` is called."""

    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces, self._id = pieces, secrets.token_hex(12)
        self._tool: Tool | None = None
        self._started, self._told = False, 0
        self.argument = ""  # The key whose value is being written.

    def follow(self, tool: Tool) -> None:
        self._tool = tool

    def syntax(self, text: str) -> None:
        """Tell JSON that is not the inside of a string."""
        if self._tool and not self._tool.free_form:
            self._tell(self._tool, text)

    def characters(self, text: str) -> None:
        """Tell part of a string."""
        if self._tool and not self._tool.free_form:
            self._tell(self._tool, as_json(text)[1:-1])
        elif self._tool and self.argument == INPUT:
            self._tell(self._tool, text)

    def prove(self, tool: Tool, arguments: dict[str, Any]) -> Call:
        if tool.free_form and not isinstance(arguments.get(INPUT), str):
            raise Malformed
        return Call(tool.name, arguments, self._id, tool.free_form)

    def finish(self, call: Call) -> None:
        self._start(call.name, call.free_form)
        self._pieces += [CallDelta(self._id, call.payload[self._told :]), call]

    def break_off(self) -> None:
        if self._started:
            self._pieces.append(CallBroken(self._id))

    def _tell(self, tool: Tool, text: str) -> None:
        if text:
            self._start(tool.name, tool.free_form)
            self._pieces.append(CallDelta(self._id, text))
            self._told += len(text)

    def _start(self, name: str, free_form: bool) -> None:
        if not self._started:
            self._started = True
            self._pieces.append(CallStart(self._id, name, free_form))


def untold() -> Progress:
    return Progress([])


class Members:
    """Collects an object, and tells its punctuation. A key may return only with the same value."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.values: dict[str, Any] = {}

    def open(self, key: str) -> Progress:
        """Returns where to tell the key's value."""
        if key in self.values:
            return untold()
        self._progress.syntax(f"{', ' if self.values else '{'}{as_json(key)}: ")
        return self._progress

    def close(self, key: str, value: Any) -> None:
        if self.values.setdefault(key, value) != value:
            raise Malformed
