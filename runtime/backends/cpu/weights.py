"""Describes weights to the kernels: their shape, their address and the loops that read them."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import cache
from math import prod

import numpy as np

from woodstar.pager.formats.tensors import BLOCKS, SCALES, TRANSPOSED, stored_bytes
from woodstar.runtime.backends.base import ExpertShape, Floats, Gate, Ints, Stored
from woodstar.runtime.backends.cpu.codegen.library import (
    FORMATS,
    Library,
    Target,
    Unit,
    has_separate_rows,
)
from woodstar.runtime.backends.cpu.kernels import experts, matmul, tables
from woodstar.runtime.backends.cpu.sizes import MAX_JOBS, MAX_WIDTH, PADDED_BYTES, STRIP
from woodstar.runtime.backends.scaled import dequantise_on_host, scale_shape
from woodstar.traces.errors import WoodstarError

_NO_BYTES = np.empty(0, np.uint8)


class CpuMatrix:
    """An array of `matmul.PART` records, which keeps alive whatever they point into."""

    def __init__(self, records: Sequence[Mapping[str, int]], *referents: object) -> None:
        names = matmul.PART.names or ()
        self._array = np.array(
            [tuple(r.get(name, 0) for name in names) for r in records], matmul.PART
        )
        self._referents = referents
        self.address, self.count = self._array.ctypes.data, len(records)
        self.outputs = sum(record["outputs"] for record in records)


class ExpertRecord:
    """An `experts.LAYER` record, likewise."""

    def __init__(self, shape: ExpertShape, parts: CpuMatrix) -> None:
        lists = shape.gate_up_bias, shape.down_bias, shape.factors
        listed = min((len(each) for each in lists if each is not None), default=0)
        entry_words = (
            7 if shape.formats[0] in SCALES else 3 if shape.formats[0] in TRANSPOSED else 4
        )
        fields = parts.address, gate_settings(shape.gate).ctypes.data, shape.interleaved
        self._record = np.array([(*fields, listed, entry_words)], experts.LAYER)
        self._parts, self.address = parts, self._record.ctypes.data


@cache
def gate_settings(gate: Gate) -> Floats:
    return np.array(astuple(gate), np.float32)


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
        too_wide = too_wide or (is_padded and format in TRANSPOSED)
        if too_wide or min(outputs, inputs) < 1 or inputs % BLOCKS[format][0]:
            raise WoodstarError(f"a {format} matrix of {outputs} x {inputs} is not supported")
        arithmetic, library = unit.arithmetic(self._target), self._libraries[unit]
        scale_format, scale_rows, columns = SCALES.get(format, ("U8", 1, 0))
        return {
            "scale_rows": scale_rows,
            "scale_row_bytes": stored_bytes(scale_format, -(-inputs // columns)) if columns else 0,
            "input_step": stored_bytes(format, outputs) if format in TRANSPOSED else 0,
            "heads": 1,
            "outputs": outputs,
            "inputs": inputs,
            "row_bytes": row_bytes,
            "multiply": library["multiply"],
            "encode": library["encode"],
            "encoding": self._encodings.setdefault(arithmetic.encoding, len(self._encodings)),
            "record_bytes": arithmetic.record_bytes,
        }

    def matrix(self, parts: Sequence[Stored], bias: Floats | None, exact: bool) -> CpuMatrix:
        if not 0 < len(parts) <= MAX_JOBS or len({part.shape[-1] for part in parts}) > 1:
            raise ValueError("a matrix's parts must take the same inputs")
        if len(parts) > 1 and any(len(part.shape) > 2 for part in parts):
            raise ValueError("matrices with heads cannot be stacked")
        records, column, factors = [], 0, np.array([part.factor for part in parts], np.float32)
        for index, part in enumerate(parts):
            _check_size(part)
            *heads, outputs, inputs = part.shape
            record = self._describe(part.format, outputs, inputs, exact)
            record |= {"weights": part.data.ctypes.data, "heads": prod(heads)}
            if part.factor != 1:
                record["factor"] = factors[index:].ctypes.data
            if part.scales is not None:
                record["scales"] = part.scales.ctypes.data
            if prod(heads) > 1 and record["scale_rows"] > 1 and outputs % STRIP:
                raise WoodstarError(f"{part.format} heads of {outputs} rows are not supported")
            records.append(record | {"bias": 0 if bias is None else bias[column:].ctypes.data})
            column += outputs
        if bias is not None and (bias.shape != (column,) or not bias.flags.c_contiguous):
            raise ValueError("the bias does not match the matrix")
        return CpuMatrix(records, parts, bias, factors)

    def expert(self, shape: ExpertShape) -> ExpertRecord:
        """The pager supplies the matrices' addresses."""
        sizes = [(shape.inner, shape.hidden)] * 2 + [(shape.hidden, shape.inner)]
        pairs = zip(shape.formats, sizes, strict=True)
        gate, up, down = (self._describe(format, *size, exact=False) for format, size in pairs)
        if half := gate["input_step"]:  # Each input's weights are the gate's, and then up's.
            gate["input_step"], up["input_step"], up["weights"] = 2 * half, 2 * half, half
        if (factors := shape.factors) is not None:
            if factors.shape[1:] != (3,) or not factors.flags.c_contiguous:
                raise ValueError("the factors do not match their experts")
            for index, part in enumerate((gate, up, down)):
                part["factor"] = factors[0, index:].ctypes.data
        for bias, parts in (shape.gate_up_bias, [gate, up]), (shape.down_bias, [down]):
            if bias is None:
                continue
            if bias.shape[1:] != (len(parts) * parts[0]["outputs"],) or not bias.flags.c_contiguous:
                raise ValueError("a bias does not match its experts")
            for index, part in enumerate(parts):
                part["bias"] = bias.ctypes.data + 4 * index * part["outputs"]
        return ExpertRecord(shape, CpuMatrix([gate, up, down], shape))

    def dequantise(self, leader: int, stored: Stored) -> Floats:
        if stored.format in SCALES or BLOCKS[stored.format][0] == 1:
            _check_size(stored)
            return dequantise_on_host(stored)
        values = np.empty(stored.shape, np.float32)
        rows = values.reshape(-1, stored.shape[-1])
        self.expand(leader, stored, np.arange(len(rows), dtype=np.int32), rows)
        return values

    def expand(self, leader: int, stored: Stored, rows: Ints, out: Floats) -> Floats:
        _check_size(stored)
        block = FORMATS[stored.format]
        scale_format, _, columns = SCALES.get(stored.format, ("U8", 1, 0))
        if not has_separate_rows(stored.format):
            raise ValueError(f"{stored.format} weights cannot be read by the row")
        loop, count = self._libraries[self._unit(stored.format)]["expand"], prod(stored.shape[:-1])
        sizes = block.weights, block.size, columns, stored_bytes(scale_format, 1)
        scales = _NO_BYTES if stored.scales is None else stored.scales
        tables.expand(leader, loop, *sizes, stored.factor, count, stored.data, scales, rows, out)
        return out


def _check_size(stored: Stored) -> None:
    whole_blocks = stored.shape[-1] % BLOCKS[stored.format][0] == 0
    expected = (stored_bytes(stored.format, prod(stored.shape)),)
    if not whole_blocks or stored.data.shape != expected or not stored.data.flags.c_contiguous:
        raise ValueError(f"these bytes are not {stored.format} weights of shape {stored.shape}")
    if stored.format in SCALES:
        size = stored_bytes(SCALES[stored.format][0], prod(scale_shape(stored)))
        scales = stored.scales
        if scales is None or scales.shape != (size,) or not scales.flags.c_contiguous:
            raise ValueError(f"{stored.format} weights of shape {stored.shape} lack their scales")
