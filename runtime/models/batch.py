"""What one step feeds. Kernels take raw addresses, so every index is checked here first.

The checks use lists: for the few rows of a decode step, NumPy's calls would cost more.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise, starmap
from operator import lt
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from woodstar.kv.layout import PAGE, Carried, StateLayout, pages_for
from woodstar.runtime.backends.base import Array, Floats, Ints, Placement
from woodstar.runtime.models.journal import MOST_ROWS
from woodstar.traces.errors import WoodstarError

CarriedState: TypeAlias = Mapping[Carried, Floats]
Copy: TypeAlias = Callable[[Floats, Floats], None]

_INDICES = (np.dtype(np.int32),) * 5


def unheeding(layer: int) -> None:
    """Between the layers of a step that nothing cancels."""


class _Snapshotting(dict[Carried, Floats]):
    """A sequence's carried state, as the first tile after a snapshot sees it.

    Tiles run in order within a layer, so when this one first asks for a part, the part is at the
    snapshot's length. It is copied then, and no layer needs to know.
    """

    def __init__(self, carried: CarriedState, snapshot: CarriedState, copy: Copy) -> None:
        self._carried, self._snapshot, self._copy = carried, snapshot, copy

    def __missing__(self, part: Carried) -> Floats:
        self[part] = self._carried[part]
        self._copy(self[part], self._snapshot[part])
        return self[part]


@dataclass(slots=True)
class Batch:
    """A ragged batch: any number of new rows for each of several sequences."""

    ids: Ints  # [rows]
    placement: Placement
    pages: NDArray[Any]  # [pages, elements], written in place
    wanted: Ints  # the rows whose logits are returned, ascending; there may be none
    embeddings: Mapping[int, Floats] = field(default_factory=dict)  # by row, in place of its token
    frames: Mapping[int, bytes] = field(default_factory=dict)  # likewise: the codes of audio
    carried: Sequence[CarriedState] = ()  # for each sequence, updated in place
    snapshots: Mapping[int, CarriedState] = field(default_factory=dict)  # its copies, by row
    # For each sequence, the last keys before its rows.
    earlier: list[list[int]] = field(default_factory=list)
    # For a prediction head, by sequence: the last residual before its rows, if that is known. A
    # step leaves there those of its last certain row and its drafts.
    hidden: dict[int, Array] = field(default_factory=dict)
    drafts: int = 0  # how many of each sequence's last rows wait for `Model.accept`
    decodes: bool = False  # whether it only goes on with sequences whose steps were checked
    between_layers: Callable[[int], None] = unheeding  # may raise, to cancel
    bell: NDArray[np.int64] | None = None  # see `Tape.play`

    def tiles(self, size: int, copy: Copy) -> Iterator[tuple[slice, Sequence[CarriedState]]]:
        """Runs of at most `size` rows, cut at each snapshot, with the carried state to use."""
        for first, end in pairwise((*sorted({0, *self.snapshots}), len(self.ids))):
            for start in range(first, end, size):
                carried = list(self.carried)
                if start in self.snapshots:
                    sequence = self.placement.sequences[start]
                    carried[sequence] = _Snapshotting(
                        carried[sequence], self.snapshots[start], copy
                    )
                yield slice(start, min(start + size, end)), carried

    def check(self, layout: StateLayout, hidden: int) -> None:
        check_ids(self.ids, layout.vocabulary)
        if self.decodes:  # The rest would be a tenth of a token's Python.
            return
        positions, sequences = self.placement.positions, self.placement.sequences
        tables, rows = self.placement.page_tables, len(self.ids)
        dtypes = self.ids.dtype, positions.dtype, sequences.dtype, self.wanted.dtype, tables.dtype
        _require(dtypes == _INDICES, "indices must be int32")
        _require(
            rows > 0 and self.ids.shape == positions.shape == sequences.shape == (rows,),
            "each of one or more rows needs an id, a position and a sequence",
        )
        for row, vector in self.embeddings.items():
            _require(0 <= row < rows, "an embedding is for a row outside the batch")
            if vector.shape != (hidden,) or not np.isfinite(vector).all():
                raise WoodstarError(f"an embedding must be {hidden} finite numbers")
        _require(
            self.pages.shape[1:] == (PAGE * layout.position_elements,)
            and self.pages.dtype == layout.dtype
            and self.pages.flags.c_contiguous,
            "the pages do not have this model's layout",
        )
        _require(
            self.wanted.ndim == 1 and all(starmap(lt, pairwise((-1, *self.wanted.tolist(), rows)))),
            "wanted rows must ascend within the batch",
        )
        _require(tables.ndim == 2, "a row has no page table")
        _require(not layout.carried or len(self.carried) == len(tables), "carried state is missing")
        _require(_within(list(self.snapshots), rows), "a snapshot is outside the batch")
        if self.drafts:
            short = len(self.wanted) == rows <= MOST_ROWS and not self.snapshots
            _require(short, "drafts need a short step whose rows are all wanted")
        for sequence, span in self._spans().items():
            _require(0 <= self.drafts < len(span), "drafts must follow a row that is certain")
            _require(0 <= sequence < len(tables), "a row has no page table")
            inside = span.start >= 0 and span.stop <= PAGE * tables.shape[1]
            _require(inside, "a position lies past its page table")
            pages = tables[sequence, : pages_for(span.stop)].tolist()
            _require(_within(pages, len(self.pages)), "a page is missing")

    def _spans(self) -> dict[int, range]:
        """Each sequence's positions."""
        positions, spans, row = self.placement.positions.tolist(), {}, 0
        for sequence, members in groupby(self.placement.sequences.tolist()):
            count = len(list(members))
            span = range(positions[row], positions[row] + count)
            in_order = sequence not in spans and positions[row : row + count] == list(span)
            _require(in_order, "a sequence's rows must be adjacent and consecutive")
            spans[sequence], row = span, row + count
        return spans


def check_ids(ids: Ints, vocabulary: int) -> None:
    if not _within(ids.tolist(), vocabulary):
        outside = ids[(ids < 0) | (ids >= vocabulary)][0]
        raise WoodstarError(f"token id {outside} is outside the vocabulary of {vocabulary}")


def _within(indices: list[int], size: int) -> bool:
    return not indices or (min(indices) >= 0 and max(indices) < size)


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise ValueError(f"malformed batch: {rule}")
