"""The compiled step: a step of a few rows is recorded once for its shape, and then played.

It spares a decoded token the Python between its hundreds of operations, from the embedding's row
to the logits. A longer step has enough arithmetic to hide that.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from operator import is_
from typing import TypeAlias

import numpy as np

from woodstar.runtime.backends.base import Array, Floats, Placement, Tape
from woodstar.runtime.models.batch import Batch, unheeding
from woodstar.runtime.models.journal import MOST_ROWS

MOST_TAPES = 10  # a step for each number of drafts, and some with lookahead too
LEAST_PAGES = 255
TAPES_LAYER_BYTES = 400 << 10  # for all tapes and one recording, above what was measured

# Takes a batch, a list of arrays and any settings, and returns a list of arrays.
Function: TypeAlias = Callable[..., list[Array]]


@dataclass(slots=True)
class _Recorded:
    tape: Tape
    batch: Batch  # with the tape's variables, and the carried state that it last pointed to
    arrays: list[Array]  # likewise
    results: list[Array]


class Replay:
    """A step that had one row for each sequence, to play further on in the same pages and state.

    Its results lie where that step's did. Any other step ends its use.
    """

    def __init__(self, recorded: _Recorded, holds: Callable[[], bool]) -> None:
        own, self.play, self._refresh = recorded.batch, recorded.tape.play, recorded.tape.refresh
        self.ids, self.positions, self.earlier = own.ids, own.placement.positions, own.earlier
        self._holds = holds

    def suits(self) -> bool:
        """Call once `ids`, `positions` and `earlier` are written, and play only if it does."""
        return self._holds() and self._refresh()


class CompiledSteps:
    def __init__(self, new_tape: Callable[[], Tape]) -> None:
        self._new_tape = new_tape
        self._recorded: dict[Hashable, _Recorded] = {}  # the least recently used first
        self._latest: _Recorded | None = None
        self.recordings = 0

    @staticmethod
    def suits(batch: Batch) -> bool:
        is_plain = not (batch.snapshots or batch.embeddings or batch.frames)
        return is_plain and len(batch.wanted) == len(batch.ids) <= MOST_ROWS

    def run(
        self, function: Function, batch: Batch, arrays: Sequence[Array], *settings: Hashable
    ) -> list[Array]:
        """What `function` returns, which is valid until the backend's next compiled step.

        It must be the same function each time, and the arrays' shapes must follow from the batch's.
        """
        self._latest = None
        if recorded := self._recorded.pop(key := _key(batch, settings), None):
            self._recorded[key] = recorded
            if not recorded.tape.playable:
                return function(batch, arrays, *settings)
        if recorded and _refill(recorded, batch, arrays):
            recorded.tape.play(batch.between_layers, batch.bell)
        else:
            self._recorded.pop(key, None)
            recorded = self._recorded[key] = self._record(function, batch, arrays, settings)
        self._latest = recorded if recorded.tape.playable else None
        return recorded.results

    def replay(self, holds: Callable[[], bool]) -> Replay | None:
        """Of the latest step, for as long as its settings hold."""
        return Replay(self._latest, holds) if self._latest else None

    def _record(
        self, function: Function, batch: Batch, arrays: Sequence[Array], settings: Sequence[object]
    ) -> _Recorded:
        if len(self._recorded) == MOST_TAPES:
            del self._recorded[next(iter(self._recorded))]
        self.recordings += 1
        tape, placement, results = self._new_tape(), batch.placement, list[Array]()
        spare = _room_for_pages(batch) - placement.page_tables.shape[1]
        tables = np.pad(placement.page_tables, ((0, 0), (0, spare)))
        variables = list(map(tape.variable, (batch.ids, placement.positions, tables, *arrays)))
        sequences, earlier = placement.sequences.copy(), list(batch.earlier)

        def between_layers(layer: int) -> None:
            tape.mark(layer)
            batch.between_layers(layer)

        def with_variables(ids: Array, positions: Array, tables: Array) -> Batch:
            own = Batch(ids, Placement(positions, sequences, tables), batch.pages, batch.wanted)
            return replace(own, carried=batch.carried, earlier=earlier, drafts=batch.drafts)

        watched = replace(with_variables(*variables[:3]), between_layers=between_layers)
        tape.record(
            lambda: results.extend(function(watched, variables[3:], *settings)), _parts(batch)
        )
        watched.between_layers = unheeding  # The tape may keep it, but not itself or `batch`.
        own = list(map(tape.unwatched, variables))
        results = list(map(tape.unwatched, results))
        return _Recorded(tape, with_variables(*own[:3]), own[3:], results)


def _room_for_pages(batch: Batch) -> int:
    """Page tables grow by doubling, since each length needs a tape of its own."""
    return 1 << max(batch.placement.page_tables.shape[1], LEAST_PAGES).bit_length()


def _key(batch: Batch, settings: Sequence[object]) -> Hashable:
    rows = batch.placement.sequences.tobytes(), len(batch.placement.page_tables), batch.drafts
    return rows, _room_for_pages(batch), id(batch.pages), *settings


def _refill(recorded: _Recorded, batch: Batch, arrays: Sequence[Array]) -> bool:
    """Returns whether the function would make the same calls for this batch."""
    own, tables = recorded.batch, batch.placement.page_tables
    own.ids[:], own.placement.positions[:] = batch.ids, batch.placement.positions
    own.placement.page_tables[:, : tables.shape[1]], own.earlier[:] = tables, batch.earlier
    for variable, values in zip(recorded.arrays, arrays, strict=True):
        variable[:] = values
    if not all(map(is_, own.carried, batch.carried)):
        recorded.tape.move_carried(_parts(batch))
        own.carried = batch.carried
    return recorded.tape.refresh()


def _parts(batch: Batch) -> list[Floats]:
    return [part for state in batch.carried for part in state.values()]
