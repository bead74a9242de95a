"""Files on Windows.

`os.open` would translate line ends, and keep others from renaming or removing the file. So files
are opened with CreateFile, and their handles are then given descriptors.
"""

import ctypes
import errno
import msvcrt
import os
import stat
import struct
import sys
from collections.abc import Callable
from ctypes.wintypes import DWORD
from pathlib import Path
from typing import IO, Any

import numpy as np

from woodstar.traces.system.windows import api

assert sys.platform == "win32"

_MOST_DESCRIPTORS = 8000  # The C runtime has 8,192.
_LOCKED_BYTE = 1 << 62  # A lock keeps others from reading its range, so it lies past any end.
_FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
_FILE_BASIC_INFO, _FILE_RENAME_INFO_EX = 0, 22
_REPLACE_IF_EXISTS, _POSIX_SEMANTICS = 1, 2

handle_of = msvcrt.get_osfhandle
describe_error = ctypes.FormatError


def _create(path: str | Path, access: int, creation: int, options: int = 0) -> int:
    try:
        return api.CreateFile(str(path), access, api.SHARE_ALL, None, creation, options, None)
    except OSError as error:
        error.filename = str(path)
        raise


def open_file(path: str | Path, flags: int, mode: int = 0o666, *, links: bool = True) -> int:
    """A new file has the permissions of its folder, whatever the `mode`."""
    if not links and Path(path).is_symlink():
        raise OSError(errno.ELOOP, "It is a link", str(path))
    access = 0 if flags & os.O_WRONLY else api.GENERIC_READ
    access |= api.GENERIC_WRITE if flags & (os.O_WRONLY | os.O_RDWR) else 0
    creation = api.CREATE_NEW if flags & os.O_EXCL else api.OPEN_ALWAYS
    handle = _create(path, access, creation if flags & os.O_CREAT else api.OPEN_EXISTING)
    descriptor = msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)
    if flags & os.O_TRUNC and os.fstat(descriptor).st_size:
        os.ftruncate(descriptor, 0)
    return descriptor


def open_direct(path: Path) -> int:
    """Unbuffered, and overlapped, since reads of any other handle take turns."""
    handle = _create(path, api.GENERIC_READ, api.OPEN_EXISTING, api.NO_BUFFERING | api.OVERLAPPED)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def open_flags(descriptor: int) -> int:
    """Compiled code opens files only for direct reads."""
    return api.NO_BUFFERING | api.OVERLAPPED


def file_status(path: Path) -> os.stat_result:
    """Python gives the time of creation as `st_ctime`, so that of the last change replaces it."""
    status, times = path.stat(), (ctypes.c_int64 * 5)()  # A FILE_BASIC_INFO.
    handle = _create(path, 0, api.OPEN_EXISTING)
    try:
        api.GetFileInformation(handle, _FILE_BASIC_INFO, times, ctypes.sizeof(times))
    finally:
        api.CloseHandle(handle)
    changed_ns = 100 * (times[3] - api.SECONDS_BEFORE_1970 * api.TICKS_A_SECOND)
    written_ns = status.st_mtime_ns  # This is all that FAT keeps.
    return os.stat_result(
        status, {"st_mtime_ns": written_ns, "st_ctime_ns": max(changed_ns, written_ns)}
    )


def c_path(path: Path) -> "ctypes.Array[Any]":
    return ctypes.create_unicode_buffer(str(path))


def reads_asynchronously(descriptor: int) -> bool:
    return False


def _transfer(function: Callable[..., int], descriptor: int, buffer: Any, offset: int) -> int:
    """Only its own event tells a transfer's end from that of another thread's."""
    handle, data, count = handle_of(descriptor), np.frombuffer(buffer, np.uint8), DWORD()
    position = os.lseek(descriptor, 0, os.SEEK_CUR)  # Windows moves it, and POSIX does not.
    place = api.Overlapped(offset=offset, event=api.CreateEvent(None, True, False, None))
    try:
        try:
            function(handle, data.ctypes.data, len(data), None, ctypes.byref(place))
        except OSError as error:
            if error.winerror != api.IO_PENDING:
                raise
        api.GetOverlappedResult(handle, ctypes.byref(place), ctypes.byref(count), True)
    except OSError as error:
        if error.winerror != api.HANDLE_EOF:
            raise
    finally:
        api.CloseHandle(place.event)
        os.lseek(descriptor, position, os.SEEK_SET)
    return count.value


def read_at(descriptor: int, buffer: Any, offset: int) -> int:
    return _transfer(api.ReadFile, descriptor, buffer, offset)


def read_bytes(descriptor: int, length: int, offset: int) -> bytes:
    buffer = bytearray(length)
    return bytes(buffer[: read_at(descriptor, buffer, offset)])


def write_at(descriptor: int, buffer: Any, offset: int) -> int:
    return _transfer(api.WriteFile, descriptor, buffer, offset)


def drop_cached(descriptor: int, offset: int = 0, length: int = 0) -> None:
    """Windows takes no advice on ranges of a file."""


def sync(file: int | IO[Any]) -> None:
    os.fsync(file)


def sync_name(file: IO[Any], path: Path) -> None:
    """A folder cannot be flushed here. Flushing a file writes its metadata too."""
    os.fsync(file)


def replace(source: Path, target: Path, holder: IO[Any] | None = None) -> None:
    """Only a rename with POSIX semantics replaces a file that is open.

    FAT and network drives refuse that, each with an error of its own. The plain rename then fails
    if anyone has the target open, so nobody gains a lock on it that the holder has just lost.
    """
    name = str(target.absolute()).encode("utf-16-le", "surrogatepass")
    info = struct.pack("IPI", _REPLACE_IF_EXISTS | _POSIX_SEMANTICS, 0, len(name)) + name + bytes(4)
    handle = _create(source, api.DELETE, api.OPEN_EXISTING)
    try:
        api.SetFileInformation(handle, _FILE_RENAME_INFO_EX, info, len(info))
    except OSError:
        if holder:
            holder.close()
        source.replace(target)
    finally:
        api.CloseHandle(handle)


def set_time(path: Path, time_ns: int) -> None:
    if not path.is_symlink():
        os.utime(path, ns=(time_ns, time_ns))


def lock(file: IO[bytes]) -> None:
    place = ctypes.byref(api.Overlapped(offset=_LOCKED_BYTE))
    try:
        api.LockFile(handle_of(file.fileno()), _EXCLUSIVE | _FAIL_IMMEDIATELY, 0, 1, 0, place)
    except OSError as error:
        if error.winerror == api.LOCK_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, error.strerror) from None
        raise


def has_unread_input(pipe: IO[Any]) -> bool:
    descriptor, waiting = pipe.fileno(), DWORD()
    if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
        return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
    api.PeekNamedPipe(handle_of(descriptor), None, 0, None, ctypes.byref(waiting), None)
    return waiting.value > 0


def device_bytes() -> int:
    """Windows does not count reads from a device apart from those of its cache."""
    return 0


def thread_device_bytes() -> int:
    return 0


def free_descriptors() -> int:
    return _MOST_DESCRIPTORS
