"""A causal convolution of each column over the last few positions, which it carries."""

import numpy as np

from woodstar.kv.layout import Carried
from woodstar.runtime.backends.base import Array, Floats
from woodstar.runtime.backends.extensions.recurrent import Recurrent
from woodstar.runtime.models.step import Tile
from woodstar.runtime.models.weights import Weights


class ShortConvolution:
    def __init__(self, weights: Weights, name: str, taps: Floats, *, silu: bool) -> None:
        """`taps` is [columns, positions], oldest first, as checkpoints hold it."""
        columns, positions = taps.shape
        self.taps, self.silu = weights.array(np.ascontiguousarray(taps.T)), silu
        self.carried = Carried(weights.layer, name, (positions - 1) * columns)
        self._operations: Recurrent = weights.extension("recurrent")

    def __call__(self, tile: Tile, x: Array) -> None:
        """In place, on the tile's [rows, columns]."""
        for rows, state in tile.runs():
            self._operations.convolve(x[rows], self.taps, state[self.carried], silu=self.silu)
