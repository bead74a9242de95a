"""Splits a reply into reasoning, text and calls while it is generated.

Invariant: however the text is cut into pieces, the parts join to the same result. So whatever may
begin a marker is held back until it is known. Calls are held until the reply ends, since one that
is never closed must come out as text, and a stream cannot take anything back.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

from woodstar.runtime.replies.calls import read_calls
from woodstar.runtime.replies.formats import Opening, ReplyFormat
from woodstar.runtime.replies.parts import (
    Call,
    CallDelta,
    CallStart,
    Part,
    Piece,
    Text,
    Thought,
    Tool,
)

# "between" is outside every span: at the start, and after reasoning or a marked answer.
Place: TypeAlias = Literal["between", "reasoning", "text", "calls"]
MOST_PADDING = 4  # whitespace characters before the marker that opens a span


@dataclass(frozen=True)
class _Exits:
    """The markers that end a place."""

    pattern: re.Pattern[str]
    beginnings: frozenset[str]  # every proper prefix of a marker, padded or not
    longest: int
    targets: dict[str, tuple[Place, str]]  # by marker: the next place, and padding to drop there


@cache
def _exits(markers: tuple[tuple[str, Place], ...]) -> _Exits:
    targets: dict[str, tuple[Place, str]] = {}
    for marker, place in markers:
        padded = marker.rstrip()
        for dropped in range(len(padded) - len(marker.strip()) + 1):
            targets[padded[dropped:]] = place, marker[len(padded) :]
    return _Exits(
        re.compile("|".join(map(re.escape, targets)) or "(?!)"),
        frozenset(marker[:end] for marker in targets for end in range(1, len(marker))),
        max(map(len, targets), default=0),
        targets,
    )


class ReplyParser:
    """Calls are looked for only if there are `tools`."""

    def __init__(
        self, format: ReplyFormat, opening: Opening = "free", tools: Sequence[Tool] = ()
    ) -> None:
        self._spellings = format.calls if tools else ()
        self._tools = {tool.name: tool for tool in tools}
        thoughts = (format.reasoning,) if format.reasoning else ()
        markers: dict[Place, list[tuple[str, Place]]] = {
            "between": [
                (span.begin.lstrip(), "reasoning") for span in thoughts if opening == "free"
            ],
            "reasoning": [(span.end, "between") for span in thoughts],
            "text": [(span.end, "between") for span in format.answers],
        }
        markers["between"] += [(span.begin, "text") for span in format.answers]
        markers["text"] += [(spelling.trigger, "calls") for spelling in self._spellings]
        self._exits = {place: _exits(tuple(found)) for place, found in markers.items()}
        starts: dict[Opening, Place] = {"reasoning": "reasoning", "answering": "text"}
        self.place: Place = starts.get(opening, "between")
        self._answer_end = format.answers[0].end if format.answers else ""
        self._held = self._padding = ""
        self._calls: list[str] = []

    def push(self, text: str) -> list[Part]:
        return self._take(text, last=False)

    def stream(self, text: str) -> list[Piece]:
        """As `push`, with the progress of each call before the call itself."""
        return _with_progress(self.push(text))

    def finish_stream(self, *, cut_off: bool = False) -> list[Piece]:
        return _with_progress(self.finish(cut_off=cut_off))

    def finish(self, *, cut_off: bool = False) -> list[Part]:
        """`cut_off`: whether something other than the model's own stop token ended the reply."""
        parts = self._take("", last=True)
        if self._calls:
            text = "".join(self._calls).removesuffix(self._answer_end)
            parts += read_calls(text, self._spellings, self._tools)
        return parts

    def _take(self, text: str, last: bool) -> list[Part]:
        parts: list[Part] = []
        text, self._held = self._held + text, ""
        while text:
            if self._padding:
                fits = text[0] == self._padding[0]
                text, self._padding = (text[1:], self._padding[1:]) if fits else (text, "")
            elif self.place == "calls":
                self._calls.append(text)
                break
            elif self.place == "between":
                text = self._open(text, last)
            else:
                text = self._read(text, last, parts)
        return parts

    def _open(self, text: str, last: bool) -> str:
        """Enter the span that `text` opens, or plain text if it opens none. Returns the rest."""
        exits, bare = self._exits["between"], text.lstrip()
        if exits.targets and len(text) - len(bare) <= MOST_PADDING:
            if match := exits.pattern.match(bare):
                self.place, self._padding = exits.targets[match[0]]
                return bare[match.end() :]
            if not last and (not bare or bare in exits.beginnings):
                self._held = text
                return ""
        self.place = "text"
        return text

    def _read(self, text: str, last: bool, parts: list[Part]) -> str:
        """Pass on what comes before the next marker, and cross that. Returns the rest."""
        exits = self._exits[self.place]
        safe = len(text) if last else max(len(text) - exits.longest, 0)
        while safe < len(text) and text[safe:] not in exits.beginnings:
            safe += 1
        match = exits.pattern.search(text)
        if match and match.start() > safe:  # a longer marker may yet begin before it
            match = None
        if end := match.start() if match else safe:
            parts.append((Thought if self.place == "reasoning" else Text)(text[:end]))
        if match is None:
            self._held = text[end:]
            return ""
        self.place, self._padding = exits.targets[match[0]]
        return text[end if self.place == "calls" else match.end() :]


def _with_progress(parts: list[Part]) -> list[Piece]:
    pieces: list[Piece] = []
    for part in parts:
        if isinstance(part, Call):
            pieces += [CallStart(part.id, part.name, part.free_form)]
            pieces += [CallDelta(part.id, part.payload)]
        pieces.append(part)
    return pieces
