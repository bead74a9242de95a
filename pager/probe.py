"""How fast this disk gives a model's experts, measured by paging them."""

from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import numpy as np

from woodstar.pager.pager import Pager
from woodstar.pager.slots import ExpertExtents, geometry_of

PROBE_BYTES = 128 << 20


def disk_rate(
    extents: ExpertExtents, seconds: float = 0.2, *, mirrors: Sequence[Path] = ()
) -> float:
    """Bytes a second for direct reads of random experts. Takes up to about 128 MiB meanwhile."""
    geometry = geometry_of(extents)
    capacity = max(geometry.smallest_capacity, min(PROBE_BYTES, geometry.full_capacity // 4))
    batch = min(geometry.experts, max(1, PROBE_BYTES // max(geometry.sizes.values())))
    random = np.random.default_rng()
    with Pager(extents, capacity, policy="lru", prefetch=False, mirrors=mirrors) as pager:
        deadline = perf_counter() + seconds
        rates: list[float] = []
        read = 0
        while not rates or perf_counter() < deadline:
            layer = int(random.choice(list(extents)))
            experts = random.choice(geometry.experts, (1, batch), replace=False).astype(np.int32)
            began, before = perf_counter(), read
            for _ in pager.fetch(layer, experts):
                pass
            elapsed = perf_counter() - began
            read = pager.hooks.totals.overall().expert_bytes_read
            rates.append((read - before) / elapsed)
    return float(np.median(rates))  # the first rounds also pay for fresh memory
