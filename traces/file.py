"""The trace file: a run of zstd frames, each one batch of events as columns.

Every frame is whole, checksummed and written at once, so a killed run leaves a readable file and
a reader needs memory for one frame only. A frame holds a line of JSON, then its columns' bytes.
"""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock
from time import perf_counter
from typing import Any, BinaryIO, Self

import numpy as np
import zstandard
from numpy.typing import NDArray

from woodstar.traces import system
from woodstar.traces.columns import DTYPES, Table, Tables, number_texts, schema
from woodstar.traces.errors import WoodstarError
from woodstar.traces.events import NO_REQUEST, RECORDED, TABLE_ROWS, WITHHELD, Event, Route, Stall
from woodstar.traces.hooks import Hooks
from woodstar.traces.outputs import check_output
from woodstar.traces.withholding import without_ids

FORMAT, VERSION = "woodstar-trace", 2
MAX_FRAME_BYTES, MAX_JSON_BYTES = 64 << 20, 1 << 20
MAX_LAYERS, MAX_EXPERTS = 512, 8192
_FEED_BYTES = 1024  # zstd can blow this up to 32 MiB at most
_MALFORMED = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError
_KINDS = {kind.__name__: kind for kind in RECORDED}
_RANGES: dict[object, tuple[int, int]] = {  # by column, or by kind and column
    (Stall, "expert"): (TABLE_ROWS, MAX_EXPERTS),
    "request": (NO_REQUEST, 2**53),
    "layer": (0, MAX_LAYERS),
    "top_k": (1, 2**53),
    **dict.fromkeys(("expert", "experts", "hits", "misses"), (WITHHELD, MAX_EXPERTS)),
}


