"""The exact values of weights whose scales are a tensor of their own, computed on the host."""

from math import prod

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.formats.tensors import SCALES
from woodstar.runtime.backends.base import Floats, Stored


def _minifloats(exponent_bits: int, fraction_bits: int) -> Floats:
    """The value of each code of a signed float that has subnormals and no infinity."""
    codes = np.arange(1 << exponent_bits + fraction_bits)
    exponent, fraction = np.divmod(codes, 1 << fraction_bits)
    significand = fraction / (1 << fraction_bits) + (exponent > 0)
    magnitudes = np.ldexp(significand, np.maximum(exponent, 1) + 1 - (1 << exponent_bits - 1))
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


CODES = {
    **dict.fromkeys(("FP8", "FP8_BF16", "FP8_E8M0"), _minifloats(4, 3)),
    "FP4": _minifloats(2, 1),
    "INT4": np.arange(-8, 8, dtype=np.float32),
}


def widen(format: str, data: NDArray[np.uint8]) -> Floats:
    """Plain floats of any width, as a new float32 array."""
    if format == "F8_E8M0":
        return np.ldexp(np.float32(1), data.astype(np.int32) - 127).astype(np.float32)
    if format == "BF16":
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return data.view({"F16": np.float16, "F32": np.float32}[format]).astype(np.float32)


def scale_shape(stored: Stored) -> tuple[int, int]:
    _, rows, columns = SCALES[stored.format]
    return -(-prod(stored.shape[:-1]) // rows), -(-stored.shape[-1] // columns)


def dequantise_scaled(stored: Stored) -> Floats:
    assert stored.scales is not None
    (format, rows, columns), table, codes = SCALES[stored.format], CODES[stored.format], stored.data
    if len(table) == 16:
        codes = np.stack([codes & 15, codes >> 4], axis=-1)
    scales = widen(format, stored.scales)
    values: Floats = table[codes].reshape(-1, stored.shape[-1])
    by_column = scales.reshape(scale_shape(stored)).repeat(columns, axis=1)[:, : values.shape[1]]
    values *= by_column.repeat(rows, axis=0)[: len(values)]
    return values.reshape(stored.shape)
