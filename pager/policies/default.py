"""The default eviction policy: keep the experts most likely to be used soon.

An expert's chance of being chosen when its layer next runs blends three signs: a fast and a slow
moving average of its use, and what followed the past moments whose routing looked most like the
last few layers'. Routing follows the token closely, so a token that was seen before tells both the
rest of this pass and, through its successor, the next one. Worth is that chance over the wait.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FAST_RATE, SLOW_RATE, FAST_WEIGHT = 0.3, 0.03, 0.4
ROW_WEIGHT, MOST_WEIGHT = 0.25, 8.0  # in tokens: what a batch's rows count for in the slow average
REMEMBERED_TOKENS = 256
COMPARED_LAYERS, NEIGHBOURS, SHARPNESS = 8, 8, 3
EXTRA_WAIT = 0.5  # in passes: an expert that is passed over still has later chances


class Forecast:
    def __init__(self, layers: int, experts: int) -> None:
        self._layers, self._experts = layers, experts
        self._fast, self._slow = np.zeros((2, layers, experts))
        self._seen = [0.0] * layers  # tokens in each layer's slow average
        self._nothing = layers * experts  # a key that no expert has
        self._history = np.zeros((0, layers, 0), np.int64)  # keys: [tokens, layers, top_k]
        self._tokens = self._rows = 0  # in the history, and in the current pass
        self._layer = layers
        self._worth: NDArray[Any] | None = None
        waits = np.tile(np.roll(np.arange(1, layers + 1), 1), 2)  # until each layer runs again
        self._urgency = 1 / (waits[:, None] + EXTRA_WAIT * layers)

    def observe(self, layer: int, routes: NDArray[np.int32]) -> None:
        rows, top_k = routes.shape
        if not rows:
            return
        if layer <= self._layer or top_k != self._history.shape[2]:
            self._begin_pass(rows, top_k)
        self._layer, self._worth = layer, None
        kept = min(rows, self._rows)
        self._history[self._tokens - kept : self._tokens, layer] = (
            routes[-kept:] + layer * self._experts
        )

        fast, slow = self._fast[layer], self._slow[layer]
        if not self._seen[layer]:
            slow[:] = top_k / self._experts
        weight = min(max(1.0, rows * ROW_WEIGHT), MOST_WEIGHT)
        self._seen[layer] += weight
        use = np.bincount(routes.ravel(), minlength=self._experts) / rows
        fast += (1 - (1 - FAST_RATE) ** rows) * (use - fast)
        slow += weight * max(SLOW_RATE, 1 / (self._seen[layer] + 2)) * (use - slow)

    def worth(self, keys: NDArray[np.int64]) -> NDArray[Any]:
        if self._worth is None:
            chance = FAST_WEIGHT * self._fast + (1 - FAST_WEIGHT) * self._slow
            if self._rows == 1 and self._tokens > 2:
                chance += self._precedents()
            self._worth = chance * self._urgency[self._layers - self._layer :][: self._layers]
        return self._worth.take(keys)

    def _begin_pass(self, rows: int, top_k: int) -> None:
        if top_k != self._history.shape[2]:
            self._history = np.empty((REMEMBERED_TOKENS, self._layers, top_k), np.int64)
            self._tokens = 0
        self._rows = min(rows, REMEMBERED_TOKENS // 2)
        if self._tokens + self._rows > REMEMBERED_TOKENS:
            newest = self._history[self._tokens - REMEMBERED_TOKENS // 2 : self._tokens]
            self._history[: len(newest)], self._tokens = newest, len(newest)
        self._history[self._tokens : self._tokens + self._rows] = self._nothing
        self._tokens += self._rows

    def _precedents(self) -> NDArray[Any]:
        """Votes for what the next pass's worth of layers chose, after the likest past moments."""
        layers = self._layers
        visits = self._history.reshape(-1, self._history.shape[2])
        compared = min(COMPARED_LAYERS, layers)
        first = layers + self._layer + 1 - compared
        # [tokens after the first, keys of the compared layers]; the present is the last row.
        stretch = visits[first : first + (self._tokens - 2) * layers]
        past = stretch.reshape(self._tokens - 2, -1)[:, : compared * visits.shape[1]]
        now = np.zeros(self._nothing + 1, np.float32)
        now[visits[first + len(stretch) :][:compared]] = 1
        now[self._nothing] = 0
        likeness = now[past].sum(axis=1) / now.sum()
        likest = np.argsort(likeness)[-NEIGHBOURS:]
        sequels = visits[first + compared :][: len(stretch)].reshape(len(past), -1)[likest]
        weights = np.repeat(likeness[likest] ** SHARPNESS, sequels.shape[1])
        votes = np.bincount(sequels.ravel(), weights, self._nothing + 1)
        return votes[:-1].reshape(layers, self._experts)