class TraceWriter:
    """Records `hooks` until closed.

    Unless `ids` asks for them, token ids are left out, and so are the experts of the layers in
    `id_routed`, which follow from the ids alone.
    """

    def __init__(
        self, path: Path, hooks: Hooks, *, ids: bool = False, id_routed: Sequence[int] = ()
    ) -> None:
        self._path, self._hooks, self._ids, self._id_routed = path, hooks, ids, id_routed
        self._own_settings = {"withheld_layers": list(id_routed)} if id_routed and not ids else {}
        self._compressor = zstandard.ZstdCompressor(level=-1, write_checksum=True)
        self._settings: dict[str, Any] | None = None
        self._failure: OSError | None = None
        self._lock, self._closed = Lock(), False  # on a stalled disk, batches outlast `close`
        try:
            if not (path.is_fifo() or path.is_char_device()):  # A stream holds nothing to lose.
                check_output(path, "a trace", _is_readable_trace)
            self._file = system.open_file(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        except OSError as error:
            raise WoodstarError(f"Cannot write the trace {path}: {error.strerror}") from error
        date = datetime.now(UTC).isoformat(timespec="seconds")
        self._write({"format": FORMAT, "version": VERSION, "date": date, "origin": perf_counter()})
        self._subscription = hooks.subscribe_batches(self._write_batch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """A failed write never stops generation: it is raised here."""
        self._subscription.close()
        self._write({"end": True, "dropped": self._subscription.dropped})
        os.close(self._file)
        if self._failure:
            raise WoodstarError(f"The trace {self._path} is cut short: {self._failure.strerror}")

    def _write_batch(self, batch: Tables) -> None:
        tables: dict[str, dict[str, Any]] = {}
        parts = []
        for kind, table in (batch if self._ids else without_ids(batch, self._id_routed)).items():
            columns = tables[kind.__name__] = {}
            for name, values in table.items():
                columns[name] = {"count": len(values)}
                if values.dtype == object:
                    columns[name]["texts"], values = number_texts(values)
                values = _narrowed(values)
                columns[name]["type"] = values.dtype.str
                parts.append(np.ascontiguousarray(values).data)
        self._write({"tables": tables}, parts)

    def _write(self, header: dict[str, Any], parts: Sequence[memoryview] = ()) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = "end" in header
            if self._settings != (settings := self._hooks.settings | self._own_settings):
                header["settings"] = self._settings = settings
            text = json.dumps(header, default=str).encode()
            frame = self._compressor.compress(b"".join([text, b"\n", *parts]))
            try:
                while frame and not self._failure:
                    frame = frame[os.write(self._file, frame) :]
            except OSError as error:
                self._failure = error


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """Integers in the least type that holds them, since compressing is most of a trace's cost."""
    if values.dtype.kind != "i" or not len(values):
        return values
    largest = max(int(values.max()), -1 - int(values.min()))
    return values.astype(np.min_scalar_type(-1 - largest), copy=False)


def is_trace(path: Path) -> bool:
    """Whether the file starts like one."""
    try:
        with path.open("rb") as file:
            return file.read(len(zstandard.FRAME_HEADER)) == zstandard.FRAME_HEADER
    except OSError as error:
        raise WoodstarError(f"Cannot read {path}: {error.strerror}") from error


def _is_readable_trace(path: Path) -> bool:
    try:
        next(Trace(path).batches(), None)
    except WoodstarError:
        return False
    return True


@dataclass
class Trace:
    """A trace on disk. The other fields are filled in as `batches` is read."""

    path: Path
    date: str = ""
    origin: float = 0.0  # when recording began, on the events' clock
    settings: dict[str, Any] = field(default_factory=dict)
    complete: bool = False  # False after a kill or damage: the batches before it are good
    dropped: int = 0  # events that the writer was too slow for

    def batches(self) -> Iterator[Tables]:
        if not is_trace(self.path):
            raise WoodstarError(f"{self.path} is not a Woodstar trace")
        with self.path.open("rb") as file:
            frames = _frames(file)
            try:
                self._begin(_parse(next(frames, b"")[:MAX_JSON_BYTES]))
            except _MALFORMED:
                raise WoodstarError(f"{self.path} is not a Woodstar trace") from None
            for frame in frames:
                try:
                    batch = self._decode(frame)
                except _MALFORMED as error:
                    raise WoodstarError(f"{self.path} holds a malformed batch: {error!r}") from None
                yield batch

    def _begin(self, header: dict[str, Any]) -> None:
        if header["format"] != FORMAT:
            raise ValueError
        if header["version"] not in range(1, VERSION + 1):
            raise WoodstarError(
                f"{self.path} is a trace of version {header['version']!r}; "
                f"this release reads up to version {VERSION}"
            )
        self.date, self.origin = str(header["date"]), float(header["origin"])
        self.settings = dict(header["settings"])

    def _decode(self, frame: bytes) -> Tables:
        position = frame.index(b"\n", 0, MAX_JSON_BYTES) + 1
        header = _parse(frame[:position])
        if "settings" in header:
            self.settings = dict(header["settings"])
        self.complete, self.dropped = "end" in header, int(header.get("dropped", 0))
        batch: Tables = {}
        for kind, columns in header.get("tables", {}).items():
            table: Table = {}
            for name, column in columns.items():
                values = np.frombuffer(frame, np.dtype(column["type"]), column["count"], position)
                position += values.nbytes
                if "texts" in column:
                    values = np.array([str(text) for text in column["texts"]], object)[values]
                table[name] = values
            if kind in _KINDS:  # a later release may add kinds and columns
                _restore(_KINDS[kind], table)
                _check(_KINDS[kind], table)
                batch[_KINDS[kind]] = table
        return batch


def _parse(line: bytes) -> Any:
    return json.loads(line, parse_constant=lambda _: None)  # JSON proper has no NaN or Infinity


def _frames(file: BinaryIO) -> Iterator[bytes]:
    """The whole frames up to the end of the file, or to the first cut or damaged one."""
    decompressor = zstandard.ZstdDecompressor()
    unused = b""
    while True:
        stream, frame = decompressor.decompressobj(), bytearray()
        while not stream.eof:
            data, unused = unused or file.read(_FEED_BYTES), b""
            try:
                frame += stream.decompress(data)
            except zstandard.ZstdError:
                return
            if not data or len(frame) > MAX_FRAME_BYTES:
                return
        unused = stream.unused_data
        yield bytes(frame)


def _restore(kind: type[Event], table: Table) -> None:
    """Widen the integers, and give columns that an earlier release lacked their defaults."""
    types = schema(kind)
    for name, values in table.items():
        if values.dtype.kind == "i":
            table[name] = values.astype(DTYPES["list" if types.get(name) == "list" else "int"])
    for each, column_type in zip(fields(kind), types.values(), strict=True):
        if each.name not in table and each.default is not MISSING and column_type != "list":
            table[each.name] = np.full(len(table["time"]), each.default, DTYPES[column_type])


def _check(kind: type[Event], table: Table) -> None:
    """Readers index arrays with these values, so each must be of its type and in its range."""
    rows = len(table["time"])
    for name, column_type in schema(kind).items():
        values, expected = table[name], rows
        if column_type == "list":
            counts = table[f"{name}_count"]
            if (
                counts.dtype != DTYPES["int"]
                or len(counts) != rows
                or not _within(counts, 0, 2**31)
            ):
                raise ValueError(name)
            expected = counts.sum()
        if not rows or values.dtype != DTYPES[column_type] or values.shape != (expected,):
            raise ValueError(name)
        limits = _RANGES.get((kind, name)) or _RANGES.get(name, (0, 2**53))
        if column_type != "text" and not _within(values, *limits):
            raise ValueError(name)
    if kind is Route and (table["experts_count"] % table["top_k"]).any():
        raise ValueError("top_k")


def _within(values: NDArray[Any], low: int, high: int) -> bool:
    return not len(values) or low <= values.min().item() <= values.max().item() < high
