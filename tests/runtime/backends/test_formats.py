"""Each weight format against gguf's dequantiser or torch's types, on each instruction set."""

import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.runtime.backends.helpers import (
    BEST,
    OTHER_SETS,
    cpu,
    normal,
    random_weights,
    relative_error,
    true_values,
)
from tests.support import peer
from woodstar.pager.formats.tensors import BLOCKS, SCALES, TRANSPOSED
from woodstar.runtime.backends import FORMATS
from woodstar.runtime.backends.base import Stored
from woodstar.runtime.backends.cpu.build import host_target
from woodstar.runtime.backends.cpu.codegen import library
from woodstar.runtime.backends.cpu.codegen.library import Target, Unit, optimised

# Between them these take every path of the arithmetic. The rest take long to compile for each set.
VARIED = {"Q4_K", "Q8_0", "Q5_1", "MXFP4", "BF16", "IQ2_XS", "IQ3_XXS", "FP4_E4M3"}
# These differ from a set that is also run in one instruction: that for bfloat16, or for bytes.
VARIED_BY_SET = {"avx512-vnni": {"BF16"}, "avx-vnni": {"Q4_K", "Q8_0"}}
CASES = [(format, BEST) for format in sorted(FORMATS)] + [
    pytest.param(
        format, isa, marks=() if format in VARIED_BY_SET.get(isa, VARIED) else pytest.mark.real
    )
    for isa in OTHER_SETS
    for format in sorted(FORMATS)
]


def test_every_listed_format_has_a_kernel():
    assert set(library.FORMATS) == FORMATS


@pytest.mark.parametrize(("format", "isa"), CASES)
def test_dequantising_is_exact(format, isa):
    stored = random_weights(np.random.default_rng(0), format, 1237, 512)  # covers a whole grid
    np.testing.assert_array_equal(cpu(format, isa=isa).dequantise(stored), true_values(stored))


@pytest.mark.parametrize(("format", "isa"), CASES)
def test_rows_that_are_looked_up_are_exact(format, isa):
    rng, backend = np.random.default_rng(0), cpu(format, isa=isa)
    width = 3 * BLOCKS[format][0] if BLOCKS[format][0] > 1 else 77  # whose last block is short
    stored = replace(random_weights(rng, format, 40, width), factor=0.3)
    rows = rng.integers(0, 40, 70, np.int32)
    if format in TRANSPOSED or SCALES.get(format, ("", 1))[1] > 1:
        with pytest.raises(ValueError, match="cannot be read by the row"):
            backend.look_up(stored, rows)
        return
    expected = true_values(replace(stored, factor=1.0))[rows] * np.float32(0.3)
    np.testing.assert_array_equal(backend.look_up(stored, rows), expected)
    for outside in -1, 40:
        with pytest.raises(IndexError):
            backend.look_up(stored, np.array([outside], np.int32))


