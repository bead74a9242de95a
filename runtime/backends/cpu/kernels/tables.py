"""The exact float32 values of some of a matrix's rows."""

import numpy as np

from woodstar.runtime.backends.cpu.kernels.thread_pool import thread_at
from woodstar.runtime.backends.cpu.sizes import STRIP
from woodstar.traces.jit import Bytes, Indices, Rows, address, call, ceil_div, copy, floats, kernel


@kernel
def expand(
    leader: int,
    loop: int,
    weights: int,
    size: int,
    scaled_columns: int,
    scale_bytes: int,
    factor: float,
    count: int,
    data: Bytes,
    scales: Bytes,
    rows: Indices,
    out: Rows,
) -> None:
    """`data` has `count` rows, in blocks of `weights` values and `size` bytes.

    A row's last block may be short. Each `scale_bytes` of `scales` cover `scaled_columns`.
    """
    me, width, scale = thread_at(leader, 0), out.shape[1], np.float32(factor)
    row_bytes, scale_row_bytes = len(data) // count, len(scales) // count
    if len(out) != len(rows) or row_bytes * weights != width * size:
        raise ValueError("expand: these bytes are not weights of that shape")
    in_row, expanded = ceil_div(width, weights), floats(me.unpacked)
    for first in range(0, len(rows) * in_row, STRIP):
        blocks = min(STRIP, len(rows) * in_row - first)
        for lane in range(blocks):
            row, block = divmod(first + lane, in_row)
            if not 0 <= rows[row] < count:
                raise IndexError("a row lies outside its table")
            source = address(data) + rows[row] * row_bytes + block * size
            copy(me.padded + lane * size, source, min(size, row_bytes - block * size))
            if scaled_columns:
                start = block * weights // scaled_columns * scale_bytes
                source = address(scales) + rows[row] * scale_row_bytes + start
                copy(me.row + 4 * lane, source, min(4, scale_row_bytes - start))
        call(loop, me.padded, me.row, blocks, me.unpacked)
        for lane in range(blocks):
            row, block = divmod(first + lane, in_row)
            target = floats(address(out[row]) + 4 * block * weights)
            for i in range(min(weights, width - block * weights)):
                target[i] = expanded[i * STRIP + lane] * scale
