"""`extensions.selection` as kernels. A task scores one segment of one row's keys."""

from typing import TYPE_CHECKING

import numpy as np

from woodstar.kv.layout import Plane
from woodstar.runtime.backends.base import Floats, Ints
from woodstar.runtime.backends.cpu.kernels.indexer import rank, score_rows, segments_to_score
from woodstar.runtime.backends.cpu.kernels.pages import cache_at, plane_at, visible_rows
from woodstar.runtime.backends.cpu.kernels.thread_pool import parallel, thread_at
from woodstar.runtime.backends.cpu.kv_view import CpuKvView
from woodstar.runtime.backends.cpu.sizes import SEGMENT, SHARED_BYTES
from woodstar.traces import jit
from woodstar.traces.jit import (
    Heads,
    IndexRows,
    Indices,
    Record,
    Rows,
    ceil_div,
    floats,
    inner,
    integers,
    kernel,
    on_stack,
)

if TYPE_CHECKING:
    from woodstar.runtime.backends.cpu.backend import CpuBackend

_INT = np.dtype(np.int32)
_EVERY_BLOCK = np.empty((0, 0), _INT)
_listing = on_stack(4 * SEGMENT)


@kernel
def spread(blocks: IndexRows, positions: Indices, size: int, out: IndexRows) -> None:
    rows, most = blocks.shape
    if len(positions) != rows or out.shape != (rows, (most + 1) * size - 1):
        raise ValueError("spread: shapes differ")
    for row in range(rows):
        whole, tail = divmod(positions[row] + 1, size)
        count = min(whole, most)
        for index in range(count):
            for i in range(size):
                out[row, index * size + i] = blocks[row, index] * size + i
        for i in range(out.shape[1] - count * size):
            out[row, count * size + i] = whole * size + i if i < tail else -1


@inner
def _candidates(cache: Record, keys: Record, row: int, size: int, blocks: IndexRows) -> int:
    """How many keys a row scores. Of its blocks, only the last can be partly visible."""
    visible = visible_rows(cache, keys, row)
    left_out = max(ceil_div(visible, size) - blocks.shape[1], 0) if blocks.size else 0
    return visible - left_out * size


@inner
def _key(blocks: IndexRows, row: int, size: int, candidate: int) -> int:
    return int(blocks[row, candidate // size] * size + candidate % size)


@parallel
def _score(
    me: Record,
    task: int,
    cache: Record,
    keys: Record,
    first_row: int,
    segments: int,
    q: Heads,
    weights: Rows,
    size: int,
    blocks: IndexRows,
) -> None:
    row, start = first_row + task // segments, task % segments * SEGMENT
    count, listed = min(SEGMENT, _candidates(cache, keys, row, size, blocks) - start), _listing()
    for i in range(count if blocks.size else 0):
        integers(listed)[i] = _key(blocks, row, size, start + i)
    if count > 0:
        start, listed = (0, listed) if blocks.size else (start, 0)
        totals = me.shared + 4 * SEGMENT * task
        score_rows(me, cache, keys, row, start, count, listed, q, weights, totals)


@parallel
def _keep(
    me: Record,
    task: int,
    cache: Record,
    keys: Record,
    first_row: int,
    step: int,
    size: int,
    blocks: IndexRows,
    out: IndexRows,
) -> None:
    row, at = first_row + task, me.shared + task * step
    count = _candidates(cache, keys, row, size, blocks)
    if blocks.size:
        rank(at, count, out, row)
        for i in range(min(count, out.shape[1])):
            out[row, i] = _key(blocks, row, size, out[row, i])
        return
    scores, latest = floats(at), ceil_div(count, size) - 1
    for block in range(latest):
        best = scores[block * size]
        for i in range(1, size):
            best = max(best, scores[block * size + i])
        scores[block] = best
    scores[max(latest, 0)] = np.inf
    rank(at, latest + 1, out, row)


@kernel
def choose(
    leader: int,
    cache_address: int,
    plane_address: int,
    q: Heads,
    weights: Rows,
    size: int,
    blocks: IndexRows,
    out: IndexRows,
) -> None:
    """The best keys within `blocks`, or the best blocks if there are none yet."""
    me, cache, keys = thread_at(leader, 0), cache_at(cache_address, 0), plane_at(plane_address, 0)
    rows, segments = len(q), segments_to_score(cache, keys, q, weights, out)
    if size < 1 or (blocks.size and len(blocks) != rows):
        raise ValueError("select: the blocks are for other rows")
    for row in range(len(blocks)):
        count, visible = _candidates(cache, keys, row, size, blocks), visible_rows(cache, keys, row)
        for first in range(0, count, size):
            last = _key(blocks, row, size, min(first + size, count) - 1)
            if not 0 <= last < visible:
                raise ValueError("select: a block is not visible")
    if blocks.size:
        segments = min(segments, ceil_div(blocks.shape[1] * size, SEGMENT))
    step = 4 * SEGMENT * segments
    for first in range(0, rows, SHARED_BYTES // step):
        count = min(SHARED_BYTES // step, rows - first)
        _score(me, count * segments, cache, keys, first, segments, q, weights, size, blocks)
        _keep(me, count, cache, keys, first, step, size, blocks, out)


class Operations:
    def __init__(self, backend: "CpuBackend") -> None:
        self._backend, self._leader = backend, backend.leader

    def spread(self, blocks: Ints, positions: Ints, size: int) -> Ints:
        out = jit.empty((len(blocks), (blocks.shape[1] + 1) * size - 1), _INT)
        spread(blocks, positions, size, out)
        return out

    def best_blocks(
        self, cache: CpuKvView, queries: Floats, weights: Floats, keys: Plane, size: int, count: int
    ) -> Ints:
        return self.select_within(cache, queries, weights, keys, size, _EVERY_BLOCK, count)

    def select_within(
        self,
        cache: CpuKvView,
        queries: Floats,
        weights: Floats,
        keys: Plane,
        size: int,
        blocks: Ints,
        top_k: int,
    ) -> Ints:
        out = jit.empty((len(queries), top_k), _INT)
        choose(self._leader, cache.address, cache.planes[keys], queries, weights, size, blocks, out)
        return out
