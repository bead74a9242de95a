"""A checkpoint's files on disk.

Invariant: every read is from the file that was first opened. One that was replaced or rewritten
since then raises, so that no answer comes from mixed weights.
"""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from woodstar.pager.formats.headers import Source, refuse_lfs_pointer
from woodstar.traces import system
from woodstar.traces.errors import WoodstarError


def _unreadable(path: Path, error: OSError) -> WoodstarError:
    if isinstance(error, FileNotFoundError):
        cause = "is a link to a missing file" if path.is_symlink() else "is missing"
        return WoodstarError(f"{path} {cause}")
    return WoodstarError(f"{path} cannot be read: {error.strerror}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unreadable(path, error) from None


class LocalFile:
    def __init__(self, path: Path) -> None:
        with _reading(path):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise WoodstarError(f"{path} is not a regular file")
        self.path, self.size, self._stamp = path, status.st_size, system.file_stamp(status)

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        with _reading(self.path), self.path.open("rb") as file:
            yield file
            self._check(file.fileno())

    def read(self, offset: int, length: int) -> bytes:
        with self.open() as file:
            file.seek(offset)
            return file.read(length)

    def _check(self, descriptor: int) -> None:
        if system.file_stamp(os.fstat(descriptor)) != self._stamp:
            raise WoodstarError(f"{self.path} changed while in use: open the model again")

    def source(self) -> Source:
        return Source(self.path, self.size, self.read)


def read_text(path: Path) -> str:
    try:
        with _reading(path):
            text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise WoodstarError(f"{path} is not UTF-8 text") from None
    refuse_lfs_pointer(path, text[:32].encode())
    return text


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not os.path.lexists(path):
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise WoodstarError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise WoodstarError(f"{path} does not hold a JSON object")
    return value
