"""The rows of one step on their way through the layers.

Only routed experts see all rows at once, so that each is read once a step. Everything else runs
over tiles, which bounds its activations however long the chunk is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from woodstar.kv.layout import Carried, StateLayout
from woodstar.runtime.backends.base import Array, Backend, Experts, Floats, Ints, KvView, Placement
from woodstar.runtime.models.batch import Batch, CarriedState
from woodstar.runtime.models.journal import Journal, Update
from woodstar.runtime.models.layers.rope import Rope

TILE = 256


@dataclass(slots=True)
class Tile:
    """At most TILE adjacent rows, with what is worked out once for all layers."""

    backend: Backend
    x: Array  # [rows, hidden], a view of the residual stream
    placement: Placement
    rows: slice
    cache: KvView = None
    carried: Sequence[CarriedState] = ()  # indexed by `placement.sequences`
    looked_up: Sequence[Array] = ()  # each n-gram table's values, for all of the step's rows
    selected: Array | None = None  # the positions that the latest indexer chose
    candidates: Array | None = None  # the runs of positions that later indexers choose within
    drafts: int = 0  # how many of each sequence's last rows may yet be rejected
    journal: Journal | None = None
    _turns: dict[tuple[Rope, int], Array] = field(default_factory=dict)
    _scratch: dict[Any, Array] = field(default_factory=dict)

    def turns(self, rope: Rope, block: int = 1) -> Array:
        """The rotation of the first position of each row's block."""
        if (turns := self._turns.get((rope, block))) is None:
            values = self.backend.derive(rope.turns, self.placement.positions, block)
            turns = self._turns[rope, block] = self.backend.array(values)
        return turns

    def carry(self, part: Carried, update: Update, *arrays: Array) -> None:
        """Call `update(state, positions, *arrays)` with each sequence's part and its own rows.

        This is how a layer changes carried state, once a tile for each part. The update may use
        only its arguments and the layer's weights, since the journal makes it for drafted rows.
        """
        positions = self.placement.positions
        for rows, sequence in self.placement.runs():
            state, sure = self.carried[sequence][part], slice(rows.start, rows.stop - self.drafts)
            update(state, positions[sure], *(x[sure] for x in arrays))
            if self.drafts and self.journal:
                drafted = slice(sure.stop, rows.stop)
                self.journal.try_out(part, update, state, drafted, positions, arrays)

    def rings(self, part: Carried) -> Iterator[tuple[slice, Floats]]:
        """Each sequence's rows, with a part that is laid out by position, as pages are."""
        return ((rows, self.carried[sequence][part]) for rows, sequence in self.placement.runs())

    def scratch(self, name: str, *shape: int) -> Array:
        """A buffer [rows, *shape] that the step's layers and tiles share."""
        rows = len(self.placement.positions)
        buffer = self._scratch.get((name, shape))
        if buffer is None or len(buffer) < rows:
            buffer = self._scratch[name, shape] = self.backend.empty(rows, *shape)
        return buffer[:rows]


class Step:
    def __init__(
        self,
        backend: Backend,
        experts: Experts,
        layout: StateLayout,
        batch: Batch,
        x: Array,
        looks_ahead: bool,
        journal: Journal | None,
        looked_up: Sequence[Array] = (),
    ) -> None:
        self.backend, self.experts, self.batch, self.x = backend, experts, batch, x
        self.looks_ahead = looks_ahead  # whether each mixture predicts the next one's experts
        self.rows: Ints | None = None  # which of the batch's rows `x` holds, if not all
        self._layout, self._journal, self._looked_up = layout, journal, looked_up
        self._scratch: dict[Any, Array] = {}
        tiles = batch.tiles(TILE, backend.copy_state)
        self.tiles = [self._tile(rows, rows, carried) for rows, carried in tiles]

    def _tile(self, chosen: slice | Ints, rows: slice, carried: Sequence[CarriedState]) -> Tile:
        """The batch's `chosen` rows, which are `rows` of `x`."""
        whole = self.batch.placement
        placement = Placement(whole.positions[chosen], whole.sequences[chosen], whole.page_tables)
        cache = self.backend.cache(self._layout, self.batch.pages, placement)
        tile = Tile(self.backend, self.x[rows], placement, rows, cache, carried, self._looked_up)
        tile.drafts, tile.journal, tile._scratch = self.batch.drafts, self._journal, self._scratch
        return tile

    @property
    def has_unwanted(self) -> bool:
        return len(self.x) > len(self.batch.wanted)

    def keep_wanted(self) -> None:
        """Drop every row whose logits are not wanted."""
        wanted = self.rows = self.batch.wanted
        self.x = self.x[wanted]
        tiles, self.tiles = self.tiles, []
        for tile in tiles:
            start, stop = np.searchsorted(wanted, (tile.rows.start, tile.rows.stop)).tolist()
            if start < stop:
                kept = self._tile(chosen := wanted[start:stop], slice(start, stop), ())
                if tile.selected is not None:
                    kept.selected = tile.selected[chosen - tile.rows.start]
                self.tiles.append(kept)
