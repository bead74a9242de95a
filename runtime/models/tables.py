"""Weights of which a step needs only a few rows: the embedding, and n-gram tables."""

from collections.abc import Sequence

import numpy as np

from woodstar.pager.formats.tensors import Tensor
from woodstar.pager.rows import Longs, RowTable
from woodstar.runtime.backends.base import Ints, Stored
from woodstar.runtime.models.weights import Weights

_FROM_THE_START = np.zeros(1, np.int64)


class PagedTable:
    """It stays on disk. Its rows are numbered on through the `shards`."""

    def __init__(self, weights: Weights, shards: Sequence[Tensor]) -> None:
        first, scales = shards[0], [shard.scales for shard in shards if shard.scales]
        self._format, self._width = first.format, first.shape[1]
        self._factor = weights.factor(first)
        self._parts = [_row_table(tensors) for tensors in (shards, scales) if tensors]
        self._reader = weights.table_reader(self._parts)

    def ask(self, numbers: Ints, offsets: Longs = _FROM_THE_START) -> tuple[Stored, Ints]:
        """Start to read, as `RowReader.ask` does. After `wait`, the result is for `look_up`."""
        assert self._reader, "a model with tables on disk is loaded with the pager's row reader"
        (data, rows), *scales = (self._reader.ask(part, numbers, offsets) for part in self._parts)
        flat = data.ravel(), scales[0][0].ravel() if scales else None
        return Stored(self._format, (len(data), self._width), *flat, self._factor), rows

    def wait(self) -> None:
        """For all that was asked of any table."""
        assert self._reader
        self._reader.finish()


def _row_table(shards: Sequence[Tensor]) -> RowTable:
    first = shards[0]
    return RowTable(tuple(shard.extent for shard in shards), first.extent.length // first.shape[0])
