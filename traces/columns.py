"""A run of events as columns, which is how they are summed, stored and exported.

A list field `x` becomes two columns: `x`, all the lists joined, and `x_count`, their lengths.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from woodstar.traces.events import Event

Table: TypeAlias = dict[str, NDArray[Any]]
Tables: TypeAlias = dict[type[Event], Table]
ColumnType: TypeAlias = Literal["int", "float", "bool", "text", "list"]

DTYPES = {"int": "<i8", "float": "<f8", "bool": "?", "text": "O", "list": "<i4"}
_TYPES: dict[object, ColumnType] = {int: "int", float: "float", bool: "bool", Sequence[int]: "list"}


def schema(kind: type[Event]) -> dict[str, ColumnType]:
    return {field.name: _TYPES.get(field.type, "text") for field in fields(kind)}


def to_columns(events: Iterable[Event]) -> Tables:
    by_kind = defaultdict(list)
    for event in events:
        by_kind[type(event)].append(event)
    return {kind: _table(kind, group) for kind, group in by_kind.items()}


def _table(kind: type[Event], events: list[Event]) -> Table:
    table = {}
    for name, column_type in schema(kind).items():
        values: Iterable[Any] = map(attrgetter(name), events)
        if column_type == "list":
            lists = list(values)
            table[f"{name}_count"] = np.fromiter(map(len, lists), DTYPES["int"])
            values = chain.from_iterable(lists)
        table[name] = np.fromiter(values, DTYPES[column_type])
    return table


def to_events(batch: Tables) -> list[Event]:
    """The events of a batch, in the order of their times."""
    events = []
    for kind, table in batch.items():
        columns = {
            name: [own.tolist() for own in lists_of(table, name)]
            if column_type == "list"
            else table[name].tolist()
            for name, column_type in schema(kind).items()
        }
        times = columns.pop("time")
        rows = zip(times, *columns.values(), strict=True)
        events += [kind(*values, time=time) for time, *values in rows]
    return sorted(events, key=attrgetter("time"))


def join(batches: Iterable[Tables]) -> Tables:
    joined: Tables = {}
    for kind, table in chain.from_iterable(batch.items() for batch in batches):
        if earlier := joined.get(kind):
            table = {name: np.concatenate([earlier[name], table[name]]) for name in table}
        joined[kind] = table
    return joined


def number_texts(column: NDArray[Any]) -> tuple[list[str], NDArray[np.int32]]:
    """A text column's distinct texts, and each row's index among them."""
    # Long runs of rows hold the same object, and its address is far quicker to compare than it is.
    starts = np.flatnonzero(np.diff(np.frombuffer(column.tobytes(), np.intp), prepend=0))
    numbers: dict[str, int] = {}
    runs = np.array([numbers.setdefault(text, len(numbers)) for text in column[starts]], "<i4")
    return list(numbers), runs.repeat(np.diff(starts, append=len(column)))


def lists_of(table: Table, name: str) -> list[NDArray[np.int32]]:
    """A list column, cut back into one array for each event."""
    ends = np.cumsum(table[f"{name}_count"]).tolist()
    return [table[name][start:end] for start, end in zip([0, *ends], ends, strict=False)]
