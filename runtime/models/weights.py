"""A checkpoint's tensors, asked for by role and shape.

A family is built twice by the same code. With no backend nothing is read: tensors are checked and
counted, and each weight is None. So what `describe` accepts and sizes is exactly what is loaded.

A role is a tensor's name in GGUF, such as `attn_q.weight`; a family's table gives the others.
"""

import re
from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.dense import Ring
from woodstar.pager.system import PAGE
from woodstar.pager.tensors import BLOCKS, SCALES, Extent, Tensor
from woodstar.runtime.backends import FORMATS
from woodstar.runtime.backends.base import (
    Array,
    Backend,
    ExpertShape,
    Floats,
    Ints,
    Matrix,
    Norm,
    Precision,
    Stored,
)
from woodstar.runtime.checkpoint import Checkpoint
from woodstar.traces.errors import WoodstarError

# A role, with or without `.weight` or `.bias`, to its names in safetensors: the published first.
# "blk" gives what the names in a layer begin with.
Names: TypeAlias = Mapping[str, str | tuple[str, ...]]
ExpertExtents: TypeAlias = list[tuple[Extent, ...]]  # gate, up and down, then any scales

COMMON_NAMES: Names = {
    "blk": "model.layers.{}.",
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
_LAYER = re.compile(r"(?:blk|[\w.]*layers)\.(\d+)\.")
_INTEGERS = {"I32": np.int32, "I64": np.int64}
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
    pageable: dict[int, list[Extent]] = field(default_factory=dict)  # kept as stored, by layer


class Weights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: Mapping[str, Tensor],
        names: Names,
        precision: Precision,
        backend: Backend | None = None,
        on_read: Callable[[int], None] = lambda _: None,
        pooled_bytes: int = 0,
        ring: Ring | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.precision = precision
        self.tally = Tally()
        self.layer = -1
        self._norm_offset = 0.0
        self._tensors = tensors
        self._names = {
            role: (name,) if isinstance(name, str) else name
            for role, name in {**COMMON_NAMES, **names}.items()
        }
        self._backend = backend
        self._on_read = on_read
        self._ring = ring
        self._resident = False
        pool = np.empty(pooled_bytes + _LINE, np.uint8)
        self._pool = pool[-pool.ctypes.data % _LINE :]

    def of_layer(self, layer: int) -> "Weights":
        """The same weights, with roles looked up inside one layer."""
        scoped = copy(self)
        scoped.layer = layer
        return scoped

    def resident(self) -> "Weights":
        """The same weights, never paged: for those that are used outside their layer's turn."""
        pinned = copy(self)
        pinned._resident = True
        return pinned

    def with_norm_offset(self, offset: float) -> "Weights":
        """The same weights, with `offset` added to those of norms, which some store less one."""
        shifted = copy(self)
        shifted._norm_offset = offset
        return shifted

    def extension(self, name: str) -> Any:
        return self._backend and self._backend.extension(name)

    def __contains__(self, role: str) -> bool:
        return any(name in self._tensors for name in self._candidates(role))

    def _candidates(self, role: str) -> list[str]:
        if self.checkpoint.kind == "gguf":
            return [role if self.layer < 0 else f"blk.{self.layer}.{role}"]
        stem, _, suffix = role.rpartition(".")
        names, ending = (
            (self._names[role], "")
            if role in self._names
            else (self._names.get(stem, ()), f".{suffix}")
        )
        prefixes = [""] if self.layer < 0 else [p.format(self.layer) for p in self._names["blk"]]
        return [prefix + name + ending for prefix in prefixes for name in names]

    def _refuse(self, name: str, fault: str) -> WoodstarError:
        return WoodstarError(f"{self.checkpoint.name}: the tensor {name} {fault}")

    def _find(
        self, names: list[str], shape: tuple[int, ...] | None, formats: Collection[str] = FORMATS
    ) -> Tensor:
        name = next((name for name in names if name in self._tensors), None)
        if name is None:
            raise self._refuse(names[0], "is missing")
        tensor = self._tensors[name]
        if tensor.format not in formats:
            raise self._refuse(tensor.name, f"has the unsupported type {tensor.format}")
        if shape is not None and tensor.shape != shape:
            fault = f"has shape {list(tensor.shape)} where the config implies {list(shape)}"
            raise self._refuse(tensor.name, fault)
        if not tensor.shape or tensor.shape[-1] % BLOCKS[tensor.format][0]:
            raise self._refuse(tensor.name, f"has rows that are not whole {tensor.format} blocks")
        self.tally.names.add(name)
        if formats is FORMATS:
            self.tally.formats.add(tensor.format)
        return tensor

    def tensor(self, role: str, *shape: int) -> Tensor:
        """Where a tensor lies, unread. With no shape given, any is accepted."""
        return self._find(self._candidates(role), shape or None)

    def reserve(self, kept: int, transient: int = 0) -> None:
        """Count bytes that are kept, and bytes that are held for a moment beside them."""
        self.tally.kept_bytes += kept + _ALLOCATION_SLACK
        self.tally.transient_bytes = max(self.tally.transient_bytes, transient)

    def _bytes(self, tensor: Tensor) -> NDArray[np.uint8]:
        if self._backend is None:
            return np.empty(0, np.uint8)
        data = self.checkpoint.read(tensor)
        self._on_read(self.tally.kept_bytes)
        return data

    def _read(self, tensor: Tensor) -> Stored:
        scales = None if tensor.scales is None else self._bytes(tensor.scales)
        return Stored(tensor.format, tensor.shape, self._bytes(tensor), scales)

    def _keep(self, tensor: Tensor) -> Stored:
        scales = None if tensor.scales is None else self._kept_bytes(tensor.scales)
        return Stored(tensor.format, tensor.shape, self._kept_bytes(tensor), scales)

    def _kept_bytes(self, tensor: Tensor) -> NDArray[np.uint8]:
        length, start = tensor.extent.length, self.tally.pooled_bytes
        if self.layer >= 0 and length >= PAGE and not self._resident:
            self.tally.pageable.setdefault(self.layer, []).append(tensor.extent)
            if self._ring and self.layer in self._ring:
                self.reserve(length)
                return self._ring.place(self.layer, tensor.extent)
        if length >= _HUGE:
            self.reserve(length)
            return self._bytes(tensor)
        self.reserve(length, length)
        self.tally.pooled_bytes += length + -length % _LINE
        data = self._bytes(tensor)
        pooled = self._pool[start : start + len(data)]
        pooled[:] = data
        return pooled

    def floats(self, role: str, *shape: int) -> Floats:
        """On the host, to be reworked and given to `array`. With no backend they are zeros.

        The file may add axes of length 1, or leave them out.
        """
        tensor = self.tensor(role)
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            self.tensor(role, *shape)
        self.reserve(4 * prod(shape), tensor.extent.length + 4 * prod(shape))
        if self._backend is None:
            return np.zeros(shape, np.float32)
        return self._backend.dequantise(self._read(tensor)).reshape(shape)

    def integers(self, role: str, *shape: int) -> Ints:
        """A table, on the host. With no backend it is zeros."""
        tensor = self._find(self._candidates(role), shape, _INTEGERS)
        self.reserve(4 * prod(shape), 2 * tensor.extent.length)
        if self._backend is None:
            return np.zeros(shape, np.int32)
        values = self._bytes(tensor).view(_INTEGERS[tensor.format]).reshape(shape)
        return values.clip(-1, 2**31 - 1).astype(np.int32)  # what is out of range stays so

    def array(self, values: Floats) -> Array:
        return self._backend and self._backend.array(values)

    def vector(self, role: str, *shape: int) -> Array:
        return self.array(self.floats(role, *shape))

    def norm(self, role: str, width: int, eps: float, *, bias: bool = False) -> Norm:
        weight = self.array(self.floats(f"{role}.weight", width) + np.float32(self._norm_offset))
        return Norm(weight, eps, self.vector(f"{role}.bias", width) if bias else None)

    def part(self, role: str, *shape: int, bias: bool = False) -> Part:
        """A linear map. It has a bias if the file holds one; `bias` says that it must."""
        tensor = self.tensor(f"{role}.weight", *shape)
        biased = bias or f"{role}.bias" in self
        return Part(self._keep(tensor), self.floats(f"{role}.bias", shape[0]) if biased else None)

    def stack(self, *parts: Part, exact: bool = False) -> Matrix:
        """One matrix whose outputs are those of the parts, side by side."""
        bias = None
        if any(part.bias is not None for part in parts):
            zeros = (np.zeros(part.stored.shape[0], np.float32) for part in parts)
            bias = np.concatenate(
                [z if p.bias is None else p.bias for p, z in zip(parts, zeros, strict=True)]
            )
            self.reserve(bias.nbytes)
        if self._backend is None:
            return None
        offsets = None if bias is None else self._backend.array(bias)
        return self._backend.matrix(*(part.stored for part in parts), bias=offsets, exact=exact)

    def matrix(self, role: str, *shape: int, bias: bool = False, exact: bool = False) -> Matrix:
        return self.stack(self.part(role, *shape, bias=bias), exact=exact)

    def heads(self, role: str, heads: int, outputs: int, inputs: int) -> Matrix:
        """A matrix for each head, whether the file gives the heads an axis or stacks their rows."""
        shape = (heads, outputs, inputs)
        flat = len(self.tensor(f"{role}.weight").shape) == 2
        tensor = self.tensor(f"{role}.weight", *((heads * outputs, inputs) if flat else shape))
        if outputs % tensor.scaled_rows:
            return self.stack(Part(Stored("F32", shape, self._widened(tensor))))
        return self.stack(Part(replace(self._keep(tensor), shape=shape)))

    def _widened(self, tensor: Tensor) -> NDArray[np.uint8]:
        """As F32, for a matrix that must be cut across its blocks of scales."""
        self.reserve(4 * prod(tensor.shape), 2 * tensor.extent.length)
        if self._backend is None:
            return np.empty(0, np.uint8)
        return self._backend.dequantise(self._read(tensor)).reshape(-1).view(np.uint8)

    def split_heads(
        self, role: str, heads: int, first: int, second: int, inputs: int
    ) -> tuple[Matrix, Matrix]:
        """Cut each head's outputs in two: [heads, inputs, first] and [heads, second, inputs].

        The first half is transposed. That would cut across quantised blocks, so those become F32.
        """
        tensor = self.tensor(f"{role}.weight", heads * (first + second), inputs)
        if tensor.scales:
            return self._split_scaled_heads(tensor, heads, first)
        quantised = BLOCKS[tensor.format][0] > 1
        format = "F32" if quantised else tensor.format
        size = BLOCKS[format][1]
        self.reserve(heads * first * inputs * size, tensor.extent.length + 4 * first * inputs)
        self.reserve(tensor.extent.length * second // (first + second))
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

    def _split_scaled_heads(self, tensor: Tensor, heads: int, first: int) -> tuple[Matrix, Matrix]:
        """Square blocks turn with their scales. If the cut crosses blocks, both halves are F32."""
        (_, rows, columns), (outputs, inputs) = SCALES[tensor.format], tensor.shape
        whole = rows == columns and not any(n % rows for n in (first, outputs // heads, inputs))
        stored = self._read(tensor) if whole else Stored("F32", tensor.shape, self._widened(tensor))
        self.reserve(tensor.size if whole else 0, 4 * outputs * inputs)
        if self._backend is None:
            return None, None

        def cut(data: NDArray[np.uint8], block: int) -> list[NDArray[np.uint8]]:
            items = data.reshape(heads, outputs // heads // block, inputs // block, -1)
            left, right = np.split(items, [first // block], axis=1)
            return [left.swapaxes(1, 2).flatten(), right.flatten()]

        shapes = (heads, inputs, first), (heads, outputs // heads - first, inputs)
        scales = [None, None] if stored.scales is None else cut(stored.scales, rows)
        left, right = map(Stored, [stored.format] * 2, shapes, cut(stored.data, 1), scales)
        return self._backend.matrix(left), self._backend.matrix(right)

    def experts(self, count: int, hidden: int, inner: int) -> ExpertShape:
        """Note where this layer's routed experts lie, for the pager. None is read."""
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        if "ffn_gate_up_exps.weight" in self:
            fused = self.tensor("ffn_gate_up_exps.weight", count, 2 * inner, hidden)
            if inner % fused.item(0).scaled_rows:
                raise self._refuse(fused.name, "has scales that span its gate and up halves")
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
        self.tally.experts[self.layer] = [
            (*(t.extent for t in triple), *(t.scales.extent for t in triple if t.scales))
            for triple in triples
        ]
        gate, up, down = triples[0]
        return ExpertShape(hidden, inner, (gate.format, up.format, down.format))

    def _each_expert(self, role: str, count: int, shape: tuple[int, int]) -> list[Tensor]:
        gguf = self.checkpoint.kind == "gguf"  # where only Mixtral's first files list experts apart
        patterns = self._candidates(f"ffn_{role}.{{}}.weight" if gguf else f"{role}_exp.weight")
        if patterns and (not gguf or f"ffn_{role}.0.weight" in self):
            return [self._find([p.format(e) for p in patterns], shape) for e in range(count)]
        whole = f"ffn_{role}_exps.weight"
        names = self._candidates(whole) or self._candidates("ffn_gate_up_exps.weight")
        return list(map(self._find(names, (count, *shape)).item, range(count)))

    def ignore(self, *roles: str) -> None:
        """Accept these tensors' weights and biases, if the file has them, without using them."""
        for role in roles:
            self.tally.names.update(self._candidates(f"{role}.weight"))
            self.tally.names.update(self._candidates(f"{role}.bias"))

    def refuse_unused(self, layers: int, ignored: tuple[str, ...]) -> None:
        """A tensor that no layer asked for is arithmetic that would be silently left out."""
        for name in sorted(self._tensors.keys() - self.tally.names):
            layer = _LAYER.match(name)
            predicts_ahead = layer is not None and int(layer[1]) >= layers
            derived = name.endswith("rotary_emb.inv_freq")
            if not (predicts_ahead or derived or name.startswith(ignored)):
                raise self._refuse(name, "has no place in this architecture")