@pytest.mark.real
@pytest.mark.parametrize("format", ["NVFP4", "Q2_0", "Q1_0", "F8_E4M3"])
def test_any_bytes_have_the_values_that_ggml_gives_them(format):
    (weights, size), count = BLOCKS[format], 2**20
    data = np.random.default_rng(0).integers(0, 256, count // weights * size, np.uint8)
    stored, expected = Stored(format, (1, count), data), np.empty((1, count), np.float32)
    ggml = ctypes.CDLL(peer.program("libggml-base.so"))
    ggml[f"dequantize_row_{format.lower()}"](data.ctypes, expected.ctypes, ctypes.c_int64(count))
    finite = np.isfinite(expected) & (np.abs(expected) < 2**15)
    with np.errstate(invalid="ignore"):
        for found in cpu(format).dequantise(stored), true_values(stored):
            np.testing.assert_array_equal(found[finite], expected[finite])
    assert finite.mean() > 0.9


@pytest.mark.parametrize(("format", "isa"), CASES)
def test_a_product_is_right_and_ignores_its_batch(format, isa):
    rng, backend = np.random.default_rng(1), cpu(format, isa=isa)
    block, fewest = (32, 32) if format in TRANSPOSED else (BLOCKS[format][0], 5)
    for outputs, least in (fewest, 24), (64, 288), (147, 600):
        inputs = -(-least // block) * block
        stored = replace(random_weights(rng, format, outputs, inputs), factor=outputs / 64)
        # Values that int8 and bfloat16 hold exactly, so that only a fault can cause an error.
        x = rng.integers(-127, 128, (19, inputs)).astype(np.float32)
        x[:, ::32] = 127
        x *= np.repeat(2.0 ** rng.integers(-9, -5, (19, 3)), 256, axis=1)[:, :inputs]
        matrix = backend.matrix(stored)
        assert (
            relative_error(backend.linear(x, matrix), x @ true_values(stored).T.astype(float))
            < 2e-6
        )

        x = normal(rng, 19, inputs)
        whole = backend.linear(x, matrix)
        assert relative_error(whole, x @ true_values(stored).T) < 0.012
        for size in 1, 2, 3, 7:
            pieces = [backend.linear(x[i : i + size], matrix) for i in range(0, len(x), size)]
            assert np.concatenate(pieces).tobytes() == whole.tobytes()


@pytest.mark.parametrize("format", ["Q4_K", "Q8_0", "BF16", "FP8", "FP4"])
def test_f32_precision_does_not_round_activations(format):
    rng, backend = np.random.default_rng(2), cpu(format, precision="f32")
    stored, x = random_weights(rng, format, 40, 512), normal(rng, 11, 512)
    expected = x @ true_values(stored).T.astype(float)
    assert relative_error(backend.linear(x, backend.matrix(stored)), expected) < 1e-6


@pytest.mark.parametrize("format", ["Q4_K", "Q8_0", "F32", "BF16", "FP8", "FP4"])
def test_a_matrix_of_one_row_is_right_and_ignores_its_batch(format):
    rng, backend = np.random.default_rng(3), cpu(format)
    stored, x = random_weights(rng, format, 1, 512), rng.integers(-127, 128, (5, 512)).astype("f4")
    x[:, ::32] = 127
    whole = backend.linear(x, matrix := backend.matrix(stored))
    assert relative_error(whole, x @ true_values(stored).T.astype(float)) < 1e-5
    for rows in 1, 2:
        assert backend.linear(x[:rows], matrix).tobytes() == whole[:rows].tobytes()


@pytest.mark.parametrize(
    "format", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q8_0", "BF16"]
)
def test_one_token_meets_long_rows_with_the_bits_of_a_batch(format):
    rng, backend = np.random.default_rng(4), cpu(format)
    sizes = (70, 1312), (32, 2880), (33, 4096), (5, 4640), (40, 5120), (32, 16384), (32, 65536)
    for outputs, least in sizes:
        inputs = least + -least % BLOCKS[format][0]
        matrix = backend.matrix(random_weights(rng, format, outputs, inputs))
        x = normal(rng, 5, inputs)
        assert backend.linear(x[:1], matrix).tobytes() == backend.linear(x, matrix)[:1].tobytes()


@pytest.mark.parametrize("format", ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ3_S"])
def test_grids_are_read_alike_without_the_byte_permutes(format):
    """The other tests take them wherever this CPU has them, and the first AVX-512 CPUs do not."""
    target = replace(host_target(BEST), permutes_bytes=False)
    loops = library.Library(library.compile_unit(Unit(format), target), target)
    stored = random_weights(np.random.default_rng(0), format, 1024, 256)
    found = np.empty((32, 256, 32), np.float32)
    expand = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(loops["expand"])
    for blocks, out in zip(stored.data.reshape(32, -1), found, strict=True):
        expand(blocks.ctypes.data, 0, 32, out.ctypes.data)
    np.testing.assert_array_equal(found.swapaxes(1, 2).reshape(-1, 256), true_values(stored))


def assembly(unit, target):
    return target.machine().emit_assembly(optimised(unit, target))


@pytest.mark.parametrize(
    ("unit", "instruction"),
    [
        (Unit("Q4_K"), "sdot"),
        (Unit("NVFP4"), "sdot"),
        (Unit("IQ2_XXS"), "tbl"),
        (Unit("F16"), "fcvtl"),
        (Unit(), "fmla"),
    ],
)
def test_neon_compiles_for_aarch64(unit, instruction):
    assert instruction in assembly(unit, Target("neon", "aarch64-unknown-linux-gnu", "generic"))


def test_avx2_uses_no_later_instruction():
    code = assembly(Unit("Q4_0"), Target("avx2", "x86_64-unknown-linux-gnu", "znver5"))
    assert "vpmaddubsw" in code
    assert "zmm" not in code and "vpdpbusd" not in code


@pytest.mark.parametrize("has_them", [False, True])
def test_byte_permutes_are_used_only_where_the_cpu_has_them(has_them):
    target = Target("avx512-vnni", "x86_64-unknown-linux-gnu", "znver5", permutes_bytes=has_them)
    assert bool(re.search(r"vperm(i2|t2)?b", assembly(Unit("IQ2_XXS"), target))) == has_them
