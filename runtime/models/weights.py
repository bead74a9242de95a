"""A checkpoint's tensors, asked for by role and shape.

A family is built twice by the same code. With no backend nothing is read: tensors are checked and
counted, and each weight is None. So what `describe` accepts and sizes is exactly what is loaded.

A role is a tensor's name in GGUF, such as `attn_q.weight`; a family's table gives the others.
"""

import re
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from woodstar.pager.tensors import BLOCKS, Extent, Tensor
from woodstar.runtime.backends import FORMATS
from woodstar.runtime.backends.base import Array, Backend, ExpertShape, Floats, Matrix, Norm, Stored
from woodstar.runtime.checkpoint import Checkpoint
from woodstar.traces.errors import WoodstarError

# A role, with or without `.weight` or `.bias`, to its names in safetensors: the published first.
Names: TypeAlias = Mapping[str, str | tuple[str, ...]]
ExpertExtents: TypeAlias = list[tuple[Extent, Extent, Extent]]

COMMON_NAMES: Names = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
_LAYER = re.compile(r"(?:blk|model\.layers)\.(\d+)\.")
_ALLOCATION_SLACK = 8192  # a partly used page at each end of a buffer
_HUGE = 2**22  # NumPy asks for huge pages from this size up, and weights stream faster from them
_LINE = 64


@dataclass(frozen=True)
class Part:
    """One linear map, which may be stacked into several matrices at no cost."""

    stored: Stored
    bias: Floats | None = None


@dataclass
class Tally:
    """What the weights that were asked for add up to."""

    names: set[str] = field(default_factory=set)
    formats: set[str] = field(default_factory=lambda: {"F32"})
    kept_bytes: int = 0
    pooled_bytes: int = 0  # the share of those in small matrices, which lie in one buffer
    transient_bytes: int = 0  # the most that loading holds for a moment beside what it keeps
    experts: dict[int, ExpertExtents] = field(default_factory=dict)


