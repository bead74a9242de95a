"""A family's layers, in order, between the embedding and the output matrix."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np

from woodstar.kv.layout import StateLayout
from woodstar.pager.rows import CACHE_BYTES
from woodstar.runtime.backends.base import Array, Backend, Floats, Ints, Precision, Stored
from woodstar.runtime.backends.extensions.elementwise import Elementwise
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.layers.audio import AudioTower
from woodstar.runtime.models.layers.base import Attention, FeedForward
from woodstar.runtime.models.layers.mlp import Mixture
from woodstar.runtime.models.ngrams import NGrams
from woodstar.runtime.models.step import TILE, Step
from woodstar.runtime.models.tables import PagedTable
from woodstar.runtime.models.weights import Weights


@dataclass(frozen=True)
class Block:
    attention: Attention
    feed_forward: FeedForward
    drops_unwanted: ClassVar[bool] = True  # False where every row must run whole, and not `finish`

    def __call__(self, step: Step) -> None:
        for tile in step.tiles:
            self.attention(tile)
        self.feed_forward(step)

    def finish(self, step: Step) -> None:
        """Run as the last block, where a row that is not wanted only has to leave its state."""
        if self.attention.carried:
            for tile in step.tiles:
                self.attention(tile)
            step.keep_wanted()
            if step.tiles:
                self.feed_forward(step)
            return
        for tile in step.tiles:
            for plane, rows in self.attention.stored_rows(tile).items():
                step.backend.store(tile.cache, plane, rows)
        step.keep_wanted()
        if step.tiles:
            self(step)


class Decoder:
    streams = 1  # copies of the embedding, side by side, that the residual starts as
    normalises = True  # False if a subclass gives `logits` rows that need no norm
    scales_given = True  # whether `embedding_scale` applies to rows fed in place of tokens too
    audio: AudioTower | None = None
    ngrams: NGrams | None = None

    def __init__(
        self,
        config: Config,
        weights: Weights,
        block: Callable[[Weights], Block],
        *,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float = 0.0,
    ) -> None:
        self.hidden = config.hidden
        self.vocabulary = config.count("vocab_size", weights.tensor("token_embd.weight").shape[0])
        self.embedding_scale, self.logit_scale = embedding_scale, logit_scale
        self.blocks = [block(weights.of_layer(layer)) for layer in range(config.layers)]
        eps = config.number("rms_norm_eps")
        self.norm = weights.norm("output_norm", self.hidden, eps) if self.normalises else None

        table = weights.tensor("token_embd.weight", self.vocabulary, self.hidden)
        tied = "output.weight" not in weights and config.flag("tie_word_embeddings", config.gguf)
        output = weights.part("token_embd" if tied else "output", self.vocabulary, self.hidden)
        self._table: Stored | PagedTable
        if tied or table.size <= CACHE_BYTES:  # On disk, it would need a cache as large.
            self._table = (output if tied else weights.part("token_embd", *table.shape)).stored
        else:
            self._table = PagedTable(weights, [table])
        self.output_part, self.output, self.logit_cap = output, weights.stack(output), logit_cap
        if logit_cap > 0:
            self._elementwise: Elementwise = weights.extension("elementwise")

        layers = [block.feed_forward for block in self.blocks]
        self.mixtures = [layer for layer in layers if isinstance(layer, Mixture)]
        for earlier, later in pairwise(self.mixtures):
            earlier.following = later
        if isinstance(layers[-1], Mixture):
            layers[-1].last = self.blocks[-1].drops_unwanted

    def state_layout(self, precision: Precision) -> StateLayout:
        planes = (plane for block in self.blocks for plane in block.attention.planes)
        layers = (layer for block in self.blocks for layer in (block.attention, block.feed_forward))
        return StateLayout(
            tuple(sorted(planes, key=lambda plane: plane.kind == "index")),
            tuple(state for layer in layers for state in layer.carried),
            "float32" if precision == "f32" else "float16",
            self.vocabulary,
        )

    def step_bytes(self, rows: int, wanted: int) -> int:
        """The most activation memory of a step of `rows`, with logits for `wanted` of them."""
        attention = [block.attention for block in self.blocks]
        feed_forward = [block.feed_forward for block in self.blocks]
        kept = max(layer.kept_floats for layer in attention) + 32  # with indices
        kept += self.streams * self.hidden
        chunk = max(layer.chunk_floats for layer in (*attention, *feed_forward))
        tile = sum(max(each.tile_floats for each in kind) for kind in (attention, feed_forward))
        output = kept + 3 * self.hidden + self.vocabulary
        return 4 * (rows * (kept + chunk) + min(rows, TILE) * tile + wanted * output) + 2**16

    def embed(self, backend: Backend, ids: Ints, given: Mapping[int, Floats]) -> Array:
        """The residual stream of these ids, with `given` rows in place of their tokens."""
        scale, hidden = self.embedding_scale, self.hidden
        if isinstance(self._table, PagedTable):
            table, ids = self._table.ask(ids.reshape(-1, 1))
            self._table.wait()
        else:
            table = self._table
        x = backend.look_up(replace(table, factor=table.factor * scale), ids)
        if given:
            vectors = np.array([*given.values()], np.float32)
            vectors *= scale if self.scales_given else 1
            x[[*given]] = backend.array(vectors)
        if self.streams == 1:
            return x
        streams = backend.empty(len(x), self.streams * hidden)
        for start in range(0, self.streams * hidden, hidden):
            backend.copy(x, streams[:, start : start + hidden])
        return streams

    def logits(self, backend: Backend, x: Array) -> Array:
        logits = backend.linear(x, self.output, norm=self.norm, scale=self.logit_scale)
        if self.logit_cap > 0:
            self._elementwise.soft_cap(logits, self.logit_cap)
        return logits
