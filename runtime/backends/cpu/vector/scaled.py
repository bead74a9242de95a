"""The formats that safetensors checkpoints use, whose scales are a tensor of their own."""

from llvmlite import ir

from woodstar.runtime.backends.cpu.vector.blocks import (
    EACH_BYTE,
    Field,
    Floating,
    Quantised,
    Words,
    power_of_two,
)
from woodstar.runtime.backends.cpu.vector.emitter import F32, I8, I16, I32, Value
from woodstar.runtime.backends.cpu.vector.formats import looked_up

_SUBNORMALS = (0x0000, 0x3B00, 0x3B80, 0x3BC0, 0x3C00, 0x3C20, 0x3C40, 0x3C60)  # n / 512


def _two_bytes(words: Words, index: int) -> Value:
    """Bytes 2 * index and 2 * index + 1 of each row, each widened to 16 bits."""
    octets = words[index // 2].view(I8)
    zero, first = octets.type.count, 2 * (index % 2)
    lanes = (i for at in range(first, zero, 4) for i in (at, zero, at + 1, zero))
    return octets.pick(lanes, octets.like(0)).view(I16)


class FP8(Floating):
    has_factor = True
    octets = Field(0, 8)

    def pair(self, index: int) -> Value:
        codes = _two_bytes(self.octets, index)
        magnitude = codes & 0x7F
        # Bits 5 to 12 are all that differ among the subnormals' bfloat16 forms.
        table = [bits >> 5 & 0xFF for bits in _SUBNORMALS] + [0] * 8
        small = self.v.lookup(table, (codes & 7).view(I32)).view(I16) << 5 | 0x2000
        value = (magnitude < 8).choose(small, (magnitude << 4) + (120 << 7))
        return (magnitude.equals(0).choose(magnitude, value) | (codes & 0x80) << 8).view(I32)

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
        pairs = _two_bytes(self.nibbles, word)
        return (pairs | pairs << 4).view(I32) & 15 * EACH_BYTE

    def _scale_bits(self, one: ir.Type) -> Value:
        column = ir.VectorType(one, self.v.lanes)(None)
        for lane, address in enumerate(self.scales_at):
            column = self.v.builder.insert_element(column, self.v.load(address, one).raw, I32(lane))
        return Value(self.v.builder, column).cast("zext", I32)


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
