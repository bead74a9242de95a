"""Writing a GGUF piece by piece.

Invariant: the file appears whole or not at all, and never in place of another.
"""

import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import gguf
import numpy as np

from woodstar.pager.tensors import stored_bytes
from woodstar.runtime.events import Progress
from woodstar.runtime.options import MIB, format_size
from woodstar.tools.synth.blocks import Bytes
from woodstar.traces.errors import WoodstarError

HEADROOM = 256 * MIB  # for the header, and so that the disk is not left full


@dataclass(frozen=True)
class Planned:
    name: str
    format: str
    shape: tuple[int, ...]
    pieces: Iterable[Bytes]  # its bytes in order, made only as they are written

    @property
    def size(self) -> int:
        return stored_bytes(self.format, prod(self.shape))


def check_target(path: Path, size: int) -> None:
    if path.suffix != ".gguf":
        raise WoodstarError(f"the model's name must end in .gguf, and {path} does not")
    if os.path.lexists(path):
        raise WoodstarError(f"{path} exists already: remove it, or choose another name")
    if (free := shutil.disk_usage(path.parent).free) < size + HEADROOM:
        raise WoodstarError(
            f"{path} needs {format_size(size + HEADROOM)}, and only {format_size(free)} is free"
        )


def write_model(
    path: Path, writer: gguf.GGUFWriter, tensors: Sequence[Planned], progress: Progress
) -> None:
    """`writer` holds the metadata."""
    total, done = sum(tensor.size for tensor in tensors), 0
    check_target(path, total)
    for tensor in tensors:
        kind = gguf.GGMLQuantizationType[tensor.format]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.size, kind)
    partial = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        writer.write_header_to_file(partial)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        with partial.open("ab") as file:
            for tensor in tensors:
                writer.write_padding(file, file.tell())
                for piece in tensor.pieces:
                    progress("write", done := done + file.write(piece.data), total)
            writer.write_padding(file, file.tell())
            file.flush()
            os.fsync(file.fileno())
        if os.path.lexists(path):
            raise WoodstarError(f"{path} appeared while it was being written")
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)
