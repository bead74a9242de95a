"""The indexer of sparse attention, which picks the positions that a row attends to.

A stored index key is normalised, and its first values are rotated and written half-split.
"""

from woodstar.kv.layout import Plane
from woodstar.runtime.backends.base import Array
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.layers.rope import Rope
from woodstar.runtime.models.step import Tile
from woodstar.runtime.models.weights import Weights

ROLES = (
    *(f"indexer.{name}.weight" for name in ("attn_k", "proj", "attn_q_b", "k_norm")),
    "indexer.k_norm.bias",
)


class Indexer:
    """Its projections are parts that the attention layer stacks under its own."""

    def __init__(self, config: Config, weights: Weights, rope: Rope, *, interleaved: bool) -> None:
        self.heads = config.count("index_n_heads")
        self.width = config.count("index_head_dim", least=rope.width)
        self.top_k = config.count("index_topk")
        self.rope, self.interleaved = rope, interleaved
        self.from_hidden = (
            weights.part("indexer.attn_k", self.width, config.hidden),
            weights.part("indexer.proj", self.heads, config.hidden),
        )
        self.from_query = weights.part(
            "indexer.attn_q_b", self.heads * self.width, config.count("q_lora_rank")
        )
        self.norm = weights.norm("indexer.k_norm", self.width, 1e-6, bias=True)
        self.plane = Plane(weights.layer, "index", 1, self.width)
        self.tile_floats = (3 * self.heads + 1) * self.width + self.heads + self.top_k

    def keys(self, tile: Tile, projected: Array) -> Array:
        """[rows, 1, width], made in place from the outputs of `from_hidden`."""
        keys = projected[:, None, : self.width]
        tile.backend.norm(keys, self.norm, out=keys)
        return self._rotate(tile, keys)

    def select(self, tile: Tile, projected: Array, queries: Array) -> Array:
        # The reference also scales every score by one positive constant, which changes no choice.
        queries = self._rotate(tile, queries.reshape(len(queries), self.heads, self.width))
        head_weights = projected[:, self.width : self.width + self.heads]
        return tile.backend.select(tile.cache, queries, head_weights, self.plane, self.top_k)

    def _rotate(self, tile: Tile, x: Array) -> Array:
        turns = tile.turns(self.rope)
        tile.backend.rope(x[:, :, : self.rope.width], turns, interleaved=self.interleaved)
        return x
