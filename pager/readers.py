"""The two ways to bring part of a file into a slot: copy it there, or map it there.

Files are held open, so one that is renamed or replaced keeps giving the weights that the run began
with. Those that the process has no descriptor to spare for are opened for each read, and must still
be the same file. A file that was changed fails every later read: weights are never mixed.
"""

import errno
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple, TypeVar

from woodstar.pager.formats.tensors import Extent
from woodstar.traces import system
from woodstar.traces.errors import WoodstarError

MIRROR_SAMPLES = 64
T = TypeVar("T")


class Piece(NamedTuple):
    """A range that starts on a page boundary in its file and in its region."""

    path: Path
    offset: int
    length: int
    region: system.Region
    start: int


class WeightsFile:
    def __init__(self, path: Path, direct: bool, hold: bool) -> None:
        self.name = str(path)
        self._path, self._direct = path, direct
        self._held: int | None = self._open()
        self._stamp = _stamp(self._held)
        self.size = self._stamp[0]
        if not hold:
            self.close()

    def use(self, work: Callable[..., T], *arguments: object) -> T:
        """Call `work(descriptor, *arguments)`, then raise if the file is no longer the same."""
        descriptor = self._open() if self._held is None else self._held
        try:
            return work(descriptor, *arguments)
        finally:
            unchanged = _stamp(descriptor) == self._stamp
            if descriptor != self._held:
                os.close(descriptor)
            if not unchanged:
                raise WoodstarError(f"{self.name} was changed while in use; load the model again")

    def close(self) -> None:
        if self._held is not None:
            os.close(self._held)
            self._held = None

    def _open(self) -> int:
        path = self._path
        try:
            return system.open_direct(path) if self._direct else os.open(path, os.O_RDONLY)
        except OSError as error:
            raise WoodstarError(f"Cannot open {path}: {error.strerror}") from error


def _stamp(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ino


class Reader:
    """The checkpoint's files on one drive: where they lie, or their copies in a `mirror` folder."""

    name: str

    def __init__(self, paths: Iterable[Path], mirror: Path | None, most_held: int) -> None:
        self.files: dict[Path, WeightsFile] = {}
        copies = {path: _copy_of(path, mirror) if mirror else path for path in paths}
        if mirror and all(copy == path for path, copy in copies.items()):
            raise WoodstarError(f"The mirror {mirror} holds no copy of the model's files")
        try:
            for index, (path, copy) in enumerate(copies.items()):
                self.files[path] = WeightsFile(copy, self.name == "direct", index < most_held)
        except WoodstarError:
            self.close()
            raise

    def read(self, piece: Piece) -> int:
        """Fill the piece and return how many bytes that took."""
        file = self.files[piece.path]
        try:
            return file.use(self._fill, piece)
        except OSError as error:
            raise WoodstarError(
                f"Cannot read {file.name} at byte {piece.offset}: {error.strerror}"
            ) from error

    def move(self, piece: Piece, source: int) -> None:
        """Fill the piece from `source` in its region, where the same bytes already are."""
        raise NotImplementedError

    def verify_resident(self) -> None:
        """Raise if what was read earlier may have changed."""

    def close(self) -> None:
        while self.files:
            self.files.popitem()[1].close()

    def _fill(self, descriptor: int, piece: Piece) -> int:
        raise NotImplementedError


class DirectReader(Reader):
    name = "direct"

    def move(self, piece: Piece, source: int) -> None:
        memory = piece.region.array
        memory[piece.start : piece.start + piece.length] = memory[source : source + piece.length]

    def _fill(self, descriptor: int, piece: Piece) -> int:
        memory = piece.region.array[piece.start : piece.start + system.round_up(piece.length)].data
        done = 0
        while done < piece.length:
            resume = done // system.OS_PAGE * system.OS_PAGE  # direct reads start on a boundary
            reached = resume + os.preadv(descriptor, [memory[resume:]], piece.offset + resume)
            if reached <= done:
                raise OSError(errno.EIO, "the read came back short")
            done = reached
        return done


class MmapReader(Reader):
    """Maps each range by itself: faults in one mapping of a whole file bring in its neighbours."""

    name = "mmap"

    def move(self, piece: Piece, source: int) -> None:
        self.files[piece.path].use(self._map, piece)

    def verify_resident(self) -> None:
        for file in self.files.values():
            file.use(lambda _: None)

    def _fill(self, descriptor: int, piece: Piece) -> int:
        self._map(descriptor, piece)
        piece.region.populate(piece.start, piece.length)
        return min(system.round_up(piece.length), self.files[piece.path].size - piece.offset)

    def _map(self, descriptor: int, piece: Piece) -> None:
        try:
            piece.region.map_file(piece.start, piece.length, descriptor, piece.offset)
        except OSError as error:  # a limit on the number of mappings, or the file system
            raise WoodstarError(
                f"Cannot map {self.files[piece.path].name}: {error.strerror}; use the direct reader"
            ) from error


READERS: dict[str, type[Reader]] = {"direct": DirectReader, "mmap": MmapReader}
# Even a model that fits computes faster from huge pages, which mapped files rarely get.
READERS["auto"] = DirectReader


def open_readers(name: str, extents: Iterable[Extent], mirrors: Iterable[Path]) -> list[Reader]:
    """One reader for each drive, once the files are known to hold all of the extents."""
    if (kind := READERS.get(name)) is None:
        raise WoodstarError(f"Unknown reader {name!r}: use one of {', '.join(READERS)}")
    ends: dict[Path, int] = {}
    for extent in extents:
        ends[extent.path] = max(ends.get(extent.path, 0), extent.offset + extent.length)
    drives = None, *mirrors
    # Half of the free descriptors stay free, for sockets, saved state and reads of other files.
    most_held = system.free_descriptors() // 2 // len(drives)
    with ExitStack() as opened:
        readers = [opened.enter_context(closing(kind(ends, each, most_held))) for each in drives]
        for path, file in readers[0].files.items():
            if file.size < ends[path]:
                raise WoodstarError(f"{path} is cut short: {file.size} of {ends[path]} bytes")
        opened.pop_all()
    return readers


def _copy_of(path: Path, mirror: Path) -> Path:
    """The mirror's copy of a file, checked by size and samples; the file itself if it has none."""
    copy = mirror / path.name
    if not copy.is_file():
        return path
    if _samples(copy) != _samples(path):
        raise WoodstarError(f"The mirror {copy} differs from {path}")
    return copy


def _samples(path: Path) -> tuple[int, list[bytes]]:
    file = WeightsFile(path, direct=False, hold=False)
    offsets = [file.size * index // MIRROR_SAMPLES for index in range(MIRROR_SAMPLES)]
    return file.size, file.use(
        lambda opened: [os.pread(opened, system.OS_PAGE, at) for at in offsets]
    )
