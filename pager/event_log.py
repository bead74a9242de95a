"""The events that the expert table's kernels write, and their way out as columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.cache import ExpertCache
from woodstar.pager.kernels import table_records as records
from woodstar.traces.columns import DTYPES, Table, Tables, schema
from woodstar.traces.events import PHASES, Event, Evict, Prefetch, Route, Step
from woodstar.traces.hooks import Hooks

# The rings' sizes. A step that needs more makes them grow.
EVENTS, NUMBERS, STEPS = 1 << 14, 1 << 17, 1 << 8
_KINDS = {records.ROUTE: Route, records.PREFETCH: Prefetch, records.EVICT: Evict}
_LISTS = "experts", "hits", "misses"
_PHASES = np.array(PHASES, object)


class EventLog:
    def __init__(self, cache: ExpertCache, hooks: Hooks) -> None:
        self._table, self._hooks = cache.table, hooks
        self._events = self._open("events", EVENTS, records.EVENT)
        self._numbers = self._open("numbers", NUMBERS, np.dtype(np.int32))
        self._steps = self._open("steps", STEPS, records.STEP)
        cache.on("on_full", self._make_room)

    def drain(self) -> Tables:
        """What has happened since the last call. One thread at a time may call it."""
        # Steps are taken first, so that none comes before the events that it holds.
        steps = _take_all(self._table["steps"], self._steps)
        events = _take_all(self._table["events"], self._events)
        batch: Tables = {}
        for number, kind in _KINDS.items() if len(events) else ():
            if len(own := events.compress(events["kind"] == number)):
                batch[kind] = self._columns(kind, own)
        return batch | {Step: self._columns(Step, steps)} if len(steps) else batch

    def _columns(self, kind: type[Event], events: NDArray[Any]) -> Table:
        table = {"phase": _PHASES[events["phase"]]}
        for name, column_type in schema(kind).items():
            if column_type == "list":
                table[f"{name}_count"] = events[f"{name}_count"].astype(DTYPES["int"])
            elif column_type != "text":
                table[name] = events[name].astype(DTYPES[column_type])
        if kind is Route:
            counts = np.stack([table[f"{name}_count"] for name in _LISTS], axis=1).ravel()
            numbers = _take(self._table["numbers"], self._numbers, counts.sum())
            lists = np.tile(np.arange(len(_LISTS), dtype=np.int8), len(events)).repeat(counts)
            table |= {name: numbers[lists == index] for index, name in enumerate(_LISTS)}
        return table

    def _open(self, name: str, size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Give an empty ring new memory."""
        ring, array = self._table[name], np.zeros(1 << (size - 1).bit_length(), dtype)
        ring["address"], ring["size"] = array.ctypes.data, len(array)
        return array

    def _make_room(self, events: int, numbers: int, steps: int, _: int) -> None:
        self._hooks.flush()
        if events > len(self._events):
            self._events = self._open("events", events, self._events.dtype)
        if numbers > len(self._numbers):
            self._numbers = self._open("numbers", numbers, self._numbers.dtype)
        if steps > len(self._steps):
            self._steps = self._open("steps", steps, self._steps.dtype)


def _take_all(ring: Any, array: NDArray[Any]) -> NDArray[Any]:
    return _take(ring, array, ring["written"] - ring["taken"])


def _take(ring: Any, array: NDArray[Any], count: int) -> NDArray[Any]:
    start = ring["taken"] % len(array)
    taken = np.concatenate(
        [array[start : start + count], array[: max(start + count - len(array), 0)]]
    )
    ring["taken"] += count
    return taken