class Weights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        names: Names,
        backend: Backend | None = None,
        on_read: Callable[[int], None] = lambda _: None,
        pooled_bytes: int = 0,
    ) -> None:
        self.checkpoint = checkpoint
        self.tally = Tally()
        self.layer = -1
        self._names = {**COMMON_NAMES, **names}
        self._backend = backend
        self._on_read = on_read
        pool = np.empty(pooled_bytes + _LINE, np.uint8)
        self._pool = pool[-pool.ctypes.data % _LINE :]

    def of_layer(self, layer: int) -> "Weights":
        """The same weights, with roles looked up inside one layer."""
        scoped = copy(self)
        scoped.layer = layer
        return scoped

    def __contains__(self, role: str) -> bool:
        return any(name in self.checkpoint.tensors for name in self._candidates(role))

    def _candidates(self, role: str) -> list[str]:
        if self.checkpoint.kind == "gguf":
            return [role if self.layer < 0 else f"blk.{self.layer}.{role}"]
        stem, _, suffix = role.rpartition(".")
        names, ending = (
            (self._names[role], "")
            if role in self._names
            else (self._names.get(stem, ()), f".{suffix}")
        )
        prefix = "" if self.layer < 0 else f"model.layers.{self.layer}."
        return [prefix + name + ending for name in ([names] if isinstance(names, str) else names)]

    def _refuse(self, name: str, fault: str) -> WoodstarError:
        return WoodstarError(f"{self.checkpoint.name}: the tensor {name} {fault}")

    def _find(self, names: list[str], shape: tuple[int, ...] | None) -> Tensor:
        tensor = next(filter(None, map(self.checkpoint.tensors.get, names)), None)
        if tensor is None:
            raise self._refuse(names[0], "is missing")
        if tensor.format not in FORMATS:
            raise self._refuse(tensor.name, f"has the unsupported type {tensor.format}")
        if shape is not None and tensor.shape != shape:
            fault = f"has shape {list(tensor.shape)} where the config implies {list(shape)}"
            raise self._refuse(tensor.name, fault)
        if not tensor.shape or tensor.shape[-1] % BLOCKS[tensor.format][0]:
            raise self._refuse(tensor.name, f"has rows that are not whole {tensor.format} blocks")
        self.tally.names.add(tensor.name)
        self.tally.formats.add(tensor.format)
        return tensor

    def tensor(self, role: str, *shape: int) -> Tensor:
        """Where a tensor lies, unread. With no shape given, any is accepted."""
        return self._find(self._candidates(role), shape or None)

    def _reserve(self, kept: int, transient: int = 0) -> None:
        self.tally.kept_bytes += kept + _ALLOCATION_SLACK
        self.tally.transient_bytes = max(self.tally.transient_bytes, transient)

    def _read(self, tensor: Tensor) -> Stored:
        if self._backend is None:
            return Stored(tensor.format, tensor.shape, np.empty(0, np.uint8))
        data = self.checkpoint.read(tensor)
        self._on_read(self.tally.kept_bytes)
        return Stored(tensor.format, tensor.shape, data)

    def _keep(self, tensor: Tensor) -> Stored:
        length, start = tensor.extent.length, self.tally.pooled_bytes
        if length >= _HUGE:
            self._reserve(length)
            return self._read(tensor)
        self._reserve(length, length)
        self.tally.pooled_bytes += length + -length % _LINE
        data = self._read(tensor).data
        pooled = self._pool[start : start + len(data)]
        pooled[:] = data
        return Stored(tensor.format, tensor.shape, pooled)

    def _floats(self, role: str, width: int) -> Floats:
        tensor = self.tensor(role, width)
        self._reserve(4 * width, tensor.extent.length)
        if self._backend is None:
            return np.zeros(width, np.float32)
        return self._backend.dequantise(self._read(tensor))

    def vector(self, role: str, width: int) -> Array:
        values = self._floats(role, width)
        return self._backend and self._backend.array(values)

    def norm(self, role: str, width: int, eps: float, *, bias: bool = False) -> Norm:
        weight = self.vector(f"{role}.weight", width)
        return Norm(weight, eps, self.vector(f"{role}.bias", width) if bias else None)

    def part(self, role: str, *shape: int, bias: bool = False) -> Part:
        """A linear map. It has a bias if the file holds one; `bias` says that it must."""
        tensor = self.tensor(f"{role}.weight", *shape)
        biased = bias or f"{role}.bias" in self
        return Part(self._keep(tensor), self._floats(f"{role}.bias", shape[0]) if biased else None)

    def stack(self, *parts: Part, exact: bool = False) -> Matrix:
        """One matrix whose outputs are those of the parts, side by side."""
        bias = None
        if any(part.bias is not None for part in parts):
            zeros = (np.zeros(part.stored.shape[0], np.float32) for part in parts)
            bias = np.concatenate(
                [z if p.bias is None else p.bias for p, z in zip(parts, zeros, strict=True)]
            )
            self._reserve(bias.nbytes)
        if self._backend is None:
            return None
        offsets = None if bias is None else self._backend.array(bias)
        return self._backend.matrix(*(part.stored for part in parts), bias=offsets, exact=exact)

    def matrix(self, role: str, *shape: int, bias: bool = False, exact: bool = False) -> Matrix:
        return self.stack(self.part(role, *shape, bias=bias), exact=exact)

    def split_heads(
        self, role: str, heads: int, first: int, second: int, inputs: int
    ) -> tuple[Matrix, Matrix]:
        """Cut each head's outputs in two: [heads, inputs, first] and [heads, second, inputs].

        The first half is transposed. That would cut across quantised blocks, so those become F32.
        """
        tensor = self.tensor(f"{role}.weight", heads * (first + second), inputs)
        quantised = BLOCKS[tensor.format][0] > 1
        format = "F32" if quantised else tensor.format
        size = BLOCKS[format][1]
        self._reserve(heads * first * inputs * size, tensor.extent.length + 4 * first * inputs)
        self._reserve(tensor.extent.length * second // (first + second))
        if self._backend is None:
            return None, None
        rows = self._read(tensor).data.reshape(heads, first + second, -1)
        turned = np.empty((heads, inputs, first), f"u{size}")
        for head in range(heads):
            left = Stored(tensor.format, (first, inputs), rows[head, :first].reshape(-1))
            values = self._backend.dequantise(left) if quantised else left.data
            turned[head] = values.view(turned.dtype).reshape(first, inputs).T
        right = rows[:, first:].flatten()
        return (
            self._backend.matrix(Stored(format, turned.shape, turned.reshape(-1).view(np.uint8))),
            self._backend.matrix(Stored(tensor.format, (heads, second, inputs), right)),
        )

    def experts(self, count: int, hidden: int, inner: int) -> ExpertShape:
        """Note where this layer's routed experts lie, for the pager. None is read."""
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        if "ffn_gate_up_exps.weight" in self:
            fused = self.tensor("ffn_gate_up_exps.weight", count, 2 * inner, hidden)
            down = self.tensor("ffn_down_exps.weight", count, hidden, inner)
            columns = [
                [fused.item(expert).rows(0, inner) for expert in range(count)],
                [fused.item(expert).rows(inner, 2 * inner) for expert in range(count)],
                [down.item(expert) for expert in range(count)],
            ]
        else:
            columns = [self._each_expert(role, count, shape) for role, shape in shapes.items()]
        for column in columns:
            if odd := next((t for t in column if t.format != column[0].format), None):
                fault = f"is {odd.format} while the layer's first expert is {column[0].format}"
                raise self._refuse(odd.name, fault)
        triples = list(zip(*columns, strict=True))
        self.tally.experts[self.layer] = [(g.extent, u.extent, d.extent) for g, u, d in triples]
        gate, up, down = triples[0]
        return ExpertShape(hidden, inner, (gate.format, up.format, down.format))

    def _each_expert(self, role: str, count: int, shape: tuple[int, int]) -> list[Tensor]:
        patterns = [] if self.checkpoint.kind == "gguf" else self._candidates(f"{role}_exp.weight")
        if patterns:
            return [self._find([p.format(e) for p in patterns], shape) for e in range(count)]
        whole = f"ffn_{role}_exps.weight"
        names = self._candidates(whole) or self._candidates("ffn_gate_up_exps.weight")
        return list(map(self._find(names, (count, *shape)).item, range(count)))

    def ignore(self, *roles: str) -> None:
        """Accept these tensors' weights and biases, if the file has them, without using them."""
        for role in roles:
            self.tally.names.update(self._candidates(f"{role}.weight"))
            self.tally.names.update(self._candidates(f"{role}.bias"))

    def refuse_unused(self, layers: int) -> None:
        """A tensor that no layer asked for is arithmetic that would be silently left out."""
        for name in sorted(self.checkpoint.tensors.keys() - self.tally.names):
            layer = _LAYER.match(name)
            predicts_ahead = layer is not None and int(layer[1]) >= layers
            if not predicts_ahead and not name.endswith("rotary_emb.inv_freq"):
                raise self._refuse(name, "has no place in this architecture")
