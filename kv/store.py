"""The automatic store: state on disk that any prompt finds by its keys alone.

It holds only exact state, apart for each set of weights and arithmetic, and is never trusted:
whatever is missing or damaged is computed again. Every call blocks, any number of threads and
processes may make them at once, and a fault of the disk is reported in the result, never raised.
"""

import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from time import perf_counter, time_ns
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from woodstar.kv import files
from woodstar.kv.header import RUN, Header
from woodstar.kv.keys import common_prefix, untainted
from woodstar.kv.layout import Identity, StateLayout
from woodstar.kv.records import gather
from woodstar.kv.resume import Transfer, account, resume
from woodstar.kv.runs import DIGEST_BYTES, LONGEST, Names, Run, digest_of
from woodstar.kv.shelf import MANIFEST, Shelf
from woodstar.kv.snapshot import Snapshot
from woodstar.kv.state import State
from woodstar.traces.events import NO_REQUEST, KvLoad, KvSave
from woodstar.traces.hooks import Hooks


@dataclass(frozen=True, slots=True)
class Manifest:
    """What a space's files are of, for listing and exporting them without the model."""

    identity: Identity
    layout: StateLayout
    version: Literal[1] = 1


@dataclass(slots=True)
class _Pass:
    """One conversation's way through the store's files."""

    time_ns: int = field(default_factory=time_ns)
    paths: list[Path] = field(default_factory=list)
    positions: int = 0  # written
    bytes: int = 0

    def through(self, path: Path) -> None:
        self.paths.append(path)
        with suppress(OSError):  # a read-only store is still read
            os.utime(path, ns=(self.time_ns, self.time_ns), follow_symlinks=False)


class Store:
    def __init__(
        self,
        folder: Path | str,
        layout: StateLayout,
        identity: Identity,
        capacity: int,
        hooks: Hooks | None = None,
    ) -> None:
        self.folder, self._layout, self._capacity = Path(folder), layout, capacity
        self._hooks, self._shelf = hooks, Shelf(self.folder)
        self._header = Header.native(layout, RUN)
        self._manifest = files.seal(Manifest(identity, layout))
        named = repr((identity.weights, identity.arithmetic, self._header.pack(0))).encode()
        self._space = self.folder / blake2b(named, digest_size=DIGEST_BYTES).hexdigest()

    def lookup(self, keys: Sequence[int]) -> int:
        """The longest saved prefix of a prompt that leaves a position to feed. Reads no rows."""
        return self._longest(self._names(keys[:-1]))

    def restore(self, state: State, keys: Sequence[int], request: int = NO_REQUEST) -> Transfer:
        """Extend a state that holds a prefix of the prompt to the length that `lookup` gives."""
        began, names, start = perf_counter(), self._names(keys[:-1]), len(state)
        length = self._longest(names)
        if length <= start or common_prefix(state.keys, keys) < start:
            return Transfer()
        visit = _Pass()

        def snapshot_at(end: int) -> Snapshot | None:
            snapshot = names.snapshot(end)
            if not snapshot.path.exists():
                return None
            if not snapshot.intact():
                _discard(snapshot.path)
                return None
            visit.through(snapshot.path)
            return snapshot

        batches = names.rows(start, length, visit.through, _discard)
        done = resume(state, keys[:length], batches, snapshot_at, f"the store in {self.folder}")
        return account(self._hooks, KvLoad, request, done, began)

    def save(self, state: State, request: int = NO_REQUEST) -> Transfer:
        """Write what the store lacks of a state that nobody changes meanwhile, such as a fork."""
        began, length = perf_counter(), state.shareable
        state.snapshot()
        ends = [end for end in state.snapshots if end <= length]
        if self._layout.carried:
            length = max(ends, default=0)
        names, visit, problem = self._names(state.keys[:length]), _Pass(), None
        try:
            self._save_rows(state, names, visit)
            for end in reversed(ends):
                values = state.pool.slots.array[state.snapshots[end]]
                self._save_snapshot(names.snapshot(end), values, visit)
        except OSError as error:
            problem = f"the store in {self.folder} could not save: {files.cause(error)}"
        done = Transfer(visit.positions, visit.bytes, problem)
        return account(self._hooks, KvSave, request, done, began)

    def _names(self, keys: Sequence[int]) -> Names:
        return Names(self._space, keys[: untainted(keys)])

    def _longest(self, names: Names) -> int:
        length = sum(matched for _, matched in names.walk())
        # One failed look costs microseconds, for a position that must then be computed anyway.
        while self._layout.carried and length and not names.snapshot(length).path.exists():
            length -= 1
        return length

    def _save_rows(self, state: State, names: Names, visit: _Pass) -> None:
        start = _follow(names, 0, visit)
        while start < len(names):
            with self._shelf.locked():
                start = _follow(names, start, visit)  # another writer may have been quicker
                if start < len(names):
                    start += self._write_run(state, names, start, visit)

    def _write_run(self, state: State, names: Names, start: int, visit: _Pass) -> int:
        # Short beside the capacity, so that a small store keeps the start of a long sequence.
        longest = max(self._capacity // 8 // self._header.record.itemsize, 1)
        stop = min(len(names), start + longest, start - start % LONGEST + LONGEST)
        path, size = names.run(start), Run.file_bytes(self._header, stop - start)
        self._make_room(size, visit)
        parent = digest_of(visit.paths[-1]) if visit.paths else ""
        rows = gather(state, start, stop, self._header)
        Run.write(path, self._header, parent, names.fingerprints[start:stop], rows)
        visit.through(path)
        visit.positions += stop - start
        visit.bytes += size
        return stop - start

    def _save_snapshot(self, snapshot: Snapshot, values: NDArray[np.float32], visit: _Pass) -> None:
        with self._shelf.locked():
            if not snapshot.path.exists():
                self._make_room(Snapshot.file_bytes(values), visit)
                snapshot.write(values, sync=False)
                visit.bytes += Snapshot.file_bytes(values)
            visit.through(snapshot.path)

    def _make_room(self, size: int, visit: _Pass) -> None:
        if self._space.is_symlink():
            raise OSError(errno.ELOOP, f"{self._space.name} is a link")
        self._shelf.admit(size, self._capacity, visit.paths)
        self._space.mkdir(0o700, exist_ok=True)
        with suppress(OSError), files.open_plain(self._space / MANIFEST) as file:
            if file.read(len(self._manifest)) == self._manifest:
                return
        with files.replacing(self._space / MANIFEST, sync=False) as file:
            file.write(self._manifest)


def _follow(names: Names, start: int, visit: _Pass) -> int:
    for run, matched in names.walk(start):
        visit.through(run.path)
        start += matched
    return start


def _discard(path: Path) -> None:
    """Remove a damaged file, or saves would go on taking it for saved."""
    with suppress(OSError):
        path.unlink()
