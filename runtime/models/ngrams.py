"""Hashed n-gram tables. They stay on disk, since a token needs only a few of their rows.

Those rows follow from a token's id and the ids just before it. The earlier ids come from the
sequence's record, so there is no state here to save, fork or take back.
"""

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple, Self

import numpy as np

from woodstar.kv.keys import MOST_EARLIER, token_of
from woodstar.pager.formats.tensors import Tensor
from woodstar.runtime.backends.base import Array, Backend, Ints, Stored
from woodstar.runtime.models.batch import Batch
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.step import Tile
from woodstar.runtime.models.tables import PagedTable
from woodstar.runtime.models.weights import Weights
from woodstar.traces.errors import WoodstarError

_WORD = 2**64 - 1
TABLE = "per_layer_token_embd"
# GGUF's keys for the fields of `Hashing`, which are lists of 64-bit numbers.
HASHING = ("ple.layer_multipliers", "ple.head_vocab_sizes", "ple.head_offsets")


class Hashing(NamedTuple):
    """An n-gram's hash is the XOR of its ids, each times the multiplier for its distance back.

    Each length from 2 up has equally many heads. A head's row is its offset plus the hash modulo
    its size.
    """

    multipliers: Sequence[int]
    sizes: Sequence[int]
    offsets: Sequence[int]

    @classmethod
    def packed(cls, multipliers: Sequence[int], sizes: Sequence[int]) -> Self:
        """With each head's rows straight after those of the one before."""
        return cls(multipliers, sizes, [0, *accumulate(sizes[:-1])])

    @classmethod
    def from_gguf(cls, config: Config, multipliers: int, heads: int) -> Self:
        for key, wanted in zip(HASHING, (multipliers, heads, heads), strict=True):
            values = config.get(key)
            if not isinstance(values, list) or list(map(type, values)) != [int] * wanted:
                raise config.refuse(key, f"a list of {wanted} whole numbers")
        return cls(*map(config.get, HASHING))

    @property
    def table_rows(self) -> int:
        """The fewest that a table needs."""
        return max(map(sum, zip(self.offsets, self.sizes, strict=True)))


def gguf_table(weights: Weights, hashing: Hashing, width: int) -> Tensor:
    """A GGUF has one tensor for all layers, which may have rows to spare."""
    whole, role = weights.of_layer(-1), f"{TABLE}.weight"
    return whole.tensor(role, (whole.shape(role) or (hashing.table_rows,))[0], width)


class NGramTable(PagedTable):
    """One layer's table."""

    index = 0  # among the model's

    def __init__(self, weights: Weights, shards: Sequence[Tensor], hashing: Hashing) -> None:
        first = shards[0]
        if fault := _fault(shards, hashing):
            raise WoodstarError(f"{weights.config.model}: the n-gram table {first.name} {fault}")
        super().__init__(weights, shards)
        self.longest, self.heads = len(hashing.multipliers), len(hashing.sizes)
        self.width, self.offsets = self.heads * first.shape[1], np.array(hashing.offsets, np.int64)
        # For each distance back: its multiplier, and the sizes of the heads that reach so far.
        each, sizes = self.heads // (self.longest - 1), iter(hashing.sizes)
        self._by_distance = [
            (multiplier, [*islice(sizes, each if back else 0)])
            for back, multiplier in enumerate(hashing.multipliers)
        ]
        # For each row of a step: its values, its bytes twice, and the reader's indices.
        self.row_floats = 3 * self.width + 5 * self.heads

    def __call__(self, tile: Tile) -> Array:
        """[the tile's rows, width]: the heads' rows, side by side."""
        return tile.looked_up[self.index][tile.rows]

    def add_numbers(self, window: list[int], numbers: "array[int]") -> None:
        """Each head's row, less its offset. A token's own id comes first in its `window`."""
        hashed = 0
        for id, (multiplier, sizes) in zip(window, self._by_distance):  # noqa: B905
            hashed ^= id * multiplier & _WORD
            numbers.extend(map(hashed.__mod__, sizes))


