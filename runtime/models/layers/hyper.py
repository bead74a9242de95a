"""Hyper-connections: the residual is several streams side by side, [rows, streams * hidden].

A layer reads a gated sum of them. Its output is added to each, after they have been mixed.
"""

from collections.abc import Callable

import numpy as np

from woodstar.runtime.backends.base import Array, Backend, Gate, Ints, Router
from woodstar.runtime.backends.extensions.hyper import MAX_STREAMS, Gating, Hyper
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.decoder import Block, Decoder
from woodstar.runtime.models.layers.mlp import Mixture
from woodstar.runtime.models.step import Step
from woodstar.runtime.models.weights import Weights

_STRIP = 32  # the kernels read a matrix in place if it has this many outputs


class Connection:
    """One layer's gates. The last, before the output matrix, does not write."""

    def __init__(self, config: Config, weights: Weights, role: str, *, writes: bool = True) -> None:
        hidden, streams = config.hidden, config.count("hc_mult")
        if streams > MAX_STREAMS:
            raise config.refuse("hc_mult", f"at most {MAX_STREAMS}")
        gates = streams * (streams + 2 if writes else 1)
        self.streams, self.outputs = streams, max(gates, _STRIP)
        self.operations: Hyper = weights.extension("hyper")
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

    def read(self, backend: Backend, x: Array) -> tuple[Array, Array]:
        """The layer's input, and the gates that `write` takes."""
        streams = x.reshape(len(x), self.streams, -1)
        projected = backend.empty(len(x), self.streams, self.outputs)
        backend.linear_heads(streams, self.matrix, projected)
        return self.operations.gather(streams, projected, self.gating)

    def write(self, x: Array, output: Array, gates: Array) -> None:
        self.operations.scatter(x.reshape(len(x), self.streams, -1), output, gates)


class HyperMixture(Mixture):
    """With `hashed`, a table gives each token's experts, and the router only weighs them."""

    def __init__(
        self, config: Config, weights: Weights, router: Router, gate: Gate, *, hashed: bool
    ) -> None:
        experts, inner = config.count("n_routed_experts"), config.count("moe_intermediate_size")
        super().__init__(config, weights, router, experts=experts, inner=inner, shared=1, gate=gate)
        self.connection = Connection(config, weights, "hc_ffn")
        self.chunk_floats += 2 * self.connection.row_floats  # its own, and a prediction's
        self.hashed, self.table = hashed, None
        if hashed:
            shape = weights.of_layer(-1).tensor("token_embd.weight").shape[0], router.top_k
            self.table = weights.integers("ffn_gate_tid2eid.weight", *shape)
            if not 0 <= self.table.min() <= self.table.max() < experts:
                wanted = f"above every expert in the routing table of layer {self.layer}"
                raise config.refuse("n_routed_experts", wanted)

    def __call__(self, step: Step) -> None:
        x, gates = self.connection.read(step.backend, step.x)
        ids = step.batch.ids if step.rows is None else step.batch.ids[step.rows]
        output = step.backend.zeros(*x.shape)
        self.mix(step, x, output, self._given(step.backend, ids))
        self.connection.write(step.x, output, gates)

    def predict(self, step: Step) -> None:
        backend, ids, x = step.backend, step.batch.ids, step.x
        if self.last and step.has_unwanted:
            ids, x = ids[step.batch.wanted], x[step.batch.wanted]
        if not len(ids):
            return
        if (experts := self._given(backend, ids)) is None:
            x = backend.norm(self.connection.read(backend, x)[0], self.norm)
            experts = backend.route(x, self.router).experts
        step.experts.lookahead(self.layer, experts)

    def _given(self, backend: Backend, ids: Ints) -> Ints | None:
        return None if self.table is None else backend.derive(self.table.__getitem__, ids)


class HyperDecoder(Decoder):
    def __init__(self, config: Config, weights: Weights, block: Callable[[Weights], Block]) -> None:
        super().__init__(config, weights, block)
        self.connection = Connection(config, weights, "output_hc", writes=False)
        self.streams = self.connection.streams

    def logits(self, backend: Backend, x: Array) -> Array:
        return super().logits(backend, self.connection.read(backend, x)[0])
