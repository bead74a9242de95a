"""Which predicted experts are worth reading before their router has spoken.

Every prediction is scored against the real routing, whether or not it was read. A kind of
prediction is read only while most of that kind come true, and only as many are read as the disk
lately had idle time to begin.
"""

from collections import Counter, defaultdict
from collections.abc import Container

from woodstar.pager.policies import Ints

WORTH_READING, SURE = 0.5, 0.95  # shares of predictions that come true
SMOOTHING = 0.03
WORTH_PREDICTING_S = 0.00075  # Work on a layer's cached experts hides any shorter wait for misses.
MANY_ROWS = 16  # a step so large is worth predicting, whatever the last ones missed
PROBE_STEPS = 16
SEVERAL_ROWS = -1


class Lookahead:
    """A prediction's kind is its rank in the one row that made it, or SEVERAL_ROWS."""

    def __init__(self) -> None:
        self._precision: defaultdict[int, float] = defaultdict(lambda: 0.8, {SEVERAL_ROWS: 1.0})
        self._overall = 0.8  # how often a layer's most trusted prediction comes true
        self._missed_bytes = float(1 << 30)
        self._depth = 2
        self._open: dict[int, int] = {}  # the kind of each prediction not yet scored, by expert

    def wanted(self, step: int, rows: int, disk_rate: float) -> bool:
        if rows < MANY_ROWS and self._missed_bytes < WORTH_PREDICTING_S * disk_rate:
            return False
        return rows > 1 or self._overall >= WORTH_READING or step % PROBE_STEPS == 0

    def choose(self, predicted: Ints, cached: Container[int]) -> list[int]:
        """The experts to read, most likely first."""
        flat = predicted.T.ravel().tolist()  # every row's first choice, then the second ones
        rows = len(predicted)
        self._open = {
            expert: SEVERAL_ROWS if votes > 1 else flat.index(expert) // rows
            for expert, votes in Counter(flat).most_common()
            if expert not in cached
        }
        likely = [e for e, kind in self._open.items() if self._precision[kind] >= WORTH_READING]
        return likely if rows > 1 else likely[: self._depth]

    def is_sure(self, expert: int) -> bool:
        return self._precision[self._open[expert]] >= SURE

    def note_misses(self, missed_bytes: int) -> None:
        self._missed_bytes += SMOOTHING * (missed_bytes - self._missed_bytes)

    def score(self, needed: Container[int], guesses: int, begun: int) -> None:
        """The router has spoken. Of the `guesses` that were queued, the disk had `begun` some."""
        for expert, kind in self._open.items():
            self._precision[kind] += SMOOTHING * ((expert in needed) - self._precision[kind])
        if self._open:
            self._overall += SMOOTHING * ((next(iter(self._open)) in needed) - self._overall)
        if guesses:
            self._depth = begun + 1 if begun < guesses else max(self._depth, begun + 1)
        self._open = {}
