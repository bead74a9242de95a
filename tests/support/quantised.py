"""Matrices and their scales, named and packed as the makers of quantised safetensors do."""

from dataclasses import dataclass

import numpy as np

_CODES = np.arange(127)
_E4M3 = np.where(_CODES < 8, _CODES, 8 + _CODES % 8) * 2.0 ** (np.maximum(_CODES // 8, 1) - 10)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_ITEM_BYTES = {"I32": 4}


@dataclass(frozen=True)
class Style:
    kind: str  # "fp8", "fp4" or "int4"
    weights: tuple[str, str]  # how the name ends, in place of ".weight", and the type
    scales: tuple[str, str]

    @property
    def block(self):
        return (128, 128) if self.kind == "fp8" else (1, 32)

    def entries(self, name, shape):
        """{name: (type, shape)} of what the file holds, in the order of `encode`."""
        (ending, dtype), stem = self.weights, name.removesuffix(".weight")
        grid = (*shape[:-2], *(-(-n // b) for n, b in zip(shape[-2:], self.block, strict=True)))
        each = 1 if self.kind == "fp8" else 2 * _ITEM_BYTES.get(dtype, 1)
        packed = (*grid, 16) if ending == "_blocks" else (*shape[:-1], shape[-1] // each)
        found = {stem + ending: (dtype, packed), stem + self.scales[0]: (self.scales[1], grid)}
        return found | ({f"{stem}.weight_shape": ("I64", (2,))} if self.kind == "int4" else {})

    def encode(self, values):
        """The arrays to store, and the values that they stand for."""
        (rows, columns), (*_, outputs, inputs) = self.block, values.shape
        peaks = np.maximum.reduceat(np.abs(values), np.arange(0, outputs, rows), axis=-2)
        peaks = np.maximum.reduceat(peaks, np.arange(0, inputs, columns), axis=-1)
        levels = {"fp8": _E4M3, "fp4": _E2M1, "int4": np.arange(8.0)}[self.kind]
        scales, stored = _rounded((peaks / levels[-1]).astype(np.float32), self.scales[1])
        spread = scales.repeat(rows, -2).repeat(columns, -1)[..., :outputs, :inputs]
        codes = np.searchsorted((levels[1:] + levels[:-1]) / 2, np.abs(values) / spread)
        exact = (np.sign(values) * levels[codes]).astype(np.float32) * spread
        negative = values < 0
        if self.kind == "fp8":
            return [(codes + 128 * negative).astype(np.uint8), stored], exact
        codes = (
            codes + 8 * negative if self.kind == "fp4" else 8 + np.where(negative, -codes, codes)
        )
        packed = (codes[..., ::2] | codes[..., 1::2] << 4).astype(np.uint8)
        return [packed, stored, *[np.array(values.shape)] * (self.kind == "int4")], exact


def _rounded(scales, dtype):
    if dtype == "F32":
        return scales, scales
    if dtype == "BF16":
        halves = (scales.view(np.uint32) >> 16).astype(np.uint16)
        return (halves.astype(np.uint32) << 16).view(np.float32), halves
    powers = np.ceil(np.log2(scales))
    return np.exp2(powers), (powers + 127).astype(np.uint8)


STYLES = {
    "fp8": Style("fp8", (".weight", "F8_E4M3"), (".weight_scale_inv", "F32")),
    "fp8-bf16": Style("fp8", (".weight", "F8_E4M3"), (".weight_scale_inv", "BF16")),
    "fp8-e8m0": Style("fp8", (".weight", "F8_E4M3"), (".scale", "F8_E8M0")),
    "fp4": Style("fp4", (".weight", "I8"), (".scale", "F8_E8M0")),
    "fp4-blocks": Style("fp4", ("_blocks", "U8"), ("_scales", "U8")),
    "fp4-packed": Style("fp4", (".weight_packed", "U8"), (".weight_scale", "U8")),
    "int4": Style("int4", (".weight_packed", "I32"), (".weight_scale", "BF16")),
}
