"""GGUF's grid formats, in which an index stands for four or eight weights."""

from collections.abc import Callable

from gguf import quants
from numpy.typing import ArrayLike
from torch import Tensor

from woodstar.runtime.backends.torch.bits import Table, fields, floats, scaled, words


def _grid(format: str) -> Table:
    def entries() -> ArrayLike:
        source = getattr(quants, format)
        source.init_grid()
        return source.grid.reshape(source.grid_shape)  # type: ignore[no-any-return]

    return Table(entries)


_IQ1, _IQ2_XXS, _IQ2_XS = map(_grid, ("IQ1_S", "IQ2_XXS", "IQ2_XS"))
_IQ2_S, _IQ3_XXS, _IQ3_S = map(_grid, ("IQ2_S", "IQ3_XXS", "IQ3_S"))
_SIGNS = Table(lambda: [[(-1) ** (byte >> bit) for bit in range(8)] for byte in range(256)])
# Seven stored signs, and an eighth that makes the number of negatives even.
_EVEN_SIGNS = Table(
    lambda: [[(-1) ** (n >> b if b < 7 else n.bit_count()) for b in range(8)] for n in range(128)]
)


def _odd(step: Tensor, scales: Tensor) -> Tensor:
    return floats(step) * (2 * scales + 1)


def _shifted(indices: Tensor, downward: Tensor) -> Tensor:
    """Entries of -1, 0 and 1, with each group moved by an eighth."""
    return _IQ1[indices].view(*downward.shape, -1) + (0.125 - 0.25 * downward)[..., None]


def _iq1_s(blocks: Tensor) -> Tensor:
    step, low, rest = blocks.tensor_split((2, 34), 1)
    groups = words(rest, 2)
    values = _shifted(low | fields(groups, 3, count=4) << 8, groups >> 15)
    return scaled(_odd(step, groups >> 12 & 7), values)


def _iq1_m(blocks: Tensor) -> Tensor:
    low, high, rest = blocks.tensor_split((32, 48), 1)
    high, nibbles = fields(high, 4).int(), rest[:, 1::2] >> 4  # the step is spread over four words
    step = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    values = _shifted(low | (high & 7) << 8, high >> 3)
    return scaled(_odd(step, fields(words(rest, 2), 3, count=4)), values)


def _signed_by_words(step: Tensor, values: Tensor, groups: Tensor) -> Tensor:
    """Each word has four sets of signs, and a scale above them."""
    return scaled(_odd(step, groups >> 28), values * _EVEN_SIGNS[fields(groups, 7, count=4)])


def _iq2_xxs(blocks: Tensor) -> Tensor:
    indices, groups = (part.flatten(1) for part in blocks[:, 2:].view(-1, 8, 2, 4).unbind(2))
    return _signed_by_words(blocks[:, :2], _IQ2_XXS[indices], words(groups, 4)) / 8


def _iq3_xxs(blocks: Tensor) -> Tensor:
    step, indices, groups = blocks.tensor_split((2, 66), 1)
    return _signed_by_words(step, _IQ3_XXS[indices], words(groups, 4)) / 4


def _iq2_xs(blocks: Tensor) -> Tensor:
    step, codes, scales = blocks.tensor_split((2, 66), 1)
    codes = words(codes, 2)
    return scaled(_odd(step, fields(scales, 4)) / 8, _IQ2_XS[codes & 511] * _EVEN_SIGNS[codes >> 9])


def _iq2_s(blocks: Tensor) -> Tensor:
    step, low, signs, high, scales = blocks.tensor_split((2, 34, 66, 74), 1)
    values = _IQ2_S[low | fields(high, 2).int() << 8] * _SIGNS[signs]
    return scaled(_odd(step, fields(scales, 4)) / 8, values)


def _iq3_s(blocks: Tensor) -> Tensor:
    step, low, high, signs, scales = blocks.tensor_split((2, 66, 74, 106), 1)
    values = _IQ3_S[low | fields(high, 1).int() << 8] * _SIGNS[signs]
    return scaled(_odd(step, fields(scales, 4)), values)


GRIDS: dict[str, Callable[[Tensor], Tensor]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
