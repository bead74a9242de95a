"""Takes out of events what spells a request's tokens."""

from collections.abc import Sequence

import numpy as np

from woodstar.traces.columns import Table, Tables
from woodstar.traces.events import WITHHELD

# The columns that tell one expert from another, and what stands in their place.
BLANKS: dict[str, int | str] = {
    "file": "",
    "offset": 0,
    **dict.fromkeys(("expert", "experts", "hits", "misses"), WITHHELD),
}


def without_ids(batch: Tables, id_routed: Sequence[int]) -> Tables:
    """The layers in `id_routed` look experts up by token id, so they keep counts but no names."""
    return {kind: table | _replacements(table, id_routed) for kind, table in batch.items()}


def _replacements(table: Table, id_routed: Sequence[int]) -> Table:
    if "ids" in table:
        return {"ids": table["ids"][:0], "ids_count": table["ids_count"] * 0}
    if "layer" not in table or not id_routed:
        return {}
    hidden = np.isin(table["layer"], id_routed) & (table.get("expert", 0) >= 0)
    return {
        name: np.where(hidden.repeat(table.get(f"{name}_count", 1)), BLANKS[name], table[name])
        for name in table.keys() & BLANKS
    }
