"""The read queue: its memory, files and threads. The work is done in `kernels.reads`.

The queue knows from the start every load that it will be asked for, so compiled code names one by
its number and allocates nothing. A load's extents go into a slot one after another, each widened
to whole pages of its file, which is what both direct reads and mappings need.
"""

import ctypes
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Lock, Thread
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from woodstar.pager import kernels
from woodstar.pager.formats.tensors import Extent
from woodstar.pager.kernels import read_records as records
from woodstar.pager.kernels.read_records import NONE
from woodstar.pager.readers import READERS, WeightsFile, open_files
from woodstar.traces import system
from woodstar.traces.columns import Table, Tables
from woodstar.traces.errors import WoodstarError
from woodstar.traces.events import NO_REQUEST, PHASES, TABLE_ROWS, Cause, EmbeddingRead, Read, Stall
from woodstar.traces.records import fields_of
from woodstar.traces.system import OS_PAGE, linux, round_up

DEPTHS = {"aio": 64, "threads": 6}  # reads in flight on each drive, unless the user says
MOST_IN_FLIGHT = 1024  # on all drives together
_PHASES, _CAUSES = np.array(PHASES, object), np.array(get_args(Cause), object)


class Source(NamedTuple):
    """What one load reads: an expert, a layer's DENSE weights, or TABLE_ROWS."""

    layer: int
    expert: int
    extents: Collection[Extent]


def span_of(extents: Iterable[Extent]) -> int:
    """The bytes that these take in a slot."""
    return sum(round_up(extent.offset % OS_PAGE + extent.length) for extent in extents)


def _addresses(array: NDArray[Any], indices: NDArray[np.int64]) -> NDArray[np.int64]:
    return array.ctypes.data + array.strides[0] * indices


def _summed(entries: NDArray[Any]) -> Table:
    """One event for each step and request. Single reads' places would give token ids away."""
    entries = entries[np.lexsort((entries["request"], entries["step"]))]
    starts = np.flatnonzero(np.r_[1, np.diff(entries["step"]) | np.diff(entries["request"])])
    first, ended = entries[starts], np.maximum.reduceat(entries["time"], starts)
    table = {name: first[name].copy() for name in ("step", "request")}
    table |= {name: np.add.reduceat(entries[name], starts) for name in ("length", "physical")}
    began = np.minimum.reduceat(entries["submitted"], starts)
    return table | {"phase": _PHASES[first["phase"]], "time": ended, "seconds": ended - began}


