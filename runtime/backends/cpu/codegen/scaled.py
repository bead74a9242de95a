"""The formats that safetensors checkpoints use, whose scales are a tensor of their own."""

from llvmlite import ir

from woodstar.runtime.backends.cpu.codegen.blocks import (
    EACH_BYTE,
    Field,
    Floating,
    Quantised,
    power_of_two,
)
from woodstar.runtime.backends.cpu.codegen.emitter import F32, I8, I16, I32, Value
from woodstar.runtime.backends.cpu.codegen.formats import looked_up

_SUBNORMALS = (0x0000, 0x3B00, 0x3B80, 0x3BC0, 0x3C00, 0x3C20, 0x3C40, 0x3C60)  # n / 512
_BY_PAIR = (0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)


class FP8(Floating):
    has_factor = True
    octets = Field(0, 8)

    def pair(self, index: int) -> Value:
        """Low and high bytes are made apart, as for a normal number, and then put right."""
        v, size = self.v, 4 * self.v.lanes
        # In each 128 bits, the four rows' first pairs and then their second, ready to interleave.
        order = (at + i for at in range(0, size, 16) for i in _BY_PAIR)
        codes = self.octets[index // 2].view(I8).pick(order).view(I32)
        magnitudes = codes & 127 * EACH_BYTE
        kinds = magnitudes.view(I8).at_most(8)  # each subnormal is its own, and the rest are one
        low_errors = [(bits ^ n << 4) & 255 for n, bits in enumerate(_SUBNORMALS)]
        high_errors = [60 ^ bits >> 8 for bits in _SUBNORMALS]
        low = codes << 4 & 0xF0 * EACH_BYTE ^ v.lookup(low_errors, kinds)
        high = v.lookup([n % 8 + 60 | n // 8 << 7 for n in range(16)], codes >> 4 & 15 * EACH_BYTE)
        high ^= v.lookup(high_errors, kinds)
        mine = (at + i for at in range(8 * (index % 2), size, 16) for i in range(8))
        return low.view(I8).pick((j for i in mine for j in (i, size + i)), high.view(I8)).view(I32)

    def factor(self) -> Value:
        return self.v.broadcast(self.scales_at[0], F32)


class FP8_BF16(FP8):
    def factor(self) -> Value:
        return (self.v.broadcast(self.scales_at[0], I16).cast("zext", I32) << 16).view(F32)


class FP8_E8M0(FP8):
    def factor(self) -> Value:
        exponent = self.v.load(self.scales_at[0], I8).cast("zext", I32)
        return (power_of_two(exponent) * 2.0).repeat(self.v.lanes)


class _AdjacentNibbles(Quantised):
    nibbles = Field(0, 4)

    def codes(self, word: int) -> Value:
        octets = self.nibbles[word // 2].view(I8)
        zero, first = octets.type.count, 2 * (word % 2)
        lanes = (i for at in range(first, zero, 4) for i in (at, zero, at + 1, zero))
        pairs = octets.pick(lanes, octets.like(0)).view(I16)  # two bytes, each widened
        return (pairs | pairs << 4).view(I32) & 15 * EACH_BYTE

    def _scale_bits(self, one: ir.Type) -> Value:
        return self.v.collect(self.scales_at, one).cast("zext", I32)


class INT4(_AdjacentNibbles):
    bias = 8

    def step(self) -> Value:
        return (self._scale_bits(I16) << 16).view(F32)


class FP4(_AdjacentNibbles):
    top, bias = 24, 12  # as in MXFP4

    def codes(self, word: int) -> Value:
        return looked_up(self, "MXFP4", super().codes(word))

    def step(self) -> Value:
        return power_of_two(self._scale_bits(I8))
