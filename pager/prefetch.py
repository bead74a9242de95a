"""Whether predicting routes pays for itself. `kernels.lookahead` keeps the score."""

import numpy as np

from woodstar.pager.cache import ExpertCache
from woodstar.pager.kernels.table_records import SEVERAL_ROWS, WORTH_READING
from woodstar.traces.records import fields_of

SMOOTHING = 0.03
WORTH_PREDICTING_S = 0.00005  # of reading a layer's misses: about what running a router costs
MANY_ROWS = 16  # A step so large is worth predicting, whatever the last ones missed.
PROBE_STEPS = 16


class Lookahead:
    def __init__(self, cache: ExpertCache) -> None:
        """It begins hopeful, and learns otherwise within a few tokens."""
        score = cache.table["lookahead"]
        self._score = fields_of(cache.memory["lookahead"])
        score["overall"], score["missed_bytes"] = 0.8, 1 << 30
        score["depth"], score["smoothing"] = 2, SMOOTHING
        cache.attach(score, "precision", np.array([0.8] * SEVERAL_ROWS + [1.0], np.float32))

    def wanted(self, step: int, rows: int, disk_rate: float) -> bool:
        if rows < MANY_ROWS and self._score.missed_bytes < WORTH_PREDICTING_S * disk_rate:
            return False
        return bool(rows > 1 or self._score.overall >= WORTH_READING or step % PROBE_STEPS == 0)
