"""Reads the tensors that a family asks for, and hands them to the backend.

A family is built twice by the same code. With no backend nothing is read: tensors are checked and
counted, and each weight is None. So what `describe` accepts and sizes is exactly what is loaded.
"""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.dense import Ring
from woodstar.pager.tensors import BLOCKS, SCALES, Tensor
from woodstar.runtime.backends.base import (
    Array,
    Backend,
    Floats,
    Ints,
    Matrix,
    Norm,
    Precision,
    Stored,
)
from woodstar.runtime.checkpoint import Checkpoint
from woodstar.runtime.models.catalogue import Catalogue
from woodstar.traces.system import PAGE

# A role, with or without `.weight` or `.bias`, to its names in safetensors: the published first.
# "blk" gives what the names in a layer begin with.
Names: TypeAlias = Mapping[str, str | tuple[str, ...]]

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
    "nextn.eh_proj": "eh_proj",
    "rope_freqs.weight": "self_attn.rotary_emb.inv_freq",
}
MLP_NAMES: Names = {  # as most of transformers' families have them
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "gate_exp": "mlp.experts.{}.gate_proj",
    "up_exp": "mlp.experts.{}.up_proj",
    "down_exp": "mlp.experts.{}.down_proj",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
}
_INTEGERS = {"I32": np.int32, "I64": np.int64}
_ALLOCATION_SLACK = 8192  # a partly used page at each end of a buffer
_HUGE = 2**22  # NumPy asks for huge pages from this size up, and weights stream faster from them
_LINE = 64


@dataclass(frozen=True)
class Part:
    """One linear map, which may be stacked into several matrices at no cost."""

    stored: Stored
    bias: Floats | None = None


class Weights(Catalogue):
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
        super().__init__(checkpoint, tensors, {**COMMON_NAMES, **names})
        self.precision = precision
        self._norm_offset = 0.0
        self._backend = backend
        self._on_read = on_read
        self._ring = ring
        self._resident = False
        pool = np.empty(pooled_bytes + _LINE, np.uint8)
        self._pool = pool[-pool.ctypes.data % _LINE :]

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
        self.tally.extensions.add(name)
        return self._backend and self._backend.extension(name)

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
        biased = bias or (len(shape) == 2 and role != "token_embd" and f"{role}.bias" in self)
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

    def transposed(self, role: str, inputs: int, outputs: int) -> Matrix:
        """An exact matrix, held as F32, from a small one that the file stores by input."""
        values = self.floats(role, inputs, outputs)
        self.reserve(0, 2 * values.nbytes)
        if self._backend is None:
            return None
        turned = Stored("F32", (outputs, inputs), values.T.flatten().view(np.uint8))
        return self._backend.matrix(turned, exact=True)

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
        self.reserve(4 * prod(tensor.shape), 10 * prod(tensor.shape))  # scales are spread out too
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
