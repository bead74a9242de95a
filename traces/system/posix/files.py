"""Files on Linux and macOS."""

import ctypes
import errno
import fcntl
import os
import resource
import sys
import termios
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

# The file systems ext4, XFS, Btrfs, F2FS, NFS and overlayfs, by their numbers in linux/magic.h.
_ASYNCHRONOUS = 0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x6969, 0x794C7630
_OPEN_MAX = 10240  # from macOS's sys/syslimits.h

describe_error = os.strerror  # for the errors that compiled code meets


def open_file(path: str | Path, flags: int, mode: int = 0o666, *, links: bool = True) -> int:
    """As `os.open`. Without `links`, a link raises ELOOP, and a named pipe is not waited for."""
    return os.open(path, flags if links else flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)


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


def open_flags(descriptor: int) -> int:
    """The flags that open a descriptor's file again in the same way."""
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_CLOEXEC


def file_status(path: Path) -> os.stat_result:
    """Its `st_ctime_ns` is the time of the last change, which restoring `st_mtime` moves too."""
    return path.stat()


def handle_of(descriptor: int) -> int:
    """What compiled code knows an open file by."""
    return descriptor


def c_path(path: Path) -> "ctypes.Array[Any]":
    """What compiled code opens a file by."""
    return ctypes.create_string_buffer(bytes(path))


def reads_asynchronously(descriptor: int) -> bool:
    """Whether Linux AIO returns before a read of this file is over.

    That takes direct IO, which many file systems accept and then do with an ordinary read.
    """
    if sys.platform != "linux" or not open_flags(descriptor) & os.O_DIRECT:
        return False
    status = (ctypes.c_uint32 * 32)()  # A `struct statfs`, which begins with the type.
    return ctypes.CDLL(None).fstatfs(descriptor, status) == 0 and status[0] in _ASYNCHRONOUS


def read_at(descriptor: int, buffer: Any, offset: int) -> int:
    """One read, which may come short. It leaves the file's position alone."""
    return os.preadv(descriptor, [buffer], offset)


def read_bytes(descriptor: int, length: int, offset: int) -> bytes:
    return os.pread(descriptor, length, offset)


def write_at(descriptor: int, buffer: Any, offset: int) -> int:
    """One write, which may come short. It leaves the file's position alone."""
    return os.pwrite(descriptor, buffer, offset)


def drop_cached(descriptor: int, offset: int = 0, length: int = 0) -> None:
    """Ask the OS to forget its copy of a range of a file; by default, of all of it."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def device_bytes() -> int:
    """What this process has read from storage devices so far; 0 where the OS doesn't say."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512 * (sys.platform == "linux")


def thread_device_bytes() -> int:
    """What this thread has read from storage devices so far; 0 where the OS doesn't say."""
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock * 512
    return 0


def sync(file: int | IO[Any]) -> None:
    """Have what was written survive a power cut. macOS's fsync leaves it in the drive's cache."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # Network file systems lack it.
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(file)


def sync_name(file: IO[Any], path: Path) -> None:
    """Have the name that an open file was just given survive a power cut."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        sync(folder)
    finally:
        os.close(folder)


def replace(source: Path, target: Path, holder: IO[Any] | None = None) -> None:
    """Rename atomically, even while both files are open.

    `holder` is the caller's own open target, which Windows may have to close first.
    """
    source.replace(target)


def set_time(path: Path, time_ns: int) -> None:
    """Set when a file was last written, but never through a link."""
    os.utime(path, ns=(time_ns, time_ns), follow_symlinks=False)


def lock(file: IO[bytes]) -> None:
    """Lock a file until it is closed, or raise BlockingIOError if it is locked already."""
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def has_unread_input(pipe: IO[Any]) -> bool:
    return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))


def free_descriptors() -> int:
    """It first lifts macOS's usual limit of 256, which is less than some models have files."""
    if sys.platform == "darwin":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_MAX)), hard))
    return os.sysconf("SC_OPEN_MAX") - psutil.Process().num_fds()
