"""Random weights, pages and backends for the kernel tests."""

from functools import cache
from types import SimpleNamespace

import gguf
import numpy as np

from woodstar.kv.layout import PAGE
from woodstar.pager.tensors import BLOCKS
from woodstar.runtime.backends.base import Placement, Stored
from woodstar.runtime.backends.cpu.build import open_cpu, runnable_instruction_sets

BEST, *OTHER_SETS = runnable_instruction_sets()


@cache
def cpu(*formats, precision="fast", threads=2, isa=BEST):
    return open_cpu(precision, threads, {"F32", *formats}, isa=isa)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def gguf_values(stored):
    kind = gguf.GGMLQuantizationType[stored.format]
    rows = stored.data.copy().reshape(-1, stored.data.size // np.prod(stored.shape[:-1]))
    return gguf.dequantize(rows, kind).reshape(stored.shape).astype(np.float32)


def random_weights(rng, format, *shape):
    """Random bits in every field, keeping the blocks whose weights are of an ordinary size."""
    count, (weights, size) = np.prod(shape), BLOCKS[format]
    if weights == 1:
        data = gguf.quantize(normal(rng, 1, count), gguf.GGMLQuantizationType[format])
    else:
        blocks = rng.integers(0, 256, (4096, size), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf_values(Stored(format, (4096, weights), blocks))).max(axis=1)
        data = rng.choice(blocks[(largest > 0.1) & (largest < 8)], count // weights)
    unaligned = np.empty(data.nbytes + 1, np.uint8)[1:]
    unaligned[:] = data.reshape(-1).view(np.uint8)
    return Stored(format, shape, unaligned)


def resident(expert, parts):
    buffers = tuple(part.data for part in parts)
    addresses = tuple(buffer.ctypes.data for buffer in buffers)
    return SimpleNamespace(expert=expert, buffers=buffers, addresses=addresses)


def scattered_pages(rng, layout, lengths):
    """A pool full of NaN, so that reading an unwritten row shows, and shuffled page tables."""
    most = -(-max(lengths) // PAGE)
    tables = rng.permutation(most * len(lengths)).astype(np.int32).reshape(len(lengths), most)
    return np.full((tables.size, PAGE * layout.position_elements), np.nan, layout.dtype), tables


def placement(lengths, tables, rows=slice(None)):
    positions = np.concatenate([np.arange(n, dtype=np.int32) for n in lengths])
    sequences = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return Placement(positions[rows], sequences[rows], tables)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
