"""The portable form of the read queue: threads that each bring one piece at a time into memory."""

import errno
import mmap

from woodstar.pager.kernels.pieces import finish, log_is_filling, piece_at, take
from woodstar.pager.kernels.read_records import (
    CAME_SHORT,
    CANNOT_MAP,
    CANNOT_OPEN,
    CANNOT_READ,
    CHANGED,
    FILE,
    LOCK,
    NONE,
    PROGRESS,
    QUEUE,
    WORK,
)
from woodstar.traces.jit import (
    Record,
    c_function,
    inner,
    kernel,
    now,
    on_stack,
    record_at,
    touch,
    words,
)
from woodstar.traces.system import OS_PAGE, abi

queue_at, file_at = record_at(QUEUE), record_at(FILE)
lock, unlock = c_function("pthread_mutex_lock"), c_function("pthread_mutex_unlock")
sleep_on, wake_one, wake_all = (
    c_function(f"pthread_cond_{name}") for name in ("wait", "signal", "broadcast")
)
system_call = c_function("syscall", 64)
_pread, _mmap = c_function("pread", 64), c_function("mmap", 64)
_open, _close, _fstat, _madvise, _getrusage, _usleep = map(
    c_function, ("open", "close", abi.FSTAT, "madvise", "getrusage", "usleep")
)
_structure = on_stack(256)


@inner
def device_bytes() -> int:
    """What this thread has had read from storage devices so far; 0 where the OS doesn't say."""
    if not abi.LINUX:
        return 0
    usage = _structure()
    _getrusage(abi.RUSAGE_THREAD, usage)
    return words(usage)[abi.RUSAGE_INBLOCK_WORD] * 512  # type: ignore[no-any-return]


@inner
def has_changed(file: Record, descriptor: int) -> bool:
    at = _structure()
    if system_call(abi.SYS_FSTAT, descriptor, at, 0) if abi.LINUX else _fstat(descriptor, at):
        return True
    status, (inode, size, seconds, nanoseconds) = words(at), abi.STAT_WORDS
    same = status[inode] == file.inode and status[size] == file.size
    return not (
        same and status[seconds] == file.seconds and status[nanoseconds] == file.nanoseconds
    )


@inner
def read_rest(piece: Record, descriptor: int) -> None:
    """Read on from `piece.done` until the piece is whole or has a fault."""
    while piece.done < piece.length and not piece.fault:
        start = piece.done & -OS_PAGE  # Direct reads start and end on a boundary.
        length = (piece.length - start + OS_PAGE - 1) & -OS_PAGE
        count = _pread(descriptor, piece.buffer + start, length, piece.offset + start)
        if start + count > piece.done:
            piece.done = start + count
        elif count != -errno.EINTR:
            piece.fault, piece.errno = CANNOT_READ if count < 0 else CAME_SHORT, -count


@inner
def _map(piece: Record, descriptor: int) -> None:
    """Map the range by itself: faults in one mapping of a whole file bring in its neighbours."""
    at, length = piece.buffer, piece.length
    result = _mmap(at, length, mmap.PROT_READ, abi.MAP_FILE_HERE, descriptor, piece.offset)
    if result < 0:
        piece.fault, piece.errno = CANNOT_MAP, -result
        return
    _madvise(at, length, mmap.MADV_WILLNEED)
    # Where the OS can populate a range, a failed read is an error here and not a signal later.
    result = _madvise(at, length, abi.MADV_POPULATE_READ) if abi.LINUX else -errno.EINVAL
    if result == -errno.EINVAL:
        for page in range(at, at + length, OS_PAGE):
            touch(page)
    elif result:
        piece.fault, piece.errno = CANNOT_READ, -result


@inner
def _fill(piece: Record, mapped: int) -> None:
    file = file_at(piece.file, 0)
    descriptor = _open(file.path, file.flags) if file.descriptor == NONE else file.descriptor
    if descriptor < 0:
        piece.fault, piece.errno = CANNOT_OPEN, -descriptor
        return
    before = device_bytes()
    if mapped:
        _map(piece, descriptor)
    else:
        read_rest(piece, descriptor)
    piece.physical = device_bytes() - before
    if has_changed(file, descriptor):
        piece.fault = CHANGED
    if file.descriptor == NONE:
        _close(descriptor)
    while piece.due > now():
        _usleep(int(min(max(piece.due - now(), 0), 0.05) * 1e6) + 1)


@kernel
def serve(address: int, drive: int) -> bool:
    """Read from a drive until the queue is closed. Returns True early if the log is filling."""
    queue = queue_at(address, 0)
    lock(address + LOCK)
    while not queue.closed and not log_is_filling(queue):
        piece = take(queue, drive)
        if not piece:
            sleep_on(address + WORK, address + LOCK)
            continue
        more = queue.queued
        unlock(address + LOCK)
        if more:  # Readers wake each other, which spares the thread that submits.
            wake_one(address + WORK) if queue.drive_count == 1 else wake_all(address + WORK)
        _fill(piece_at(piece, 0), queue.mapped)
        lock(address + LOCK)
        finish(queue, piece)
        wake_all(address + PROGRESS)
    is_open = not queue.closed
    unlock(address + LOCK)
    return is_open
