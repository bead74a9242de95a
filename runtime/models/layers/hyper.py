"""Hyper-connections: the residual is several streams side by side, [rows, streams * hidden].

A layer reads a gated sum of them. Its output is added to each, after they have been mixed.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from woodstar.kv.layout import Plane
from woodstar.runtime.backends.base import Array, Backend, Floats, Gate, Ints, Router
from woodstar.runtime.backends.extensions.elementwise import Elementwise
from woodstar.runtime.backends.extensions.hyper import MAX_STREAMS, Gating, Hyper
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.decoder import Block, Decoder
from woodstar.runtime.models.layers.base import Attention, Mixer
from woodstar.runtime.models.layers.mlp import Dense, Mixture
from woodstar.runtime.models.step import Step, Tile
from woodstar.runtime.models.tensor_index import Names
from woodstar.runtime.models.weights import Weights

PARTS = ("fn", "base", "scale")
NAMES: Names = {
    f"hc_{role}_{part}.weight": (f"hc_{role}_{part}", f"{role}_hc.{part}")
    for role in ("attn", "ffn")
    for part in PARTS
}
GGUF_KEYS = {
    "hc_eps": "hyper_connection.epsilon",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
}
MATRICES = ("hc_attn_fn", "hc_ffn_fn")  # They are small and make gates, so `convert` keeps F32.
DEFAULTS = {"hc_eps": 1e-6, "hc_mult": 4, "hc_sinkhorn_iters": 20}
_STRIP = 32  # the kernels read a matrix in place if it has this many outputs


class Residual:
    """The residual's shape, and the operations on it."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.hidden, self.count = config.hidden, config.count("hc_mult", most=MAX_STREAMS)
        self.operations: Hyper = weights.extension("hyper")

    def split(self, x: Array) -> Array:
        """A view [rows, streams, hidden]."""
        return x[:, : self.count * self.hidden].reshape(len(x), self.count, self.hidden)

    def handed_on(self, x: Array) -> Array:
        """The columns after the streams, where a `LaggingConnection` leaves gates."""
        return x[:, self.count * self.hidden :][:, : self.count]


class Connection(Residual):
    """One layer's gates. The last, before the output matrix, does not write."""

    def __init__(self, config: Config, weights: Weights, role: str, *, writes: bool = True) -> None:
        super().__init__(config, weights)
        hidden, streams = self.hidden, self.count
        gates = streams * (streams + 2 if writes else 1)
        self.outputs = max(gates, _STRIP)
        self.gating = Gating(
            weights.vector(f"{role}_scale.weight", 3 if writes else 1),
            weights.vector(f"{role}_base.weight", gates),
            config.number("rms_norm_eps"),
            config.number("hc_eps"),
            config.count("hc_sinkhorn_iters"),
        )
        # A matrix for each stream, so that threads share the work of so few outputs.
        whole = weights.floats(f"{role}_fn.weight", gates, streams * hidden)
        split = np.zeros((streams, self.outputs, hidden), np.float32)
        split[:, :gates] = whole.reshape(gates, streams, hidden).swapaxes(0, 1)
        weights.reserve(split.nbytes - whole.nbytes, whole.nbytes)
        self.matrix = weights.exact(split)
        self.row_floats = 2 * hidden + (streams + 1) * self.outputs  # with the layer's output

    def gates(self, backend: Backend, x: Array) -> Array:
        projected = backend.empty(len(x), self.count, self.outputs)
        backend.linear_heads(self.split(x), self.matrix, projected)
        return self.operations.gates(self.split(x), projected, self.gating)

    def read(self, x: Array, gates: Array) -> Array:
        return self.operations.gather(self.split(x), gates[:, : self.count])

    def write(self, backend: Backend, x: Array, output: Array, gates: Array) -> None:
        self.operations.scatter(self.split(x), output, gates)

    def around(self, backend: Backend, x: Array, layer: Callable[[Array, Array], None]) -> None:
        """Run a layer, which is given its input and an array to add its output to."""
        gates, output = self.gates(backend, x), backend.zeros(len(x), self.hidden)
        layer(self.read(x, gates), output)
        self.write(backend, x, output, gates)


class LaggingConnection(Connection):
    """It reads by the gates of the layer before, and hands its own on to the next."""

    def __init__(self, config: Config, weights: Weights, role: str) -> None:
        super().__init__(config, weights, role)
        self._elementwise: Elementwise = weights.extension("elementwise")

    def read(self, x: Array, gates: Array) -> Array:
        return super().read(x, self.handed_on(x))

    def write(self, backend: Backend, x: Array, output: Array, gates: Array) -> None:
        super().write(backend, x, output, gates)
        backend.clear(self.handed_on(x))
        self._elementwise.add(gates[:, : self.count], self.handed_on(x))


