"""Describes the weights that a family asks for: each is found, checked and counted, and none read.

A family is built once on `Weights`, where host arrays are zeros and a backend's are None, and then
on `loader.Loader`, which fills them. So `describe` accepts and sizes exactly what is loaded.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np

from woodstar.pager.formats.tensors import BLOCKS, SCALES, Tensor
from woodstar.pager.rows import Bytes, RowReader, RowTable
from woodstar.runtime.backends.base import Array, Floats, Ints, Matrix, Norm, Precision, Stored, T
from woodstar.runtime.checkpoint import Checkpoint
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.tensor_index import Names, TensorIndex, spans
from woodstar.traces.system import OS_PAGE

INTEGERS = {"I32": np.int32, "I64": np.int64}
HUGE = 2**22  # NumPy asks for huge pages from this size up, and weights stream faster from them.
CACHE_LINE = 64
_ALLOCATION_SLACK = 8192  # a partly used page at each end of a buffer


@dataclass(frozen=True)
class Part:
    """One linear map, which may be stacked into several matrices at no cost."""

    stored: Stored
    bias: Floats | None = None

    @property
    def outputs(self) -> int:
        return self.stored.shape[0]

    def rows(self, start: int, stop: int) -> "Part":
        """Some of its outputs. Its format must have no scales that lie apart."""
        whole, row_bytes = self.stored, len(self.stored.data) // self.outputs
        data = whole.data[start * row_bytes : stop * row_bytes]
        stored = replace(whole, shape=(stop - start, *whole.shape[1:]), data=data)
        return Part(stored, None if self.bias is None else self.bias[start:stop])


class Weights(TensorIndex):
    def __init__(
        self,
        config: Config,
        tensors: Mapping[str, Tensor],
        names: Names,
        precision: Precision = "fast",
    ) -> None:
        super().__init__(config, tensors, names)
        self.precision = precision
        self._norm_offset = 0.0
        self._resident = False

    def resident(self) -> Self:
        """The same weights, never paged: for those that are used outside their layer's turn."""
        pinned = copy(self)
        pinned._resident = True
        return pinned

    def with_norm_offset(self, offset: float) -> Self:
        """For a family whose safetensors hold the weights of norms less `offset`. GGUFs do not."""
        shifted = copy(self)
        shifted._norm_offset = 0 if self.config.gguf else offset
        return shifted

    def reserve(self, kept: int, transient: int = 0) -> None:
        """Count bytes that are kept, and bytes that are held for a moment beside them."""
        self.tally.kept_bytes += kept + _ALLOCATION_SLACK
        self.tally.transient_bytes = max(self.tally.transient_bytes, transient)

    def floats(self, role: str, *shape: int) -> Floats:
        """On the host, to be reworked and given to `array`. Axes of length 1 may differ."""
        held = self.shape(role)
        alike = held and [n for n in held if n != 1] == [n for n in shape if n != 1]
        tensor = self.tensor(role, *(held if alike else shape))
        self.reserve(4 * prod(shape), tensor.extent.length + 4 * prod(shape))
        return self._dequantise(tensor).reshape(shape)

    def integers(self, role: str, *shape: int) -> Ints:
        """A table, on the host."""
        tensor = self.tensor(role, *shape, formats=INTEGERS)
        self.reserve(4 * prod(shape), 2 * tensor.extent.length)
        return self._integers(tensor)

    def vector(self, role: str, *shape: int) -> Array:
        return self.array(self.floats(role, *shape))

    def norm(self, role: str, width: int, eps: float, *, bias: bool = False) -> Norm:
        weight = self.array(self.floats(f"{role}.weight", width) + np.float32(self._norm_offset))
        return Norm(weight, eps, self.vector(f"{role}.bias", width) if bias else None)

    def unweighted_norm(self, *shape: int, eps: float) -> Norm:
        self.reserve(4 * prod(shape))
        return Norm(self.array(np.ones(shape, np.float32)), eps)

    def part(self, role: str, *shape: int, bias: bool = False) -> Part:
        """A linear map. It has a bias if the file holds one; `bias` says that it must."""
        tensor = self.tensor(f"{role}.weight", *shape)
        biased = bias or (role != "token_embd" and f"{role}.bias" in self)
        return Part(self._keep(tensor), self.floats(f"{role}.bias", shape[0]) if biased else None)

    def stack(self, *parts: Part, exact: bool = False) -> Matrix:
        """One matrix whose outputs are those of the parts, side by side."""
        bias = None
        if any(part.bias is not None for part in parts):
            biases = [np.zeros(p.outputs, np.float32) if p.bias is None else p.bias for p in parts]
            self.reserve(sum(each.nbytes for each in biases))
            bias = self.array(np.concatenate(biases))
        return self._matrix(*(part.stored for part in parts), bias=bias, exact=exact)

    def stack_groups(self, *groups: Sequence[Part]) -> tuple[Matrix, list[slice]]:
        """One matrix of all their parts, and each group's columns in its output."""
        matrix = self.stack(*(part for group in groups for part in group))
        return matrix, spans(sum(part.outputs for part in group) for group in groups)

    def matrix(self, role: str, *shape: int, bias: bool = False, exact: bool = False) -> Matrix:
        return self.stack(self.part(role, *shape, bias=bias), exact=exact)

    def exact(self, values: Floats) -> Matrix:
        """An exact matrix of values that were reworked on the host."""
        return self._matrix(as_stored(values), exact=True)

    def transposed(self, role: str, inputs: int, outputs: int) -> Matrix:
        """An exact matrix from a small one that the file stores by input."""
        self.reserve(0, 8 * inputs * outputs)
        return self.exact(self.floats(role, inputs, outputs).T)

    def heads(
        self, role: str, heads: int, outputs: int, inputs: int, *, flat: bool = False
    ) -> Matrix:
        """A matrix for each head. If `flat`, the file may stack their rows, and usually does."""
        name, shape = f"{role}.weight", (heads, outputs, inputs)
        flat = flat and len(self.shape(name)) != len(shape)
        tensor = self.tensor(name, *((heads * outputs, inputs) if flat else shape))
        if outputs % tensor.scaled_rows:
            self._reserve_widened(tensor)
            return self._matrix(as_stored(self._dequantise(tensor).reshape(shape)))
        return self._matrix(replace(self._keep(tensor), shape=shape))

    def split_heads(
        self, role: str, heads: int, first: int, second: int, inputs: int
    ) -> tuple[Matrix, Matrix]:
        """Cut each head's outputs in two: [heads, inputs, first] and [heads, second, inputs].

        The first half is transposed. A half becomes F32 where that would cut across its blocks.
        """
        tensor = self.tensor(f"{role}.weight", heads * (first + second), inputs)
        if tensor.scales:  # Square blocks turn with their scales.
            _, rows, columns = SCALES[tensor.format]
            widen = rows != columns or any(n % rows for n in (first, second, inputs))
            if widen:
                self._reserve_widened(tensor)
            self.reserve(0 if widen else tensor.size, 4 * prod(tensor.shape))
        else:
            widen = BLOCKS[tensor.format][0] > 1
            size = 4 if widen else BLOCKS[tensor.format][1]
            self.reserve(heads * first * inputs * size, tensor.extent.length + 4 * first * inputs)
            self.reserve(tensor.extent.length * second // (first + second))
        return self._halves(tensor, heads, first, widen)

    def factor(self, tensor: Tensor) -> float:
        return float(self.factors([tensor])[0]) if tensor.factor or tensor.divisor else 1.0

    def _reserve_widened(self, tensor: Tensor) -> None:
        self.reserve(4 * prod(tensor.shape), 10 * prod(tensor.shape))  # Scales are spread out too.

    def _keep(self, tensor: Tensor) -> Stored:
        scales = None if tensor.scales is None else self._kept_bytes(tensor.scales)
        return Stored(
            tensor.format, tensor.shape, self._kept_bytes(tensor), scales, self.factor(tensor)
        )

    def _pageable(self, tensor: Tensor) -> bool:
        return self.layer >= 0 and tensor.extent.length >= OS_PAGE and not self._resident

    # `Loader` gives each of the following its real value.

    def extension(self, name: str) -> Any:
        self.tally.extensions.add(name)

    def array(self, values: Floats) -> Array:
        return None

    def from_checkpoint(self, read: Callable[[Checkpoint], T]) -> T | None:
        """What lies outside the tensors and the settings, such as a table of the tokenizer's."""
        return None

    def constants(self, role: str, usual: Sequence[int]) -> Sequence[int]:
        """A few whole numbers of 64 bits, which are `usual` until they are read."""
        self.tensor(role, len(usual), formats=["I64"])
        return usual

    def table_reader(self, tables: Sequence[RowTable]) -> RowReader | None:
        """Has the pager read rows of these tables, with a cache that the budget counts."""
        self.tally.tables += [table for table in tables if table not in self.tally.tables]
        return None

    def _matrix(self, *parts: Stored, bias: Array | None = None, exact: bool = False) -> Matrix:
        return None

    def _halves(self, tensor: Tensor, heads: int, first: int, widen: bool) -> tuple[Matrix, Matrix]:
        return None, None

    def _dequantise(self, tensor: Tensor) -> Floats:
        return np.zeros(tensor.shape, np.float32)

    def _integers(self, tensor: Tensor) -> Ints:
        return np.zeros(tensor.shape, np.int32)

    def _kept_bytes(self, tensor: Tensor) -> Bytes:
        """Small tensors are copied into one pool, so that they too lie on huge pages."""
        length = tensor.extent.length
        if self._pageable(tensor):
            self.tally.pageable.setdefault(self.layer, []).append(tensor.extent)
        if length < HUGE:
            self.tally.pooled_bytes += length + -length % CACHE_LINE
        self.reserve(length, length if length < HUGE else 0)
        return np.empty(0, np.uint8)


def as_stored(values: Floats) -> Stored:
    return Stored("F32", values.shape, values.ravel().view(np.uint8))
