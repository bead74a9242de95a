"""Grouped-query attention, plain or gated, over all positions or a sliding window."""

from collections.abc import Sequence
from typing import Literal

from woodstar.kv.layout import Plane
from woodstar.runtime.backends.base import Array
from woodstar.runtime.backends.extensions.elementwise import Elementwise
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.layers.base import Attention
from woodstar.runtime.models.layers.kv_cache import KvCache
from woodstar.runtime.models.layers.rope import Rope
from woodstar.runtime.models.step import Tile
from woodstar.runtime.models.weights import Part, Weights


def head_width(config: Config) -> int:
    return config.count("head_dim", config.hidden // config.count("num_attention_heads"))


def gguf_widths(config: Config) -> dict[str, object]:
    """GGUF gives the width of a head three times."""
    keys = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return dict.fromkeys(keys, head_width(config))


class GroupedAttention(Attention):
    def __init__(
        self,
        config: Config,
        weights: Weights,
        rope: Rope,
        *,
        width: int = 0,  # of a head, if `rope` rotates only its first values
        interleaved: bool = False,
        scale: float | None = None,
        residual_scale: float = 1.0,
        normed: Literal["no", "by head", "together"] = "no",  # how queries and keys are normalised
        gated: bool = False,  # whether each head's query is followed by a gate for its output
        sinks: bool = False,
        window: int = 0,
        ring: bool = False,
        extra: Sequence[Part] = (),  # a subclass's projections, stacked after the values
    ) -> None:
        hidden, width, eps = config.hidden, width or rope.width, config.number("rms_norm_eps")
        heads, bias = config.count("num_attention_heads"), config.flag("attention_bias")
        groups = config.count("num_key_value_heads", heads)
        if heads % groups:
            raise config.refuse("num_key_value_heads", f"a divisor of the {heads} heads")
        self.heads, self.groups, self.width, self.gated = heads, groups, width, gated
        self.rope, self.interleaved = rope, interleaved
        self.scale, self.residual_scale = scale or width**-0.5, residual_scale

        self.norm = weights.norm("attn_norm", hidden, eps)
        q = weights.part("attn_q", (1 + gated) * heads * width, hidden, bias=bias)
        k, v = (weights.part(f"attn_{name}", groups * width, hidden, bias=bias) for name in "kv")
        self.qkv, self.kv = weights.stack(q, k, v, *extra), weights.stack(k, v)
        self.output = weights.matrix("attn_output", hidden, heads * width, bias=bias)
        self.sinks = weights.vector("attn_sinks.weight", heads) if sinks else None
        self.query_norm, self.key_norm = (
            weights.norm(role, width * (count if normed == "together" else 1), eps)
            if normed != "no"
            else None
            for role, count in (("attn_q_norm", heads), ("attn_k_norm", groups))
        )
        if gated:
            self.elementwise: Elementwise = weights.extension("elementwise")

        self.cache = KvCache(weights, groups, width, window=window, ring=ring)
        self.planes, self.carried = self.cache.planes, self.cache.carried
        self.tile_floats = 3 * hidden + (5 * heads + 2 * groups) * width
        self.kept_floats = rope.width

    def __call__(self, tile: Tile) -> None:
        backend, rows = tile.backend, len(tile.x)
        qkv = backend.linear(tile.x, self.qkv, norm=self.norm).reshape(rows, -1, self.width)
        mixed = self.cache.attend(tile, *self.split(tile, qkv), scale=self.scale, sinks=self.sinks)
        if self.gated:
            self.elementwise.multiply(mixed, qkv[:, 1 : 2 * self.heads : 2], "sigmoid", out=mixed)
        backend.linear(
            mixed.reshape(rows, -1), self.output, add_to=tile.x, scale=self.residual_scale
        )

    def stored_rows(self, tile: Tile) -> dict[Plane, Array]:
        kv = tile.backend.linear(tile.x, self.kv, norm=self.norm)
        _, keys, values = self.split(tile, kv.reshape(len(kv), -1, self.width))
        return dict(zip(self.planes, (keys, values), strict=False))

    def split(self, tile: Tile, qkv: Array) -> tuple[Array, Array, Array]:
        """Queries (there may be none), keys and values, normalised and rotated in place."""
        backend, groups, rotated = tile.backend, self.groups, self.rope.width
        queries, keys = qkv[:, : -2 * groups : 1 + self.gated], qkv[:, -2 * groups : -groups]
        for x, norm in ((queries, self.query_norm), (keys, self.key_norm)):
            if norm and x.shape[1]:
                x = x.reshape(len(x), -1, len(norm.weight))
                backend.norm(x, norm, out=x)
        # Where no gates lie between them, queries and keys are rotated in one call.
        for x in (queries, keys) if self.gated else (qkv[:, :-groups],):
            if rotated and x.shape[1]:
                backend.rope(x[:, :, :rotated], tile.turns(self.rope), interleaved=self.interleaved)
        return queries, keys, qkv[:, -groups:]