class HyperAttention(Attention):
    def __init__(self, connection: Connection, inner: Mixer) -> None:
        self.connection, self.inner = connection, inner
        self.planes, self.carried, self.kept_floats = inner.planes, inner.carried, inner.kept_floats
        self.tile_floats = inner.tile_floats + connection.row_floats

    def __call__(self, tile: Tile) -> None:
        streams = tile.x

        def mix(x: Array, add_to: Array) -> None:
            tile.x = x  # The tile itself is lent, since it keeps selections for later layers.
            self.inner.mix(tile, add_to)
            tile.x = streams

        self.connection.around(tile.backend, streams, mix)

    def stored_rows(self, tile: Tile) -> dict[Plane, Array]:
        x = self.connection.read(tile.x, self.connection.gates(tile.backend, tile.x))
        return self.inner.stored_rows(replace(tile, x=x))


class HyperDense(Dense):
    def __init__(
        self, config: Config, weights: Weights, connection: Connection, gate: Gate
    ) -> None:
        super().__init__(config, weights, gate=gate)
        self.connection = connection
        self.tile_floats += connection.row_floats

    def __call__(self, step: Step) -> None:
        def mlp(x: Array, add_to: Array) -> None:
            self.mlp(step.backend, x, add_to, self.norm)

        for tile in step.tiles:
            self.connection.around(step.backend, tile.x, mlp)


class HyperMixture(Mixture):
    """With `hashed`, a table gives each token's experts, and the router only weighs them."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        connection: Connection,
        router: Router,
        gate: Gate,
        *,
        hashed: bool = False,
    ) -> None:
        experts, inner = config.count("n_routed_experts"), config.count("moe_intermediate_size")
        shared = config.count("n_shared_experts", 1)
        super().__init__(
            config, weights, router, experts=experts, inner=inner, shared=shared, gate=gate
        )
        self.connection = connection
        self.chunk_floats += 2 * connection.row_floats  # its own, and a prediction's
        self.hashed, self.table = hashed, None
        if hashed:
            shape = weights.of_layer(-1).tensor("token_embd.weight").shape[0], router.top_k
            self.table = weights.integers("ffn_gate_tid2eid.weight", *shape)
            if not 0 <= self.table.min() <= self.table.max() < experts:
                wanted = f"above every expert in the routing table of layer {self.layer}"
                raise config.refuse("n_routed_experts", wanted)

    def __call__(self, step: Step) -> None:
        ids = step.batch.ids if step.rows is None else step.batch.ids[step.rows]
        given = None if self.table is None else step.backend.derive(self.table.__getitem__, ids)
        self.connection.around(step.backend, step.x, lambda x, to: self.mix(step, x, to, given))

    def predict(self, step: Step) -> None:
        if self.table is None:
            super().predict(step)
        elif len(ids := self.own_rows(step, step.batch.ids)):
            step.experts.lookahead(self.layer, step.backend.derive(self.table.__getitem__, ids))

    def router_input(self, backend: Backend, x: Array) -> Array:
        x = self.connection.read(x, self.connection.gates(backend, x))
        return super().router_input(backend, x)


class HyperDecoder(Decoder):
    """The output matrix reads the mean of the streams."""

    def __init__(self, config: Config, weights: Weights, block: Callable[[Weights], Block]) -> None:
        super().__init__(config, weights, block)
        self.residual = Residual(config, weights)
        self.streams = self.residual.count
        self._evenly = weights.array(np.full((1, self.streams), 1 / self.streams, np.float32))

    def logits(self, backend: Backend, x: Array) -> Array:
        x = self.residual.operations.gather(self.residual.split(x), self._last_gates(backend, x))
        return super().logits(backend, x)

    def _last_gates(self, backend: Backend, x: Array) -> Array:
        return self._evenly


class GatedDecoder(HyperDecoder):
    """The output matrix has gates of its own."""

    def __init__(self, config: Config, weights: Weights, block: Callable[[Weights], Block]) -> None:
        super().__init__(config, weights, block)
        self.connection = Connection(config, weights, "output_hc", writes=False)

    def _last_gates(self, backend: Backend, x: Array) -> Array:
        return self.connection.gates(backend, x)


@lru_cache(1)  # It must outlive a recording.
def _first_stream(rows: int) -> Floats:
    """Gates that read it alone. There are enough to keep rows whole cache lines."""
    return np.eye(1, MAX_STREAMS, dtype=np.float32).repeat(rows, axis=0)


class LaggingDecoder(HyperDecoder):
    """The first layer reads the first stream, and the output matrix by the last layer's gates."""

    def embed(self, backend: Backend, ids: Ints, given: Mapping[int, Floats]) -> Array:
        streams = super().embed(backend, ids, given)
        x = backend.empty(len(ids), (width := streams.shape[1]) + MAX_STREAMS)
        backend.copy(streams, x[:, :width])
        backend.copy(backend.array(_first_stream(len(ids))), x[:, width:])
        return x

    def _last_gates(self, backend: Backend, x: Array) -> Array:
        return self.residual.handed_on(x)
