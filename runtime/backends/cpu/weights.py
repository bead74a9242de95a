"""Describes weights to the kernels: their shape, their address and the loops that read them."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from woodstar.pager.tensors import BLOCKS, stored_bytes
from woodstar.runtime.backends.base import ExpertShape, Floats, Stored
from woodstar.runtime.backends.cpu.kernels import matmul
from woodstar.runtime.backends.cpu.sizes import MAX_JOBS, MAX_WIDTH, PADDED_BYTES, STRIP
from woodstar.runtime.backends.cpu.vector.formats import FORMATS
from woodstar.runtime.backends.cpu.vector.library import Library, Target, Unit
from woodstar.traces.errors import WoodstarError


class Parts:
    """An array of `matmul.PART` records, which keeps alive whatever they point into."""

    def __init__(self, records: Sequence[Mapping[str, int]], *referents: object) -> None:
        names = matmul.PART.names or ()
        self._array = np.array(
            [tuple(r.get(name, 0) for name in names) for r in records], matmul.PART
        )
        self._referents = referents
        self.address, self.count = self._array.ctypes.data, len(records)
        self.outputs = sum(record["outputs"] for record in records)


class Formats:
    def __init__(self, target: Target, libraries: Mapping[Unit, Library], exact: bool) -> None:
        self._target, self._libraries, self._exact = target, libraries, exact
        self._encodings: dict[str, int] = {}

    def _unit(self, format: str, exact: bool = False) -> Unit:
        unit = Unit(format, exact or self._exact).plainest(self._target)
        if unit not in self._libraries:
            raise WoodstarError(f"no kernel is loaded for {unit.name} weights")
        return unit

    def _describe(self, format: str, outputs: int, inputs: int, exact: bool) -> dict[str, int]:
        unit, row_bytes = self._unit(format, exact), stored_bytes(format, inputs)
        is_padded = outputs < STRIP or inputs % 32
        too_wide = inputs > MAX_WIDTH or (is_padded and STRIP * (row_bytes + 128) > PADDED_BYTES)
        if too_wide or min(outputs, inputs) < 1 or inputs % BLOCKS[format][0]:
            raise WoodstarError(f"a {format} matrix of {outputs} x {inputs} is not supported")
        arithmetic, library = unit.arithmetic(self._target), self._libraries[unit]
        return {
            "heads": 1,
            "outputs": outputs,
            "inputs": inputs,
            "row_bytes": row_bytes,
            "multiply": library["multiply"],
            "encode": library["encode"],
            "encoding": self._encodings.setdefault(arithmetic.encoding, len(self._encodings)),
            "record_bytes": arithmetic.record_bytes,
        }

    def matrix(self, parts: Sequence[Stored], bias: Floats | None, exact: bool) -> Parts:
        if not 0 < len(parts) <= MAX_JOBS or len({part.shape[-1] for part in parts}) > 1:
            raise ValueError("a matrix's parts must take the same inputs")
        if len(parts) > 1 and any(len(part.shape) > 2 for part in parts):
            raise ValueError("matrices with heads cannot be stacked")
        records, column = [], 0
        for part in parts:
            _check_size(part)
            *heads, outputs, inputs = part.shape
            record = self._describe(part.format, outputs, inputs, exact)
            record |= {"weights": part.data.ctypes.data, "heads": prod(heads)}
            records.append(record | {"bias": 0 if bias is None else bias[column:].ctypes.data})
            column += outputs
        if bias is not None and (bias.shape != (column,) or not bias.flags.c_contiguous):
            raise ValueError("the bias does not match the matrix")
        return Parts(records, parts, bias)

    def expert(self, shape: ExpertShape) -> Parts:
        """Gate, up and down. The pager supplies their addresses."""
        sizes = [(shape.inner, shape.hidden)] * 2 + [(shape.hidden, shape.inner)]
        pairs = zip(shape.formats, sizes, strict=True)
        return Parts([self._describe(format, *size, exact=False) for format, size in pairs])

    def dequantise(self, leader: int, stored: Stored) -> Floats:
        _check_size(stored)
        data, block = stored.data, FORMATS[stored.format]
        if stored.format == "BF16":
            values = np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        elif stored.format in ("F16", "F32"):
            values = data.view(np.float16 if stored.format == "F16" else np.float32).astype(
                np.float32
            )
        else:
            values = np.empty(prod(stored.shape), np.float32)
            expand = self._libraries[self._unit(stored.format)]["expand"]
            matmul.dequantise(leader, expand, data.ctypes.data, block.size, block.weights, values)
        return values.reshape(stored.shape)


def _check_size(stored: Stored) -> None:
    whole_blocks = stored.shape[-1] % BLOCKS[stored.format][0] == 0
    expected = (stored_bytes(stored.format, prod(stored.shape)),)
    if not whole_blocks or stored.data.shape != expected or not stored.data.flags.c_contiguous:
        raise ValueError(f"these bytes are not {stored.format} weights of shape {stored.shape}")
