"""Reads the weights that `Weights` has described, and hands them to the backend."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from woodstar.pager.dense import Ring
from woodstar.pager.formats.tensors import Tensor
from woodstar.pager.rows import Bytes, RowReader, RowTable
from woodstar.runtime.backends.base import Array, Backend, Floats, Ints, Matrix, Stored, T
from woodstar.runtime.checkpoint import Checkpoint
from woodstar.runtime.models.scaled import read_factors
from woodstar.runtime.models.weights import CACHE_LINE, HUGE, INTEGERS, Weights, as_stored
from woodstar.traces.progress import Progress


class Loader(Weights):
    """The matrices of the layers in `ring` are given places in it, and are read when used."""

    def __init__(
        self,
        described: Weights,
        checkpoint: Checkpoint,
        backend: Backend,
        ring: Ring | None,
        rows: RowReader | None,
        progress: Progress,
    ) -> None:
        super().__init__(described.config, described.tensors, described.names, backend.precision)
        self._checkpoint, self._backend, self._ring = checkpoint, backend, ring
        self._rows, self._progress, self.total_bytes = rows, progress, described.tally.kept_bytes
        pool = np.empty(described.tally.pooled_bytes + CACHE_LINE, np.uint8)
        self._pool = pool[-pool.ctypes.data % CACHE_LINE :]

    def extension(self, name: str) -> Any:
        return self._backend.extension(name)

    def array(self, values: Floats) -> Array:
        return self._backend.array(values)

    def matrix(self, role: str, *shape: int, bias: bool = False, exact: bool = False) -> Matrix:
        part = self.part(role, *shape, bias=bias)
        if exact and self._resident:
            part = replace(part, stored=_narrowed(part.stored))
        return self.stack(part, exact=exact)

    def from_checkpoint(self, read: Callable[[Checkpoint], T]) -> T:
        return read(self._checkpoint)

    def constants(self, role: str, usual: Sequence[int]) -> Sequence[int]:
        return list(self._bytes(self.tensor(role, formats=["I64"])).view(np.int64).tolist())

    def table_reader(self, tables: Sequence[RowTable]) -> RowReader | None:
        return self._rows

    def factors(self, matrices: Sequence[Tensor]) -> Floats:
        return read_factors(self._checkpoint, matrices)

    def _matrix(self, *parts: Stored, bias: Array | None = None, exact: bool = False) -> Matrix:
        return self._backend.matrix(*parts, bias=bias, exact=exact)

    def _halves(self, tensor: Tensor, heads: int, first: int, widen: bool) -> tuple[Matrix, Matrix]:
        whole = (
            as_stored(self._dequantise(tensor)) if widen and tensor.scales else self._read(tensor)
        )
        rows, inputs = tensor.shape[0] // heads, tensor.shape[1]

        def cut(data: Bytes, block: int) -> tuple[Bytes, Bytes]:
            items = data.reshape(heads, rows // block, inputs // block, -1)
            left, right = np.split(items.view(f"u{items.shape[-1]}"), [first // block], axis=1)
            return left.swapaxes(1, 2).flatten().view(np.uint8), right.flatten().view(np.uint8)

        shapes = (heads, inputs, first), (heads, rows - first, inputs)
        if widen and not tensor.scales:
            by_head, turned = whole.data.reshape(heads, rows, -1), np.empty(shapes[0], np.float32)
            for head, out in zip(by_head, turned, strict=True):
                half = replace(whole, shape=(first, inputs), data=head[:first].ravel())
                out[:] = self._backend.dequantise(half).T
            left = as_stored(turned)
            right = replace(whole, shape=shapes[1], data=by_head[:, first:].flatten())
        else:
            scales = (None, None) if whole.scales is None else cut(whole.scales, tensor.scaled_rows)
            halves = zip(shapes, cut(whole.data, 1), scales, strict=True)
            left, right = (Stored(whole.format, *half, whole.factor) for half in halves)
        return self._matrix(left), self._matrix(right)

    def _dequantise(self, tensor: Tensor) -> Floats:
        return self._backend.dequantise(self._read(tensor))

    def _integers(self, tensor: Tensor) -> Ints:
        values = self._bytes(tensor).view(INTEGERS[tensor.format]).reshape(tensor.shape)
        return values.clip(-1, 2**31 - 1).astype(np.int32)  # What is out of range stays so.

    def _kept_bytes(self, tensor: Tensor) -> Bytes:
        length, start = tensor.extent.length, self.tally.pooled_bytes
        if self._ring and self.layer in self._ring and self._pageable(tensor):
            self.reserve(length)
            return self._ring.place(self.layer, tensor.extent)
        super()._kept_bytes(tensor)
        if length >= HUGE:
            return self._bytes(tensor)
        pooled = self._pool[start : start + length]
        pooled[:] = self._bytes(tensor)
        return pooled

    def _read(self, tensor: Tensor) -> Stored:
        scales = None if tensor.scales is None else self._bytes(tensor.scales)
        return Stored(tensor.format, tensor.shape, self._bytes(tensor), scales, self.factor(tensor))

    def _bytes(self, tensor: Tensor) -> Bytes:
        data = self._checkpoint.read(tensor)
        self._progress("load", self.tally.kept_bytes, self.total_bytes)
        return data


def _narrowed(stored: Stored) -> Stored:
    """GGUFs widen bfloat16 routers to float32. Undoing that, in place, halves their bytes."""
    if stored.format != "F32":
        return stored
    low, high = stored.data.view(np.uint16).reshape(-1, 2).T
    if low.any():
        return stored
    data = stored.data[: len(stored.data) // 2]
    data.view(np.uint16)[:] = high
    return Stored("BF16", stored.shape, data)
