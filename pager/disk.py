"""The read queue and its threads.

What compute waits for goes first, then dense layers that it will need, then guesses. Few pieces of
unsure guesses are in flight at once, so a wrong guess delays a needed read by little. Each drive
has its own threads and all take from one queue, so mirrors add their bandwidth in proportion to
their speed.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from threading import Condition, Lock, Thread
from time import perf_counter, sleep
from typing import get_args

from woodstar.pager.readers import Piece, Reader
from woodstar.traces import system
from woodstar.traces.events import Cause, Read, Span
from woodstar.traces.hooks import Hooks

IO_THREADS = 6  # for each drive
LARGEST_PIECE = 8 << 20
# An unsure guess goes in pieces that take the drive about this long, two for each drive at a time.
UNSURE_PIECE_S, SMALLEST_PIECE, UNSURE_IN_FLIGHT = 0.0004, 128 << 10, 2


@dataclass(slots=True, eq=False)
class Load:
    """The reads of one expert or dense layer. Threads may write its memory until `finished`."""

    layer: int
    expert: int
    step: int
    owner: Span
    cause: Cause
    sure: bool
    pieces: list[Piece]  # not yet handed to a thread
    issued: int = 0  # bytes handed to a thread
    flying: int = 0
    cancelled: bool = False
    error: Exception | None = None
    submitted: float = field(default_factory=perf_counter)

    @property
    def finished(self) -> bool:
        # Threads raise `flying` before they take a piece, so this order is safe without the lock.
        return (not self.pieces or self.cancelled) and not self.flying

    @property
    def arrived(self) -> bool:
        return not self.pieces and not self.flying and self.error is None

    def take(self, most: int) -> Piece:
        self.flying += 1
        piece = self.pieces[0]
        if piece.length > most:
            self.pieces[0] = piece._replace(
                offset=piece.offset + most, length=piece.length - most, start=piece.start + most
            )
            piece = piece._replace(length=most)
        else:
            del self.pieces[0]
        self.issued += piece.length
        return piece


@dataclass(slots=True)
class _Drive:
    reader: Reader
    rate: float = 1e9  # bytes a second, as lately seen
    busy_until: float = 0.0  # under a rate limit

    @property
    def unsure_piece(self) -> int:
        return system.round_up(min(max(SMALLEST_PIECE, int(self.rate * UNSURE_PIECE_S)), 4 << 20))


class Disk:
    def __init__(
        self, readers: Sequence[Reader], threads: int, read_limit: float | None, hooks: Hooks
    ) -> None:
        self._hooks = hooks
        self._read_limit = read_limit
        self._unsure_limit = UNSURE_IN_FLIGHT * len(readers)
        self._queues = {cause: OrderedDict[Load, None]() for cause in get_args(Cause)}
        self._flying = 0
        self._closed = False
        self._lock = Lock()
        self._work = Condition(self._lock)
        self._progress = Condition(self._lock)
        self._drives = [_Drive(reader) for reader in readers]
        self._threads = [
            Thread(target=self._serve, args=(drive,), name="woodstar-read", daemon=True)
            for drive in self._drives * threads
        ]
        for thread in self._threads:
            thread.start()

    @property
    def rate(self) -> float:
        """Bytes a second, as lately seen."""
        return sum(drive.rate for drive in self._drives)

    def submit(self, loads: Sequence[Load]) -> None:
        with self._lock:
            for load in loads:
                self._queues[load.cause][load] = None
            self._work.notify_all()

    def promote(self, load: Load, step: int, owner: Span) -> None:
        """A load that began early is needed now: the rest of it is read as demand."""
        with self._lock:
            if load.cause != "demand" and load in self._queues[load.cause]:
                del self._queues[load.cause][load]
                load.cause, load.step, load.owner = "demand", step, owner
                load.submitted = perf_counter()
                self._queues["demand"][load] = None
                self._work.notify_all()

    def cancel(self, load: Load) -> None:
        """Start no more of it. Pieces in flight still finish."""
        with self._lock:
            self._withdraw(load)

    def wait(self, load: Load) -> None:
        with self._lock:
            while not load.finished:
                self._progress.wait()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for load in list(chain(*self._queues.values())):
                self._withdraw(load)
            self._work.notify_all()
            self._progress.notify_all()
        for thread in self._threads:
            thread.join()

    def _withdraw(self, load: Load) -> None:
        self._queues[load.cause].pop(load, None)
        load.cancelled = True

    def _next_load(self) -> Load | None:
        while not self._closed:
            load = next(chain(*self._queues.values()), None)
            if load and (load.cause == "demand" or load.sure or self._flying < self._unsure_limit):
                return load
            self._work.wait()
        return None

    def _serve(self, drive: _Drive) -> None:
        while True:
            with self._lock:
                load = self._next_load()
                if load is None:
                    return
                unsure = load.cause == "prefetch" and not load.sure
                piece = load.take(drive.unsure_piece if unsure else LARGEST_PIECE)
                if not load.pieces:
                    del self._queues[load.cause][load]
                self._flying += 1
                depth = self._flying
                if self._read_limit:
                    begin = max(drive.busy_until, perf_counter())
                    drive.busy_until = begin + piece.length / self._read_limit
                not_before = drive.busy_until
            try:
                self._read(drive, load, piece, depth, not_before)
            except Exception as error:  # It is raised by whoever waits for the load.
                load.error = error
                self.cancel(load)
            with self._lock:
                self._flying -= 1
                load.flying -= 1
                if load.finished:
                    self._progress.notify_all()

    def _read(self, drive: _Drive, load: Load, piece: Piece, depth: int, end: float) -> None:
        origin = load.step, load.owner.request, load.owner.phase, load.layer, load.expert
        cause, submitted, started = load.cause, load.submitted, perf_counter()
        before = system.thread_device_bytes()
        length = drive.reader.read(piece)
        physical = system.thread_device_bytes() - before
        if (early := end - perf_counter()) > 0:
            sleep(early)
        if cause == "demand":
            drive.rate += 0.1 * (length * depth / (perf_counter() - started) - drive.rate)
        place = drive.reader.files[piece.path].name, piece.offset, length
        self._hooks.emit(Read(*origin, cause, *place, physical, submitted, started, depth))
