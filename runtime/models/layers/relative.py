"""Inkling's layers: attention with a learnt bias by distance, and a convolution on every branch."""

from dataclasses import replace

import numpy as np

from woodstar.kv.layout import Plane
from woodstar.runtime.backends.base import Array, Floats, Ints, Router
from woodstar.runtime.backends.extensions.elementwise import Elementwise
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.layers.base import FeedForward
from woodstar.runtime.models.layers.convolution import ShortConvolution
from woodstar.runtime.models.layers.grouped import GroupedAttention
from woodstar.runtime.models.layers.mlp import Mixture
from woodstar.runtime.models.layers.rope import UNROTATED
from woodstar.runtime.models.step import Step, Tile
from woodstar.runtime.models.weights import Weights

_HEAD_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim")


def _convolution(config: Config, weights: Weights, columns: int, *roles: str) -> ShortConvolution:
    """Adds to each column its convolution. Each role has that many columns, side by side."""
    positions = config.count("conv_kernel_size", least=2)
    taps = np.vstack([weights.floats(f"{role}.weight", columns, positions) for role in roles])
    taps[:, -1] += 1
    return ShortConvolution(weights, roles[0], taps, silu=False)


def _sharpening(positions: Ints, floor: float, growth: float) -> Floats | None:
    """Past the floor, scores grow with the log of the length. Before it there is no factor."""
    lengths = (positions + 1) / floor
    if lengths.max() <= 1:
        return None
    return np.asarray(1 + growth * np.log(lengths.clip(1)), np.float32)[:, None, None]


class _Branch:
    """Convolves a layer's output over positions, and adds it to the residual."""

    def __init__(self, config: Config, weights: Weights, role: str) -> None:
        self._convolve = _convolution(config, weights, config.hidden, role)
        self._operations: Elementwise = weights.extension("elementwise")
        self.carried = self._convolve.carried

    def add(self, tile: Tile, output: Array) -> None:
        self._convolve(tile, output)
        self._operations.add(output, tile.x)


class RelativeAttention(GroupedAttention):
    """Nothing is rotated: each head of a row mixes a bank of biases, one for each distance."""

    def __init__(self, config: Config, weights: Weights, *, sliding: bool, ring: bool) -> None:
        if sliding:
            config = config.renamed({key: f"swa_{key}" for key in _HEAD_KEYS})
        heads, width = config.count("num_attention_heads"), config.count("head_dim")
        mixes = config.count("d_rel")
        extent = config.count("sliding_window_size" if sliding else "rel_extent")
        super().__init__(
            config,
            weights,
            UNROTATED,
            width=width,
            normed="by head",
            window=extent * sliding,
            ring=ring,
            extra=[weights.part("attn_r", heads * mixes, config.hidden)],
        )
        scaled = not sliding and "log_scaling_n_floor" in config
        self.floor = config.count("log_scaling_n_floor") if scaled else np.inf
        self.growth = config.number("log_scaling_alpha", above=-np.inf) if scaled else 0.0
        self.bank = weights.transposed("attn_rel_proj.weight", mixes, extent)
        keys = self.groups * width
        self.convolve = _convolution(config, weights, keys, "shortconv_k", "shortconv_v")
        self.branch = _Branch(config, weights, "shortconv_attn")
        self.elementwise = weights.extension("elementwise")
        self.carried = (self.convolve.carried, self.branch.carried, *self.carried)
        self.tile_floats += config.hidden + heads * (4 * mixes + extent)

    def __call__(self, tile: Tile) -> None:
        backend, rows, heads, width = tile.backend, len(tile.x), self.heads, self.width
        projected = backend.linear(tile.x, self.qkv, norm=self.norm)
        end = (heads + 2 * self.groups) * width
        self.convolve(tile, projected[:, heads * width : end])
        queries, keys, values = self.split(tile, projected[:, :end].reshape(rows, -1, width))
        mixes = backend.zeros(rows, heads, (projected.shape[1] - end) // heads)
        self.elementwise.add(projected[:, end:].reshape(mixes.shape), mixes)  # side by side
        factors = backend.derive(_sharpening, tile.placement.positions, self.floor, self.growth)
        if factors is not None:
            for x in queries, mixes:
                self.elementwise.multiply(x, backend.array(factors), out=x)
        bias = backend.linear(mixes.reshape(rows * heads, -1), self.bank).reshape(rows, heads, -1)
        mixed = self.cache.attend(tile, queries, keys, values, scale=1 / width, distance_bias=bias)
        self.branch.add(tile, backend.linear(mixed.reshape(rows, -1), self.output))

    def stored_rows(self, tile: Tile) -> dict[Plane, Array]:
        return {}  # The convolution makes each stored row depend on the rows before it.


class ConvolvedDense(FeedForward):
    def __init__(self, config: Config, weights: Weights, inner: int) -> None:
        hidden = config.hidden
        self.norm = weights.norm("ffn_norm", hidden, config.number("rms_norm_eps"))
        self.gate_up = weights.matrix("ffn_gate_up", 2 * inner, hidden)  # their rows alternate
        self.down = weights.matrix("ffn_down", hidden, inner)
        self.scale = weights.floats("ffn_scale.weight", 1).item()
        self.branch = _Branch(config, weights, "shortconv_mlp")
        self.carried = (self.branch.carried,)
        self.tile_floats = 4 * hidden + 7 * inner

    def __call__(self, step: Step) -> None:
        backend = step.backend
        for tile in step.tiles:
            pairs = backend.linear(tile.x, self.gate_up, norm=self.norm)
            inner = backend.swiglu(pairs, interleaved=True)
            self.branch.add(tile, backend.linear(inner, self.down, scale=self.scale))


class ConvolvedMixture(Mixture):
    """The router weighs shared experts along with the chosen ones.

    So they are paged like the others, numbered after them, and an infinite bias always picks them.
    """

    def __init__(self, config: Config, weights: Weights, inner: int) -> None:
        routed, shared = config.count("n_routed_experts"), config.count("n_shared_experts")
        if (top_k := config.count("num_experts_per_tok")) > routed:
            raise config.refuse("num_experts_per_tok", f"at most the {routed} experts")
        matrix = weights.resident().matrix(
            "ffn_gate_inp", routed + shared, config.hidden, exact=True
        )
        scale = config.number("route_scale") * weights.floats("exp_probs_scale.weight", 1).item()
        bias = np.pad(
            weights.floats("exp_probs_b.bias", routed), (0, shared), constant_values=np.inf
        )
        router = Router(matrix, top_k + shared, "sigmoid", True, scale, weights.array(bias))
        super().__init__(config, weights, router, experts=routed, inner=inner, paged_shared=shared)
        self.shape = replace(self.shape, interleaved=True)
        self.branch = _Branch(config, weights, "shortconv_mlp")
        self.carried = (self.branch.carried,)
        self.chunk_floats += config.hidden + 4 * shared

    def __call__(self, step: Step) -> None:
        output = step.backend.zeros(*step.x.shape)
        self.mix(step, step.x, output)
        for tile in step.tiles:
            self.branch.add(tile, output[tile.rows])
