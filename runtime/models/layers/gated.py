"""Layers whose output passes through a sigmoid gate that their input computes."""

import numpy as np

from woodstar.kv.layout import Plane
from woodstar.runtime.backends.base import Array, Backend, Norm, Stored
from woodstar.runtime.backends.extensions.elementwise import Elementwise
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.layers.base import Attention
from woodstar.runtime.models.layers.history import History, read_heads
from woodstar.runtime.models.layers.mlp import SwiGLU
from woodstar.runtime.models.layers.rope import Rope
from woodstar.runtime.models.step import Tile
from woodstar.runtime.models.weights import Part, Weights


class GatedAttention(Attention):
    """Grouped-query attention. Each head's query is followed by its gate, and only starts turn."""

    def __init__(self, config: Config, weights: Weights, rope: Rope, width: int) -> None:
        hidden, eps = config.hidden, config.number("rms_norm_eps")
        heads, groups = read_heads(config)
        bias = config.flag("attention_bias")
        self.groups, self.width, self.rope = groups, width, rope

        self.norm = weights.norm("attn_norm", hidden, eps)
        q = weights.part("attn_q", 2 * heads * width, hidden, bias=bias)
        k, v = (weights.part(f"attn_{n}", groups * width, hidden, bias=bias) for n in "kv")
        self.kvq, self.kv = weights.stack(k, v, q), weights.stack(k, v)
        self.query_norm, self.key_norm = (weights.norm(f"attn_{n}_norm", width, eps) for n in "qk")
        self.output = weights.matrix("attn_output", hidden, heads * width, bias=bias)
        self.elementwise: Elementwise = weights.extension("elementwise")

        self.history = History(weights, groups, width)
        self.planes = self.history.planes
        self.tile_floats = 3 * hidden + (5 * heads + 2 * groups) * width
        self.kept_floats = rope.width

    def __call__(self, tile: Tile) -> None:
        backend, rows, width = tile.backend, len(tile.x), self.width
        kvq = backend.linear(tile.x, self.kvq, norm=self.norm).reshape(rows, -1, width)
        keys, values = self._finish(tile, kvq)
        queries, gates = kvq[:, 2 * self.groups :: 2], kvq[:, 2 * self.groups + 1 :: 2]
        self._place(tile, queries, self.query_norm)
        mixed = self.history.attend(tile, queries, keys, values, scale=width**-0.5)
        self.elementwise.multiply(mixed, gates, "sigmoid", out=mixed)
        backend.linear(mixed.reshape(rows, -1), self.output, add_to=tile.x)

    def stored_rows(self, tile: Tile) -> dict[Plane, Array]:
        kv = tile.backend.linear(tile.x, self.kv, norm=self.norm)
        return self.history.rows(*self._finish(tile, kv.reshape(len(tile.x), -1, self.width)))

    def _finish(self, tile: Tile, kv: Array) -> tuple[Array, Array]:
        keys = kv[:, : self.groups]
        self._place(tile, keys, self.key_norm)
        return keys, kv[:, self.groups : 2 * self.groups]

    def _place(self, tile: Tile, heads: Array, norm: Norm) -> None:
        tile.backend.norm(heads, norm, out=heads)
        tile.backend.rope(heads[:, :, : self.rope.width], tile.turns(self.rope), interleaved=False)


class GatedSharedExpert(SwiGLU):
    """It has one gate for each row."""

    def __init__(self, config: Config, weights: Weights, inner: int) -> None:
        config.choice("mlp_bias", (False,))
        super().__init__(config, weights, inner, "_shexp")
        row = weights.floats("ffn_gate_inp_shexp.weight", config.hidden)
        stored = Stored("F32", (1, len(row)), row.view(np.uint8))
        self.opening = weights.stack(Part(stored), exact=True)
        self.elementwise: Elementwise = weights.extension("elementwise")

    def __call__(
        self, backend: Backend, x: Array, add_to: Array, norm: Norm | None = None, scale: float = 1
    ) -> None:
        inner = backend.swiglu(backend.linear(x, self.gate_up, norm=norm))
        gates = backend.linear(x, self.opening, norm=norm)
        self.elementwise.multiply(inner, gates, "sigmoid", out=inner)
        backend.linear(inner, self.down, add_to=add_to, scale=scale)