class ReadQueue:
    """One thread at a time may call it; `drain` is safe from any.

    `read_limit` is in bytes a second for each drive. `mirrors` are folders on other drives that
    hold copies of the files. When the log of reads is half full, one of the queue's threads calls
    `on_full`, which must lead to `drain`.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        reader: str = "direct",
        mirrors: Sequence[Path] = (),
        depth: int | None = None,
        read_limit: float | None = None,
        *,
        on_full: Callable[[], object],
    ) -> None:
        if reader not in READERS:
            raise WoodstarError(f"Unknown reader {reader!r}: use one of {', '.join(READERS)}")
        self.reader, self.drives = READERS[reader], 1 + len(mirrors)
        most = MOST_IN_FLIGHT // self.drives
        if depth is not None and not 1 <= depth <= most:
            raise WoodstarError(f"The number of reads in flight must be from 1 to {most}")
        if read_limit is not None and read_limit <= 0:
            raise WoodstarError("The read limit must be above zero")
        self._memory = np.zeros(1, records.QUEUE)
        self._queue, self.address = fields_of(self._memory), self._memory.ctypes.data
        self._draining, self._on_full = Lock(), on_full
        with ExitStack() as stack:
            self._list_loads(sources, mirrors, stack)
            self._kernels = kernels.load("reads")
            asynchronous = not read_limit and self._open_aio(depth or DEPTHS["aio"], stack)
            self.form = "aio" if asynchronous else "threads"
            self.depth = depth or min(DEPTHS[self.form], most)
            self._lay_out(read_limit or 0)
            self._start_threads(stack)
            self.close = stack.pop_all().close  # Cancels every load, and waits for those in flight.

    @property
    def rate(self) -> float:
        """Bytes a second, as lately seen."""
        return float(self._queue.lately_bytes / self._queue.lately_seconds)

    def starts(self, load: int) -> list[int]:
        """Where each of the load's extents begins in its slot."""
        parts = self._parts_of(load)
        return (parts["start"] + parts["skip"]).tolist()  # type: ignore[no-any-return]

    def all_starts(self, loads: int) -> NDArray[np.int64]:
        """A row for each of the first loads: how many extents it has, and then their `starts`."""
        counts, parts = self._loads["part_count"][:loads], self._parts[: self._first_parts[loads]]
        rows = np.zeros((loads, 1 + counts.max(initial=0)), np.int64)
        rows[:, 0], has = counts, np.arange(rows.shape[1] - 1) < counts[:, None]
        rows[:, 1:][has] = parts["start"] + parts["skip"]
        return rows

    def file_of(self, path: Path) -> tuple[int, int]:
        """The number by which parts name a file, and its size."""
        return self._numbers[path], self._files[self._numbers[path]].size

    def verify_mapped(self) -> None:
        """Raise if a file has changed, since bytes that are mapped would change with it."""
        for file in self._files:
            with file.opened():
                pass

    def check(self) -> None:
        """If compiled code has raised ReadFailed since the last call, raise the reason."""
        if (number := self._queue.failed) == NONE:
            return
        self._queue.failed, load = NONE, self._loads[number]
        if not load["fault"]:
            raise WoodstarError("The pager was closed during a step") from None
        file = self._files[self._file_numbers(load["fault_file"])]
        offset, reason = load["fault_offset"], system.describe_error(int(load["errno"]))
        raise {
            records.CANNOT_OPEN: file.cannot_open(reason),
            records.CANNOT_READ: file.cannot_read(offset, reason),
            records.CANNOT_MAP: file.cannot_map(reason),
            records.CAME_SHORT: file.cannot_read(offset, "the read came back short"),
            records.CHANGED: file.changed(),
        }[load["fault"]] from None

    def move(self, load: int, source: int, target: int) -> None:
        """Give the slot at `target` the bytes that arrived in the slot at `source`."""
        for number, offset, length, start, *_ in self._parts_of(load).tolist():
            if self.reader == "direct":
                ctypes.memmove(target + start, source + start, length)
                continue
            with self._files[number].opened() as descriptor:
                try:
                    system.map_file(target + start, length, descriptor, offset)
                except OSError as error:
                    raise self._files[number].cannot_map(error.strerror) from error

    def drain(self) -> Tables:
        """The reads and stalls that have ended since the last call."""
        with self._draining:
            first, last = self._queue.drained, self._queue.logged
            if first == last:
                return {}
            entries = self._log.take(np.arange(first, last) % records.LOG_ENTRIES)
            self._queue.drained = last
        stalled = entries["cause"] == records.STALL
        of_rows = (self._labels[1, entries["load"]] == TABLE_ROWS) & ~stalled
        reads, stalls = entries.compress(~stalled & ~of_rows), entries.compress(stalled)
        plain = "offset", "length", "physical", "submitted", "started", "depth"
        tables: Tables = (
            {EmbeddingRead: _summed(entries.compress(of_rows))} if of_rows.any() else {}
        )
        if len(reads):
            names = self._names[self._file_numbers(reads["file"])]
            tables[Read] = self._origins(reads) | {"cause": _CAUSES[reads["cause"]], "file": names}
            tables[Read] |= {name: reads[name].copy() for name in plain}
        if len(stalls):
            tables[Stall] = self._origins(stalls) | {"seconds": stalls["time"] - stalls["started"]}
        return tables

    def _origins(self, entries: NDArray[Any]) -> Table:
        table = {name: entries[name].copy() for name in ("time", "step", "request")}
        layer, expert = self._labels[:, entries["load"]]
        return table | {"phase": _PHASES[entries["phase"]], "layer": layer, "expert": expert}

    def _file_numbers(self, addresses: Any) -> Any:
        return (addresses - self._file_records.ctypes.data) // records.FILE.itemsize

    def _parts_of(self, load: int) -> NDArray[Any]:
        return self._parts[self._first_parts[load] : self._first_parts[load + 1]]

    def _list_loads(
        self, sources: Sequence[Source], mirrors: Sequence[Path], stack: ExitStack
    ) -> None:
        extents = [extent for source in sources for extent in source.extents]
        self._numbers = numbers = dict[Path, int]()
        file = np.array([numbers.setdefault(e.path, len(numbers)) for e in extents], np.int64)
        offset = np.array([extent.offset for extent in extents], np.int64)
        end = offset + np.array([extent.length for extent in extents], np.int64)
        ends = np.zeros(len(numbers), np.int64)
        np.maximum.at(ends, file, end)
        needed = dict(zip(numbers, ends.tolist(), strict=True))
        drives = open_files(needed, self.reader == "direct", mirrors, stack)
        self._files: list[WeightsFile] = [file for drive in drives for file in drive]

        counts = np.array([len(source.extents) for source in sources], np.int64)
        self._first_parts = first = np.concatenate([[0], counts.cumsum()])
        self._parts = parts = np.zeros(len(extents), records.PART)
        parts["file"], parts["offset"], parts["skip"] = file, offset & -OS_PAGE, offset % OS_PAGE
        spans = (end + OS_PAGE - 1 & -OS_PAGE) - parts["offset"]
        sizes = np.array([file.size for file in drives[0]], np.int64)
        parts["length"] = np.minimum(spans, sizes[file] - parts["offset"])
        before = np.concatenate([[0], spans.cumsum()])
        parts["start"] = before[:-1] - before[first[:-1]].repeat(counts)

        # The heads of the causes' lists lie before the first load, and begin as circles of one.
        heads = len(records.CAUSES)
        linked = np.zeros(heads + len(sources), records.LOAD)
        linked["before"][:heads] = linked["after"][:heads] = np.arange(-heads, 0)
        self._loads = loads = linked[heads:]
        loads["parts"], loads["part_count"] = _addresses(parts, first[:-1]), counts
        loads["state"], loads["cut_short"] = records.CANCELLED, True
        self._queue.loads = linked.ctypes.data + heads * linked.itemsize
        self._labels = np.array([source[:2] for source in sources], np.int64).reshape(-1, 2).T

    def _open_aio(self, depth: int, stack: ExitStack) -> bool:
        """Returns whether the system and every file allow it."""
        descriptors = (file.held for file in self._files)
        if all(each is not None and system.reads_asynchronously(each) for each in descriptors):
            with suppress(OSError):
                context = linux.AioContext(depth * self.drives)
                stack.callback(context.close)
                stack.callback(self._memory["ring"].fill, 0)
                for name in "ring", "completed", "bell":
                    setattr(self._queue, name, getattr(context, name))
        return bool(self._queue.ring)

    def _lay_out(self, read_limit: float) -> None:
        queue, files = self._queue, self._files
        self._names = np.array([str(file.path) for file in files], object)
        self._paths = [system.c_path(file.path.absolute()) for file in files]
        self._file_records = np.zeros(len(files), records.FILE)
        for index, (file, path) in enumerate(zip(files, self._paths, strict=True)):
            inode, size, written_ns = file.stamp  # An inode is unsigned, and its field is not.
            stamp = ctypes.c_int64(inode).value, size, *divmod(written_ns, 10**9)
            descriptor = NONE if file.held is None else system.handle_of(file.held)
            self._file_records[index] = descriptor, ctypes.addressof(path), file.flags, *stamp
        self._drives = np.zeros(self.drives, records.DRIVE)
        firsts = np.arange(self.drives) * (len(files) // self.drives)
        self._drives["files"] = _addresses(self._file_records, firsts)
        self._pieces = pieces = np.zeros(self.depth * self.drives, records.PIECE)
        pieces["next_free"] = _addresses(pieces, np.arange(len(pieces)) + 1)
        self._log = np.zeros(records.LOG_ENTRIES, records.ENTRY)

        queue.address, queue.advance = self.address, self._kernels.advance.address
        queue.drives, queue.drive_count = self._drives.ctypes.data, self.drives
        queue.free_piece, queue.depth = pieces.ctypes.data, self.depth
        queue.log, queue.failed = self._log.ctypes.data, NONE
        queue.mapped, queue.read_limit = self.reader == "mmap", read_limit
        first_guess = min(read_limit or 1e9, 1e9) * self.drives
        queue.lately_bytes, queue.lately_seconds = first_guess * 1e-3, 1e-3
        queue.request, queue.phase = NO_REQUEST, PHASES.index("idle")
        system.init_mutex(self.address + records.LOCK)
        for condition in records.WORK, records.PROGRESS:
            system.init_condition(self.address + condition)

    def _start_threads(self, stack: ExitStack) -> None:
        joining = stack.enter_context(ExitStack())
        stack.callback(self._kernels.stop, self.address)
        for drive in [0] if self.form == "aio" else [*range(self.drives)] * self.depth:
            thread = Thread(target=self._serve, args=[drive], name="woodstar-read", daemon=True)
            thread.start()
            joining.callback(thread.join)

    def _serve(self, drive: int) -> None:
        linux.ask_for_short_turns()
        form = self._kernels.aio if self.form == "aio" else self._kernels.blocking
        while form.serve(self.address, drive):
            self._on_full()
