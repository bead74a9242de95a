"""What compressed attention needs beyond `attend`: pooling positions, and unrotating values."""

from collections.abc import Sequence
from typing import Protocol

from woodstar.runtime.backends.base import Array, Floats, Placement

RUNNING = 3  # values for each channel of an unfinished row: top score, sum of weights, weighted sum


class Compression(Protocol):
    def pool(self, x: Array, bias: Array, placement: Placement, states: Sequence[Floats]) -> Array:
        """Pool each block of positions to one row, by a softmax for each channel: [rows, 1, width].

        x [rows, 2, series, width] holds values and then scores, to which `bias` [block, series,
        width] is added. A block's row covers its own last series and, if there are two, the first
        series of the block before. It is returned at the block's last position; other rows are 0.

        Each sequence's state, of series * RUNNING * width, is updated in place. Its positions
        must come in order, and position 0 starts it afresh.
        """

    def unrotate(self, x: Array, turns: Array) -> None:
        """Undo an interleaved `Backend.rope` of [rows, heads, width], in place."""
