"""Encodes a long text a window at a time, to the ids that one pass would give.

Windows overlap. Each starts where a word starts, so that it is cut into words as the whole is, and
it takes over only where both windows have the same tokens at the same places. That also holds
inside one long word, since byte-pair encodings that share a token can be joined there.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from tokenizers import Encoding

PIECE = 8192  # characters
MARGIN = 256  # characters, which is more than any token has
_SHIFTS = 16


def encode_in_pieces(encode: Callable[[str], Encoding], text: str) -> list[int]:
    ids: list[int] = []
    ahead, end, taken = _Lookahead(text), PIECE, 0
    window = _Window(encode, text[:end], ahead.at(end))
    while end < len(text):
        more = text[end : end + PIECE]
        leaves, last_tokens = window.seam(len(window.text))
        for overlap in window.overlaps():
            following = _Window(encode, overlap + more, ahead.at(end + PIECE))
            enters, first_tokens = following.seam(len(overlap))
            if last_tokens and last_tokens == first_tokens:
                ids += window.ids[taken:leaves]
                window, taken = following, enters
                break
        else:  # Doubling keeps the time linear if they never agree.
            more = text[end : end + len(window.text)]
            window = _Window(encode, window.text + more, ahead.at(end + len(more)))
        end += len(more)
    return ids + window.ids[taken:]


class _Window:
    def __init__(self, encode: Callable[[str], Encoding], text: str, lookahead: str) -> None:
        self.text = text
        self._encoding: Any = encode(text + lookahead)
        self.ids: list[int] = self._encoding.ids

    def seam(self, end: int) -> tuple[int, list[tuple[int, int]]]:
        """Where the tokens of the margin before the last one begin, and their ids and places."""
        first, last = self._token_from(end - 2 * MARGIN), self._token_from(end - MARGIN)
        return first, [(self.ids[token], self._start(token) - end) for token in range(first, last)]

    def overlaps(self) -> Iterator[str]:
        """The last three margins, from the start of their first word, less a long word's middle."""
        token = max(self._token_from(len(self.text) - 3 * MARGIN) - 1, 0)
        if (word := self._encoding.token_to_word(token)) is None:
            return
        start, resumes = self._start(self._encoding.word_to_tokens(word)[0]), self._start(token)
        if resumes - start <= 2 * MARGIN:
            yield self.text[start:]
            return
        head = self.text[start : self._start(self._token_from(start + MARGIN))]
        for more in range(_SHIFTS):  # A merge across the gap puts a repeated character out of step.
            yield head + self.text[resumes - more :]

    def _token_from(self, place: int) -> int:
        return bisect_left(range(len(self.ids)), place, key=self._start)

    def _start(self, token: int) -> int:
        start: int = self._encoding.token_to_chars(token)[0]
        return start


class _Lookahead:
    """Whether spaces or capitals belong to the word before them depends on what follows them."""

    def __init__(self, text: str) -> None:
        self._text, self._run_end = text, 0

    def at(self, end: int) -> str:
        """The character after the run that a window ending at `end` cuts short, if it does."""
        if self._run_end < end and (run := _run().match(self._text, end - 1)):
            self._run_end = run.end()
        return self._text[self._run_end : self._run_end + 1] if self._run_end >= end else ""


@cache
def _run() -> re.Pattern[str]:
    capitals = "".join(filter(str.isupper, map(chr, range(0x2000))))
    return re.compile(rf"[^\S\r\n]+|[{capitals}]+")
