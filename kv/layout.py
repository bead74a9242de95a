"""The shape of a model's state, which is all that this folder knows of a model.

A page holds PAGE positions of every plane, as [plane][head][position][width], so that attention
reads one head's rows in one run.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

import numpy as np

PAGE = 32


@dataclass(frozen=True, slots=True)
class Plane:
    """Rows that one layer keeps for each position. They can be shared and cut anywhere."""

    layer: int
    kind: Literal["key", "value", "latent", "index"]  # "latent" ends with the rotary key
    heads: int
    width: int
    rotary: int = 0  # how many of a latent row's values are the rotary key
    every: int = 1  # attention sees only the last position of each run of this many, as row 0, 1...


@dataclass(frozen=True, slots=True)
class Carried:
    """float32 state that one layer carries from token to token. It is valid at one length only."""

    layer: int
    name: str
    size: int


@dataclass(frozen=True)
class StateLayout:
    planes: tuple[Plane, ...]  # in the order of a saved record: index planes come last
    carried: tuple[Carried, ...]
    dtype: Literal["float16", "float32"]
    vocabulary: int

    @cached_property
    def offsets(self) -> dict[Plane, int]:
        """Where each plane starts in a page, in elements."""
        sizes = (PAGE * plane.heads * plane.width for plane in self.planes)
        return dict(zip(self.planes, accumulate(sizes, initial=0), strict=False))

    @cached_property
    def position_elements(self) -> int:
        return sum(plane.heads * plane.width for plane in self.planes)

    @property
    def position_bytes(self) -> int:
        return self.position_elements * np.dtype(self.dtype).itemsize

    @cached_property
    def page_bytes(self) -> int:
        return PAGE * self.position_bytes

    @cached_property
    def carried_elements(self) -> int:
        return sum(carried.size for carried in self.carried)

    @cached_property
    def carried_pages(self) -> int:
        """What one copy of the carried state counts for in a pool, in pages."""
        return -(-4 * self.carried_elements // self.page_bytes)


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)