class NGrams:
    """A model's tables. `respell` gives the ids to hash, from a window with -1 before the start.

    With `skips_embedded`, a position that was fed an embedding is -1 too, and its values are zeros.
    """

    def __init__(
        self,
        tables: Sequence[NGramTable],
        respell: Callable[[list[int]], list[int]],
        *,
        skips_embedded: bool = False,
    ) -> None:
        self._tables, self._respell, self._skips_embedded = tables, respell, skips_embedded
        self._length = tables[0].longest
        for index, table in enumerate(tables):
            table.index = index

    def ask(self, backend: Backend, batch: Batch) -> list[tuple[Stored, Ints]]:
        """Start to read the rows of every table for this step."""
        hashed = partial(self._numbers, batch, list(batch.placement.runs()))
        numbers = backend.derive(hashed, batch.ids, batch.placement.positions)
        by_table = numbers.reshape(len(batch.ids), len(self._tables), -1)
        return [table.ask(by_table[:, table.index], table.offsets) for table in self._tables]

    def look_up(
        self, backend: Backend, batch: Batch, asked: list[tuple[Stored, Ints]]
    ) -> list[Array]:
        """A step's `looked_up`."""
        self._tables[0].wait()
        found = [backend.look_up(*each).reshape(len(batch.ids), -1) for each in asked]
        for values in found if self._skips_embedded and batch.embeddings else ():
            values[[*batch.embeddings]] = 0
        return found

    def _numbers(
        self, batch: Batch, runs: list[tuple[slice, int]], ids: Ints, positions: Ints
    ) -> Ints:
        """By row, table and head. For a decoded token, NumPy's arithmetic would cost far more."""
        own, before, numbers = ids.tolist(), self._length - 1, array("i")
        for row in batch.embeddings if self._skips_embedded else ():
            own[row] = -1
        for rows, sequence in runs:
            earlier, window = batch.earlier[sequence][-before:], [-1] * self._length
            if len(earlier) != min(before, positions.item(rows.start)):
                raise ValueError("malformed batch: a sequence lacks its earlier ids")
            for key in earlier:
                id = token_of(key)
                window.insert(0, -1 if self._skips_embedded and id != key else id)
            for id in own[rows]:
                window = [id, *window[:before]]
                respelt = self._respell(window)
                for table in self._tables:
                    table.add_numbers(respelt, numbers)
        return np.frombuffer(numbers, np.int32)


def _fault(shards: Sequence[Tensor], hashing: Hashing) -> str:
    first, length, heads = shards[0], len(hashing.multipliers), len(hashing.sizes)
    if len(first.shape) != 2 or first.scaled_rows > 1:
        return "must be a matrix whose rows can each be read alone"
    if len({(shard.factor, shard.divisor) for shard in shards}) > 1:
        return "cannot have a scale for each whole shard"
    if any((shard.format, shard.shape[1:]) != (first.format, first.shape[1:]) for shard in shards):
        return "has shards of different types or widths"
    if not 2 <= length <= MOST_EARLIER + 1:
        return f"has n-grams of {length} ids, and they must have 2 to {MOST_EARLIER + 1}"
    if not heads or heads % (length - 1) or heads != len(hashing.offsets):
        return "must have equally many heads for each length, each with a size and an offset"
    numbers = *hashing.multipliers, *hashing.sizes, *hashing.offsets
    whole = all(type(n) is int and 0 <= n < 2**63 for n in numbers)
    if not whole or not 0 < min(hashing.sizes) <= max(hashing.sizes) <= 2**31:
        return "has a multiplier, size or offset that is out of range"
    rows, needed = sum(shard.shape[0] for shard in shards), hashing.table_rows
    return f"has {rows:,} rows where its heads need {needed:,}" if rows < needed else ""
