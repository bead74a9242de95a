"""Fields of packed blocks. A block is a row of bytes, at any alignment."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def floats(data: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    """[..., bytes] as float32. The copy aligns them."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype).float()


def words(data: Tensor, size: int) -> Tensor:
    """[blocks, bytes] as unsigned little-endian integers of `size` bytes."""
    shifts = torch.arange(0, 8 * size, 8, device=data.device)
    return (data.reshape(len(data), -1, size).long() << shifts).sum(-1)


def fields(data: Tensor, bits: int, run: int = 1, count: int = 0) -> Tensor:
    """Each `run` of items gives its lowest fields, then its next: `count`, or all in a byte."""
    shifts = torch.arange(count or 8 // bits, dtype=data.dtype, device=data.device) * bits
    shifted = data.reshape(len(data), -1, 1, run) >> shifts[:, None]
    return shifted.flatten(1) & (1 << bits) - 1


def scaled(scales: Tensor, values: Tensor) -> Tensor:
    """Each of a block's scales times an equal share of its values: [blocks, scales, share]."""
    return scales[..., None] * values.reshape(*scales.shape, -1)


class Table:
    """Floats by index, made on a device when they are first needed there."""

    def __init__(self, make: Callable[[], ArrayLike]) -> None:
        self._on = cache(lambda device: torch.from_numpy(np.array(make(), np.float32)).to(device))

    def __getitem__(self, indices: Tensor) -> Tensor:
        """[blocks, indices] to [blocks, the values of their entries]."""
        found = self._on(indices.device).index_select(0, indices.flatten().int())
        return found.view(len(indices), -1)
