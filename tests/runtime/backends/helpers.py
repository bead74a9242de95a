"""Random weights, pages and backends for the kernel tests."""

from functools import cache
from types import SimpleNamespace

import gguf
import numpy as np
import torch

from woodstar.kv.layout import PAGE
from woodstar.pager.formats.tensors import BLOCKS, SCALES
from woodstar.runtime.backends.base import Placement, Stored
from woodstar.runtime.backends.cpu.build import open_cpu, runnable_instruction_sets

BEST, *OTHER_SETS = runnable_instruction_sets()


@cache
def cpu(*formats, precision="fast", threads=2, isa=BEST):
    return open_cpu(precision, threads, {"F32", *formats}, isa=isa)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def scaled_values(stored):
    """From torch's 8-bit types and gguf's E2M1 table."""
    format, rows, columns = SCALES[stored.format]
    kind = {"F32": torch.float32, "BF16": torch.bfloat16, "F8_E8M0": torch.float8_e8m0fnu}[format]
    scales, data = torch.tensor(stored.scales).view(kind).float().numpy(), stored.data
    if stored.format.startswith("FP8"):
        codes = torch.tensor(data).view(torch.float8_e4m3fn).float().numpy()
    else:
        table = (
            np.arange(-8, 8) if stored.format == "INT4" else np.array(gguf.quants.MXFP4.kvalues) / 2
        )
        codes = table[np.stack([data & 15, data >> 4], axis=1)].astype(np.float32)
    codes = codes.reshape(-1, stored.shape[-1])
    row, column = np.indices(codes.shape)
    scales = scales.reshape(-(-len(codes) // rows), -1)[row // rows, column // columns]
    return (codes * scales).reshape(stored.shape)


def random_scaled(rng, format, shape):
    kind, rows, columns = SCALES[format]
    count = -(-np.prod(shape[:-1]) // rows) * -(-shape[-1] // columns)
    data = rng.integers(0, 256, np.prod(shape) // (2 if rows == 1 else 1), np.uint8)
    if rows > 1:
        data[data & 127 == 127] = 0  # E4M3's NaN
    scales = (rng.uniform(0.1, 0.4, count) / (1 if rows == 1 else 64)).astype(np.float32)
    bits = scales.view(np.uint32)
    stored = {
        "F32": bits,
        "BF16": (bits >> 16).astype(np.uint16),
        "F8_E8M0": (bits >> 23).astype(np.uint8),
    }
    return Stored(format, shape, data, stored[kind].view(np.uint8))


def true_values(stored):
    if stored.format in SCALES:
        return scaled_values(stored)
    kind = gguf.GGMLQuantizationType[stored.format]
    rows = stored.data.copy().reshape(-1, stored.data.size // np.prod(stored.shape[:-1]))
    return gguf.dequantize(rows, kind).reshape(stored.shape).astype(np.float32)


def random_weights(rng, format, *shape):
    """Random bits in every field, keeping the blocks whose weights are of an ordinary size."""
    if format in SCALES:
        return random_scaled(rng, format, shape)
    count, (weights, size) = np.prod(shape), BLOCKS[format]
    if weights == 1:
        data = gguf.quantize(normal(rng, 1, count), gguf.GGMLQuantizationType[format])
    else:
        blocks = rng.integers(0, 256, (4096, size), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(true_values(Stored(format, (4096, weights), blocks))).max(axis=1)
        data = rng.choice(blocks[(largest > 0.1) & (largest < 8)], count // weights)
    unaligned = np.empty(data.nbytes + 1, np.uint8)[1:]
    unaligned[:] = data.reshape(-1).view(np.uint8)
    return Stored(format, shape, unaligned)


def resident(expert, parts):
    buffers = tuple(part.data for part in parts)
    buffers += tuple(part.scales for part in parts if part.scales is not None)
    return SimpleNamespace(expert=expert, buffers=buffers)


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
