"""Everything that differs between operating systems: Linux's calls, and a plain path for macOS.

Memory calls go through ctypes, which lets go of the GIL; `mmap.madvise` does not.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

LINUX = sys.platform == "linux"
PAGE = mmap.PAGESIZE  # also a valid alignment for direct reads
HUGE_PAGE = 2 << 20

_MAP_FIXED = 0x10
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (0x4000 if LINUX else 0)  # MAP_NORESERVE
_MADV_HUGEPAGE, _MADV_NOHUGEPAGE, _MADV_POPULATE_READ, _MADV_COLLAPSE = 14, 15, 22, 25
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def round_up(size: int, unit: int = PAGE) -> int:
    return -(-size // unit) * unit


def _checked(result: int) -> None:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


class Region:
    """Zeroed address space that takes memory only where it is touched.

    It lives as long as `array` or any view of it. With `huge`, memory comes in huge pages, so
    ask for that only when all of it will be used.
    """

    def __init__(self, size: int, *, huge: bool = False) -> None:
        whole = np.frombuffer(mmap.mmap(-1, round_up(size) + HUGE_PAGE, flags=_ANONYMOUS), np.uint8)
        skip = -whole.ctypes.data % HUGE_PAGE
        self.array: NDArray[np.uint8] = whole[skip : skip + size]
        self.address: int = whole.ctypes.data + skip
        self.use_small_pages(-skip, len(whole) - skip)
        if huge:
            self.use_huge_pages(size)

    def use_huge_pages(self, stop: int) -> None:
        """Prefer huge pages below `stop`. None reaches past it, so resident size stays exact."""
        self._advise(0, stop // HUGE_PAGE * HUGE_PAGE, _MADV_HUGEPAGE)

    def use_small_pages(self, start: int, stop: int) -> None:
        """Keep the OS from filling holes in this range to make huge pages."""
        self._advise(start, stop, _MADV_NOHUGEPAGE)

    def make_huge_page(self, start: int) -> None:
        """Join the small pages from `start` into one now. At least one must have been touched."""
        for advice in _MADV_HUGEPAGE, _MADV_COLLAPSE:
            self._advise(start, start + HUGE_PAGE, advice)

    def release(self, start: int, stop: int) -> None:
        """Give the whole pages in this range back to the OS. They read as zeros afterwards."""
        start, stop = round_up(start), stop // PAGE * PAGE
        if start < stop:
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, _ANONYMOUS | _MAP_FIXED
            _checked(_libc.mmap(self.address + start, stop - start, access, flags, -1, 0))
            self.use_small_pages(start, stop)

    def map_file(self, start: int, length: int, descriptor: int, offset: int) -> None:
        """Show part of a file at `start`, read-only, in place of what was there."""
        flags = mmap.MAP_SHARED | _MAP_FIXED
        _checked(
            _libc.mmap(self.address + start, length, mmap.PROT_READ, flags, descriptor, offset)
        )

    def populate(self, start: int, length: int) -> None:
        """Read mapped pages in now. On Linux a failed read raises instead of killing us later."""
        _libc.madvise(self.address + start, length, mmap.MADV_WILLNEED)
        if LINUX:
            result = _libc.madvise(self.address + start, length, _MADV_POPULATE_READ)
            if result == 0 or ctypes.get_errno() != errno.EINVAL:  # EINVAL: before Linux 5.14
                return _checked(result)
        self.array[start : start + length : PAGE].max()
        return None

    def _advise(self, start: int, stop: int, advice: int) -> None:
        if LINUX:  # a kernel without huge pages refuses, which is harmless
            _libc.madvise(self.address + start, stop - start, advice)


def open_direct(path: Path) -> int:
    """A descriptor whose reads bypass the page cache, or an ordinary one where none can."""
    if sys.platform == "linux":
        try:
            return os.open(path, os.O_RDONLY | os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
    descriptor = os.open(path, os.O_RDONLY)
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    return descriptor


def read_soon(descriptor: int, offset: int, length: int) -> None:
    """Have the OS begin to read a range of a file, without waiting for it."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)


def drop_cached(descriptor: int, offset: int = 0, length: int = 0) -> None:
    """Ask the OS to forget its copy of a range of a file; by default, of all of it."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def thread_device_bytes() -> int:
    """What this thread has read from storage devices so far; 0 where the OS doesn't say."""
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock * 512
    return 0


def tune_heap() -> None:
    """Have all threads share one malloc arena, so that what one frees another can reuse."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Give freed heap memory back to the OS."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def prefer_oom_kill() -> None:
    """If memory runs out, have the OS end this process before any other."""
    if LINUX:
        Path("/proc/self/oom_score_adj").write_text("1000")


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    if LINUX:  # ru_maxrss would include the size of the process that started us
        return _field(Path("/proc/self/status"), "VmHWM:") * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def total_memory() -> int:
    return psutil.virtual_memory().total


def available_memory(root: Path = Path("/")) -> int:
    """What this process could still take, within the machine's and its containers' limits."""
    room = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        with suppress(OSError, ValueError):  # no such group here, or no limit
            room.append(_cgroup_room(group))
    return max(0, min(room))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, or fewer if this process's affinity or its containers' quotas say so."""
    cores = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        cores.append(len(os.sched_getaffinity(0)))
    for group in _cgroups(root, "cpu"):
        for names in ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                cores += [max(quota // period, 1)] if quota > 0 else []
    return min(cores)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Where this process's control groups and those around them may lie, in either version."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                for folder in own, *own.parents:
                    yield root / "sys/fs/cgroup" / controllers / folder


def _cgroup_room(group: Path) -> int:
    if (group / "memory.max").exists():
        limit, usage, prefix = "memory.max", "memory.current", ""
    else:
        limit, usage, prefix = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
    cached = sum(
        _field(group / "memory.stat", prefix + name) for name in ("active_file", "inactive_file")
    )
    return int((group / limit).read_text()) - int((group / usage).read_text()) + cached


def _field(path: Path, name: str) -> int:
    rows = (line.split() for line in path.read_text().splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)
