"""The logprobs of a prompt's own tokens, computed once for a prefix that prompts share.

An evaluation sends each choice of a question as a prompt, and wants logprobs for all of it. Reused
KV comes without logits, so the scores of recent prompts are kept too, and the engine is asked only
for the positions after the longest prefix that is known or is being computed.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import anyio
import numpy as np
from numpy.typing import NDArray

from woodstar.runtime.events import Score

Scores: TypeAlias = NDArray[np.void]  # a row for each position but the first
Compute: TypeAlias = Callable[[list[int], int], Awaitable[Sequence[Score]]]  # from a position on

_ENTRY_BYTES = 1024  # Python's objects around a prompt's scores


@dataclass(slots=True)
class _Entry:
    ended: anyio.Event = field(default_factory=anyio.Event)
    scores: Scores | None = None  # It stays None if the request fails or its client leaves.


class Scorer:
    """`capacity` is in bytes. With 0, every prompt is scored from its start."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[bytes, _Entry] = {}
        self._sorted: list[bytes] = []  # Here a key's longest match is one of its neighbours.
        self._sizes: dict[bytes, int] = {}  # of the finished entries, least recently used first
        self.held_bytes = 0

    async def score(self, ids: list[int], top: int, compute: Compute) -> Scores:
        """`compute` is called at once for all of `ids`, so that the engine can batch prompts.

        It is called again, for their start, only if another request failed to score that.
        """
        key, entry = array("i", [top, *ids]).tobytes(), _Entry()
        known, source = self._longest_match(key)
        start = max(known, 1)
        if listed := self._capacity and key not in self._entries:
            self._entries[key] = entry
            insort(self._sorted, key)
        try:
            scores = _packed(await compute(ids, start), top)
            if source and start > 1:
                await source.ended.wait()
                if (earlier := source.scores) is None:
                    earlier = _packed(await compute(ids[:start], 1), top)
                scores = np.concatenate([earlier[: start - 1], scores])
            entry.scores = scores
            return scores
        finally:
            entry.ended.set()
            if listed:
                self._settle(key, entry)

    def _longest_match(self, key: bytes) -> tuple[int, _Entry | None]:
        place = bisect_left(self._sorted, key)
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        shared, best = max(((_shared(key, each), each) for each in neighbours), default=(0, b""))
        if not shared:
            return 0, None
        if best in self._sizes:
            self._sizes[best] = self._sizes.pop(best)
        return shared - 1, self._entries[best]

    def _settle(self, key: bytes, entry: _Entry) -> None:
        size = len(key) + _ENTRY_BYTES + (0 if entry.scores is None else entry.scores.nbytes)
        if entry.scores is None or size > self._capacity:
            self._remove(key)
            return
        self._sizes[key] = size
        self.held_bytes += size
        while self.held_bytes > self._capacity:
            self._remove(next(iter(self._sizes)))

    def _remove(self, key: bytes) -> None:
        del self._entries[key], self._sorted[bisect_left(self._sorted, key)]
        self.held_bytes -= self._sizes.pop(key, 0)


def row_type(top: int) -> np.dtype[np.void]:
    return np.dtype([("logprob", "f8"), ("top_ids", "i4", (top,)), ("top_logprobs", "f8", (top,))])


def unpacked(scores: Scores) -> Iterator[tuple[float, tuple[tuple[int, float], ...]]]:
    """Each position's logprob, and the likeliest ids there with theirs."""
    for logprob, ids, logprobs in scores:
        yield float(logprob), tuple(zip(ids.tolist(), logprobs.tolist(), strict=True))


def _packed(scores: Sequence[Score], top: int) -> Scores:
    rows = ((s.logprob, [id for id, _ in s.top], [value for _, value in s.top]) for s in scores)
    return np.fromiter(rows, row_type(top), len(scores))


def _shared(one: bytes, other: bytes) -> int:
    """How many numbers two keys begin with in common."""
    count = min(len(one), len(other)) // 4
    differ = np.frombuffer(one, np.int32, count) != np.frombuffer(other, np.int32, count)
    return int(differ.argmax()) if differ.any() else count
