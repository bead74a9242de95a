"""Holds a sample's logprobs until they are written.

An answer's length is not known when it is accepted, and a token with its alternatives takes
kilobytes. So those of a long answer wait in a temporary file, and never fill the server's memory.
"""

import pickle
from array import array
from collections.abc import Iterator
from io import SEEK_END
from typing import IO, NamedTuple

IN_MEMORY_BYTES = 32 << 10  # for one request, before its file is made


class Scored(NamedTuple):
    id: int
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: tuple[tuple[int, float], ...]
    offset: int  # where it begins in the text, in characters


class Logprobs:
    """The samples of a request share one `file`. Without one, tokens stay in memory."""

    def __init__(self, file: IO[bytes] | None) -> None:
        self._file = file
        self._places = array("Q")
        self._in_memory: list[Scored] = []
        self._taken = 0

    @property
    def has_new(self) -> bool:
        return bool(self._in_memory) or self._taken < len(self._places)

    def add(self, token: Scored) -> None:
        if self._file is None:
            self._in_memory.append(token)
        else:
            self._places.append(self._file.seek(0, SEEK_END))
            self._file.write(pickle.dumps(tuple(token)))

    def take_new(self) -> "Logprobs":
        """Those that were added since the last call."""
        new = Logprobs(self._file)
        new._places, self._taken = self._places[self._taken :], len(self._places)
        new._in_memory, self._in_memory = self._in_memory, []
        return new

    def __iter__(self) -> Iterator[Scored]:
        yield from self._in_memory
        for place in self._places:
            assert self._file
            self._file.seek(place)
            yield Scored(*pickle.load(self._file))
