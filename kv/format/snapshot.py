"""Carried state in a file: a magic, a checksum and the float32 values.

The checksum is seeded with what the owner expects the file to be, so a whole file in the wrong
place is refused like a damaged one.
"""

from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from woodstar.kv.format.files import open_plain, replacing, size_of
from woodstar.traces.system import read_into

SUFFIX = ".snapshot"
_MAGIC = b"WOODSN1\0"
_START = 16
_CHUNK = 1 << 20
_LARGEST = 4 << 30  # several times the carried state of any model


@dataclass(frozen=True, slots=True)
class Snapshot:
    path: Path
    seed: int

    @staticmethod
    def file_bytes(values: NDArray[np.float32]) -> int:
        return _START + values.nbytes

    def write(self, values: NDArray[np.float32], *, sync: bool) -> None:
        with replacing(self.path, sync=sync) as file:
            file.writelines([_MAGIC, xxh3_64(values.data, self.seed).digest(), values.data])

    def intact(self) -> bool:
        try:
            with open_plain(self.path) as file:
                return size_of(file) <= _LARGEST and self._verify(file)
        except OSError:
            return False

    def read_into(self, values: NDArray[np.float32]) -> bool:
        """False, with `values` untouched, if the file is damaged. An OSError leaves them void."""
        with open_plain(self.path) as file:
            if size_of(file) != self.file_bytes(values) or not self._verify(file):
                return False
            if read_into(file, values, _START) != values.nbytes:
                raise OSError(f"{self.path.name} was cut while it was read")
            return True

    def values(self) -> NDArray[np.float32] | None:
        if not self.intact():
            return None
        values = np.empty((self.path.stat().st_size - _START) // 4, np.float32)
        return values if self.read_into(values) else None

    def _verify(self, file: FileIO) -> bool:
        start, digest = file.read(_START), xxh3_64(seed=self.seed)
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
        return start == _MAGIC + digest.digest()
