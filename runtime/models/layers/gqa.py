"""Grouped-query attention."""

from woodstar.kv.layout import Plane
from woodstar.runtime.backends.base import Array
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.layers.base import Attention
from woodstar.runtime.models.layers.rope import Rope
from woodstar.runtime.models.step import Tile
from woodstar.runtime.models.weights import Weights


class GroupedAttention(Attention):
    def __init__(
        self,
        config: Config,
        weights: Weights,
        rope: Rope,
        *,
        interleaved: bool,
        scale: float,
        residual_scale: float = 1.0,
    ) -> None:
        hidden, width = config.hidden, rope.width
        heads = config.count("num_attention_heads")
        groups = config.count("num_key_value_heads", heads)
        if heads % groups:
            raise config.refuse("num_key_value_heads", f"a divisor of the {heads} heads")
        bias = config.flag("attention_bias")
        self.heads, self.groups, self.width = heads, groups, width
        self.rope, self.interleaved = rope, interleaved
        self.scale, self.residual_scale = scale, residual_scale

        self.norm = weights.norm("attn_norm", hidden, config.number("rms_norm_eps"))
        q = weights.part("attn_q", heads * width, hidden, bias=bias)
        k = weights.part("attn_k", groups * width, hidden, bias=bias)
        v = weights.part("attn_v", groups * width, hidden, bias=bias)
        self.qkv, self.kv = weights.stack(q, k, v), weights.stack(k, v)
        self.output = weights.matrix("attn_output", hidden, heads * width, bias=bias)

        self.keys = Plane(weights.layer, "key", groups, width)
        self.values = Plane(weights.layer, "value", groups, width)
        self.planes = (self.keys, self.values)
        self.tile_floats = 3 * hidden + (4 * heads + 2 * groups) * width
        self.kept_floats = width

    def __call__(self, tile: Tile) -> None:
        backend, cache, heads, rows = tile.backend, tile.cache, self.heads, len(tile.x)
        rotated = heads + self.groups
        qkv = backend.linear(tile.x, self.qkv, norm=self.norm).reshape(rows, -1, self.width)
        backend.rope(qkv[:, :rotated], tile.turns(self.rope), interleaved=self.interleaved)
        backend.store(cache, self.keys, qkv[:, heads:rotated])
        backend.store(cache, self.values, qkv[:, rotated:])
        mixed = backend.attend(
            cache, qkv[:, :heads], self.keys, self.values, scale=self.scale, value_width=self.width
        )
        backend.linear(
            mixed.reshape(rows, -1), self.output, add_to=tile.x, scale=self.residual_scale
        )

    def stored_rows(self, tile: Tile) -> dict[Plane, Array]:
        backend = tile.backend
        kv = backend.linear(tile.x, self.kv, norm=self.norm).reshape(len(tile.x), -1, self.width)
        backend.rope(kv[:, : self.groups], tile.turns(self.rope), interleaved=self.interleaved)
        return {self.keys: kv[:, : self.groups], self.values: kv[:, self.groups :]}
