"""A sliding window's keys and values, in memory that does not grow with the sequence.

They lie in a ring of pages in the layer's carried state, behind a page table that wraps. Rows are
fed in pieces that overwrite no position which the piece still sees. Positions stay absolute, so a
row's bits do not depend on where the pieces were cut.

The ring is a page longer than the window, so a rejected draft overwrites nothing that is needed.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from woodstar.kv.layout import PAGE, Carried, Plane, StateLayout, pages_for
from woodstar.runtime.backends.base import Array, Floats, Ints, Placement, Precision
from woodstar.runtime.models.step import TILE, Tile
from woodstar.runtime.models.weights import Weights

_ONE_SEQUENCE = np.zeros(TILE, np.int32)


@cache
def _layout(heads: int, width: int, shared: bool, precision: Precision) -> StateLayout:
    keys, values = Plane(0, "key", heads, width), Plane(0, "value", heads, width)
    dtype = "float32" if precision == "f32" else "float16"
    return StateLayout((keys,) if shared else (keys, values), (), dtype, 0)  # type: ignore[arg-type]


@cache
def _wrapping_table(ring: int, doublings: int) -> Ints:
    return np.arange(2**doublings, dtype=np.int32)[None] % np.int32(ring)


def _doublings(positions: Ints) -> int:
    """How long a page table these positions need, as a power of two."""
    return max(int(positions[-1]) // PAGE, 255).bit_length()


class Window:
    """The latest `size` positions, a row's own included. With `shared`, the values are the keys."""

    def __init__(
        self, weights: Weights, size: int, heads: int, width: int, *, shared: bool = False
    ) -> None:
        self.size, self.pages = size, pages_for(size - 1) + 1
        self._layout = _layout(heads, width, shared, weights.precision)
        self.state = Carried(weights.layer, "window", self.pages * self._layout.page_bytes // 4)

    def _pieces(self, tile: Tile) -> Iterator[tuple[slice, Floats]]:
        longest = self.pages * PAGE - self.size + 1
        for rows, ring in tile.rings(self.state):
            for start in range(rows.start, rows.stop, longest):
                yield slice(start, min(start + longest, rows.stop)), ring

    def attend(
        self,
        tile: Tile,
        queries: Array,
        keys: Array,
        values: Array | None = None,
        *,
        scale: float,
        sinks: Array | None = None,
        distance_bias: Array | None = None,
        log_totals: Array | None = None,
    ) -> Array:
        """Store the tile's keys and values, and do what `Backend.attend` does over the window."""
        backend, layout, planes = tile.backend, self._layout, self._layout.planes
        mixed = backend.empty(*queries.shape)
        for rows, ring in self._pieces(tile):
            positions = tile.placement.positions[rows]
            table = _wrapping_table(self.pages, backend.derive(_doublings, positions))
            placement = Placement(positions, _ONE_SEQUENCE[: len(positions)], table)
            bound = backend.cache(
                layout, ring.view(layout.dtype).reshape(self.pages, -1), placement
            )
            backend.store(bound, planes[0], keys[rows])
            if values is not None:
                backend.store(bound, planes[1], values[rows])
            backend.attend(
                bound,
                queries[rows],
                planes[0],
                planes[-1],
                scale=scale,
                value_width=planes[-1].width,
                window=self.size,
                sinks=sinks,
                distance_bias=None if distance_bias is None else distance_bias[rows],
                log_totals=None if log_totals is None else log_totals[rows],
                out=mixed[rows],
            )
        return mixed
