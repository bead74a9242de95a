"""JSON values from a file of any size, with memory for one value at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from woodstar.traces.errors import WoodstarError

_READ_CHARACTERS = 1 << 16
_CUT_CHARACTERS = 16  # A number, word or escape that the buffer's end cuts is no longer than this.
_VISIBLE = re.compile(r"\S")


class JsonStream:
    """Reads values one after another, or the items of a list one by one."""

    def __init__(self, file: TextIO, name: str, longest: int) -> None:
        """`longest` is the most characters in one value."""
        self._file, self._name, self._longest = file, name, longest
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object)
        self._text, self._at, self._line, self._ended = "", 0, 1, False

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def next_character(self) -> str:
        """Move to the next visible character and return it, or "" at the end."""
        while not (found := _VISIBLE.search(self._text, self._at)) and not self._ended:
            self._advance(len(self._text))
            self._read_more()
        self._advance(found.start() if found else len(self._text))
        return found[0] if found else ""

    def value(self) -> Any:
        self.next_character()
        value, end = self._decode(0)
        self._advance(end)
        return value

    def first_item(self) -> Any:
        """Peek at the first item of the list that begins here. None if it is empty."""
        while not (found := _VISIBLE.search(self._text, self._at + 1)) and not self._ended:
            self._read_more()
        return self._decode(found.start() - self._at)[0] if found and found[0] != "]" else None

    def items(self) -> Iterator[Any]:
        """Read the list that begins here, one item at a time."""
        self._advance(self._at + 1)
        more = self.next_character() != "]"
        while more:
            yield self.value()
            if more := (following := self.next_character()) == ",":
                self._advance(self._at + 1)
            elif following != "]":
                raise WoodstarError(f"{self.place}: not JSON: Expecting ',' or ']'")
        self._advance(self._at + 1)

    def _decode(self, offset: int) -> tuple[Any, int]:
        while True:
            near_end = len(self._text) - _CUT_CHARACTERS
            try:
                value, end = self._decoder.raw_decode(self._text, self._at + offset)
                if self._ended or end < near_end:
                    return value, end
                del value
            except json.JSONDecodeError as error:
                cut = error.pos >= near_end or error.msg.startswith("Unterminated string")
                if self._ended or not cut:
                    self._advance(error.pos)
                    raise WoodstarError(f"{self.place}: not JSON: {error.msg}") from None
            except (RecursionError, ValueError):
                raise WoodstarError(f"{self.place}: a value is too long or too deep") from None
            self._read_more()

    def _read_more(self) -> None:
        """The buffer doubles, so a long value is parsed only a few times."""
        held = len(self._text) - self._at
        if (room := self._longest + 2 * _CUT_CHARACTERS - held) <= 0:
            raise WoodstarError(
                f"{self.place}: an entry is past the limit of {self._longest:,} characters"
            )
        more = self._file.read(min(max(held, _READ_CHARACTERS), room))
        if "\0" in more:
            raise WoodstarError(f"{self._name} is not UTF-8 text: it holds a zero byte")
        self._text, self._at, self._ended = self._text[self._at :] + more, 0, not more

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Python would keep the last of a repeated key, and drop the other without a word."""
        if len(found := dict(pairs)) < len(pairs):
            raise WoodstarError(f"{self.place}: an object has the same key twice")
        return found
