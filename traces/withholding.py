"""Takes out of events what spells a request's tokens."""

from collections.abc import Sequence

import numpy as np

from woodstar.traces.columns import Batch, Table
from woodstar.traces.events import DENSE, WITHHELD


def without_ids(batch: Batch, id_routed: Sequence[int]) -> Batch:
    """The layers in `id_routed` look experts up by token id, so they keep counts but no names."""
    return {kind: _without_ids(dict(table), id_routed) for kind, table in batch.items()}


def _without_ids(table: Table, id_routed: Sequence[int]) -> Table:
    if "ids" in table:
        _empty_lists(table, "ids", np.ones(len(table["time"]), np.bool_))
    if "layer" not in table or not id_routed:
        return table
    hidden = np.isin(table["layer"], id_routed)
    if "experts" in table:
        _empty_lists(table, "experts", hidden)
    for name in table.keys() & {"hits", "misses"}:
        table[name] = np.where(hidden.repeat(table[f"{name}_count"]), WITHHELD, table[name])
    if "expert" in table:
        hidden &= table["expert"] != DENSE
        table["expert"] = np.where(hidden, WITHHELD, table["expert"])
    if "offset" in table:
        table["offset"] = np.where(hidden, 0, table["offset"])
    return table


def _empty_lists(table: Table, name: str, rows: np.typing.NDArray[np.bool_]) -> None:
    counts = table[f"{name}_count"]
    table[name], table[f"{name}_count"] = table[name][~rows.repeat(counts)], counts * ~rows
