"""What the header parsers share: a file to read from, and the check of one tensor's place.

Invariant: a `Tensor` made here has a known format, whole blocks in each row, and lies inside its
file. Kernels take raw addresses, so nothing later has to doubt a header.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

from woodstar.pager.formats.tensors import BLOCKS, Extent, Tensor, stored_bytes
from woodstar.traces.errors import WoodstarError

MAX_AXES = 8


@dataclass(frozen=True, slots=True)
class Source:
    """A file on disk or on a server. `read(offset, length)` is short only at the file's end."""

    path: Path
    size: int
    read: Callable[[int, int], bytes]

    def fault(self, cause: str) -> WoodstarError:
        return WoodstarError(f"{self.path} {cause}")

    def require(self, size: int) -> None:
        if size > self.size:
            raise self.fault(
                f"is cut short or damaged: its header needs {size:,} bytes and it has {self.size:,}"
            )

    def tensor(self, name: str, format: str, shape: Sequence[int], offset: int) -> Tensor:
        if format not in BLOCKS:
            raise self.fault(f"holds {name!r} as the unsupported tensor type {format!r}")
        if len(shape) > MAX_AXES or (shape[-1] if shape else 1) % BLOCKS[format][0]:
            raise self.fault(f"is damaged: {name!r} has a shape that {format} cannot have")
        length = stored_bytes(format, prod(shape))
        self.require(offset + length)
        return Tensor(name, format, tuple(shape), Extent(self.path, offset, length))


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise WoodstarError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
