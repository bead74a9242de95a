"""Grouped-query attention, over all positions or a sliding window."""

from typing import Literal

from woodstar.kv.layout import Plane
from woodstar.runtime.backends.base import Array, Matrix
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.layers.base import Attention
from woodstar.runtime.models.layers.history import History, read_heads
from woodstar.runtime.models.layers.rope import Rope
from woodstar.runtime.models.step import Tile
from woodstar.runtime.models.weights import Weights


class GroupedAttention(Attention):
    """`normed` says whether queries and keys are normalised, by head or with all heads together."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        rope: Rope,
        *,
        interleaved: bool = False,
        scale: float | None = None,
        residual_scale: float = 1.0,
        normed: Literal["no", "by head", "together"] = "no",
        sinks: bool = False,
        window: int = 0,
        ring: bool = False,
    ) -> None:
        hidden, width, eps = config.hidden, rope.width, config.number("rms_norm_eps")
        heads, groups = read_heads(config)
        bias = config.flag("attention_bias")
        self.heads, self.groups, self.width = heads, groups, width
        self.rope, self.interleaved = rope, interleaved
        self.scale, self.residual_scale = scale or width**-0.5, residual_scale

        self.norm = weights.norm("attn_norm", hidden, eps)
        q = weights.part("attn_q", heads * width, hidden, bias=bias)
        k = weights.part("attn_k", groups * width, hidden, bias=bias)
        v = weights.part("attn_v", groups * width, hidden, bias=bias)
        self.qkv, self.kv = weights.stack(q, k, v), weights.stack(k, v)
        self.output = weights.matrix("attn_output", hidden, heads * width, bias=bias)
        self.sinks = weights.vector("attn_sinks.weight", heads) if sinks else None
        self.query_norm, self.key_norm = (
            weights.norm(role, width * (count if normed == "together" else 1), eps)
            if normed != "no"
            else None
            for role, count in (("attn_q_norm", heads), ("attn_k_norm", groups))
        )

        self.history = History(weights, groups, width, window=window, ring=ring)
        self.planes, self.carried = self.history.planes, self.history.carried
        self.tile_floats = 3 * hidden + (5 * heads + 2 * groups) * width
        self.kept_floats = width

    def __call__(self, tile: Tile) -> None:
        backend, heads, rows = tile.backend, self.heads, len(tile.x)
        qkv = self._project(tile, self.qkv, heads)
        queries, keys, values = qkv[:, :heads], qkv[:, heads : -self.groups], qkv[:, -self.groups :]
        mixed = self.history.attend(tile, queries, keys, values, scale=self.scale, sinks=self.sinks)
        backend.linear(
            mixed.reshape(rows, -1), self.output, add_to=tile.x, scale=self.residual_scale
        )

    def stored_rows(self, tile: Tile) -> dict[Plane, Array]:
        kv = self._project(tile, self.kv, 0)
        return self.history.rows(kv[:, : self.groups], kv[:, self.groups :])

    def _project(self, tile: Tile, matrix: Matrix, heads: int) -> Array:
        """[rows, heads + 2 * groups, width]: that many queries, then the keys, then the values."""
        backend, rows, rotated = tile.backend, len(tile.x), heads + self.groups
        projected = backend.linear(tile.x, matrix, norm=self.norm).reshape(rows, -1, self.width)
        for norm, start, stop in ((self.query_norm, 0, heads), (self.key_norm, heads, rotated)):
            if norm and start < stop:
                part = projected[:, start:stop].reshape(rows, -1, len(norm.weight))
                backend.norm(part, norm, out=part)
        backend.rope(projected[:, :rotated], tile.turns(self.rope), interleaved=self.interleaved)
        return projected
