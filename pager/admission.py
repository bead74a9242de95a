"""The order in which one layer's experts take slots and give them up.

Cached experts go to compute first, and the others in the order of their reads. So without prefetch,
what is evicted does not depend on timing. Here a read takes no time, which is what replay needs;
the pager's `Loader` adds the real ones.
"""

from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from woodstar.pager.cache import Entry, ExpertCache

contents_of = attrgetter("contents")


class Admission:
    def __init__(self, cache: ExpertCache) -> None:
        self._cache = cache
        self._wave: list[Entry] = []  # held by compute
        self._coming: deque[Entry] = deque()  # loading
        self._waiting: deque[Entry] = deque()  # absent, until a slot can be had

    def fetch(self, needed: list[Entry]) -> Iterator[list[Any]]:
        """Admit what is absent. The result yields each expert's contents once, in waves."""
        self._wave = self._cache.hold([entry for entry in needed if entry.state == "ready"])
        self._waiting.extend([entry for entry in needed if entry.state == "absent"])
        self._admit()
        return self._waves()

    def _waves(self) -> Iterator[list[Any]]:
        while True:
            if self._wave:
                yield list(map(contents_of, self._wave))
            # Experts that were read go one by one, so that grouping cannot change what is evicted.
            singly = self._waiting and self._wave and self._wave[0].incoming
            while self._wave:
                count = 1 if singly else len(self._wave)
                self._cache.release(self._wave[:count])
                del self._wave[:count]
                self._admit()
            if not (self._coming or self._waiting):
                return
            for _ in range(self._await_arrivals()):
                self._wave.append(entry := self._coming.popleft())
                entry.state = "held"

    def _admit(self) -> None:
        self._coming.extend(self._cache.admit(self._waiting, "loading"))

    def _await_arrivals(self) -> int:
        """How many of the first experts that are coming make up the next wave."""
        return len(self._coming)
