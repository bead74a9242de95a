"""Kernels for `backends.extensions.recurrent`.

Prefill and decode run the same code for a row. Lanes are columns of the output, so neither the
vectors' width nor the split between threads changes a bit.
"""

import numpy as np
from llvmlite import ir

from woodstar.runtime.backends.base import Floats
from woodstar.runtime.backends.cpu.backend import CpuBackend
from woodstar.runtime.backends.cpu.codegen.emitter import F32, I64, Value, Variable
from woodstar.runtime.backends.cpu.codegen.isa import Portable
from woodstar.runtime.backends.cpu.kernels.emitted import emitted, exp, sigmoid, softplus
from woodstar.runtime.backends.cpu.kernels.rowwise import stage
from woodstar.runtime.backends.cpu.kernels.thread_pool import parallel, thread_at
from woodstar.runtime.backends.extensions.recurrent import (
    LENGTH_EPS,
    MAX_KEY_WIDTH,
    MAX_TAPS,
    DeltaRule,
    Recurrent,
)
from woodstar.traces.jit import (
    Heads,
    Record,
    Rows,
    Vector,
    address,
    call,
    ceil_div,
    clear,
    copy,
    floats,
    inner,
    kernel,
    padded,
)

_COLUMNS = 512  # that one task convolves, so that their taps and history stay in the first cache
_TILES = (64, 16, 1)  # columns of a head's state that are updated together


@parallel
def _convolve(me: Record, task: int, x: Rows, taps: Rows, history: int, silu: bool) -> None:
    """The history is a ring while rows pass, and is put in order at the end."""
    start, kept = task * _COLUMNS, len(taps) - 1
    count, total = min(_COLUMNS, x.shape[1] - start), floats(me.row)
    size = 4 * count
    for age in range(kept):
        copy(me.padded + age * size, history + 4 * (age * x.shape[1] + start), size)
    for row in range(len(x)):
        at = address(x[row]) + 4 * start
        copy(me.padded + (row + kept) % len(taps) * size, at, size)
        clear(me.row, size)
        for tap in range(len(taps)):
            values = floats(me.padded + (row + tap) % len(taps) * size)
            weights = floats(address(taps[tap]) + 4 * start)
            for i in range(count):
                total[i] += values[i] * weights[i]
        if silu:
            for i in range(count):
                floats(at)[i] = total[i] * sigmoid(total[i])
        else:
            copy(at, me.row, size)
    for age in range(kept):
        latest = me.padded + (len(x) + age) % len(taps) * size
        copy(history + 4 * (age * x.shape[1] + start), latest, size)


@kernel
def convolve(leader: int, x: Rows, taps: Rows, history: Vector, silu: bool) -> None:
    width = x.shape[1]
    if taps.shape[1] != width or len(history) != (len(taps) - 1) * width or len(taps) > MAX_TAPS:
        raise ValueError("convolve: shapes differ")
    address(x), address(taps)
    _convolve(thread_at(leader, 0), ceil_div(width, _COLUMNS), x, taps, address(history), silu)


@emitted
def _advance(
    v: Portable,
    state: Value,
    height: Value,
    width: Value,
    factors: Value,
    values: Value,
    strength: Value,
    out: Value,
) -> None:
    """One row of one head. `factors` holds the query, the key, the decay and key * decay."""

    def tile(column: Value, lanes: int) -> None:
        kind = ir.VectorType(F32, lanes)

        def factor(which: int, index: Value) -> Value:
            return v.load(factors + (height * which + index) * 4, F32).repeat(lanes)

        def fma(a: Value, b: Value, total: Value) -> Value:
            return v.native(f"llvm.fmuladd.v{lanes}f32", kind, a, b, total)

        recalled, result = Variable(v.constant(kind)), Variable(v.constant(kind))
        with v.loop(height) as i:
            old = v.load(state + (i * width + column) * 4, kind)
            recalled.value = fma(old, factor(3, i), recalled.value)
        change = (v.load(values + column * 4, kind) - recalled.value) * strength
        with v.loop(height) as i:
            at = state + (i * width + column) * 4
            new = fma(change, factor(1, i), v.load(at, kind) * factor(2, i))
            v.store(at, new)
            result.value = fma(new, factor(0, i), result.value)
        v.store(out + column * 4, result.value)

    column = Variable(v.constant(I64))
    for lanes in _TILES:
        with v.repeat(lambda: width - column.value > lanes - 1):  # noqa: B023
            tile(column.value, lanes)
            column.value += lanes


@inner
def _resize(me: Record, source: int, width: int, length: float, target: int) -> None:
    stage(me, source, width)
    call(me.sum_squares, me.row, padded(width), me.sums)
    factor = np.float32(length / np.sqrt(floats(me.sums)[0] + LENGTH_EPS))
    for i in range(width):
        floats(target)[i] = floats(source)[i] * factor


@inner
def _decay(source: int, bias: int, count: int, rate: np.float32, floor: float, target: int) -> None:
    forget, offsets, decay = floats(source), floats(bias), floats(target)
    if floor:
        for i in range(count):
            decay[i] = exp(np.float32(floor) * sigmoid(rate * (forget[i] + offsets[i])))
    else:
        for i in range(count):
            decay[i] = exp(-rate * softplus(forget[i] + offsets[i]))


@parallel
def _delta_rule(
    me: Record,
    head: int,
    qkv: Rows,
    forget: Rows,
    beta: Rows,
    rate: Vector,
    bias: Vector,
    floor: float,
    key_heads: int,
    height: int,
    tiled: bool,
    state: int,
    out: Heads,
) -> None:
    rows, heads, width = out.shape
    owner = head % key_heads if tiled else head * key_heads // heads
    size, decays = 4 * height, len(bias) // heads
    key, decay, both = me.padded + size, me.padded + 2 * size, me.padded + 3 * size
    for row in range(rows):
        source, own = address(qkv[row]), 4 * head * decays
        _resize(me, source + owner * size, height, 1 / np.sqrt(height), me.padded)
        _resize(me, source + (key_heads + owner) * size, height, 1.0, key)
        _decay(address(forget[row]) + own, address(bias) + own, decays, rate[head], floor, decay)
        first = floats(decay)[0]
        for i in range(decays, height):
            floats(decay)[i] = first
        for i in range(height):
            floats(both)[i] = floats(key)[i] * floats(decay)[i]
        values, strength = source + 2 * key_heads * size + 4 * head * width, beta[row, head]
        memory, result = state + head * size * width, address(out[row, head])
        _advance(memory, height, width, me.padded, values, sigmoid(strength), result)


@kernel
def delta_rule(
    leader: int,
    qkv: Rows,
    forget: Rows,
    beta: Rows,
    rate: Vector,
    bias: Vector,
    floor: float,
    key_heads: int,
    height: int,
    tiled: bool,
    state: Vector,
    out: Heads,
) -> None:
    rows, heads, width = out.shape
    if (
        qkv.shape != (rows, 2 * key_heads * height + heads * width)
        or forget.shape != (rows, len(bias))
        or beta.shape != (rows, heads)
        or len(rate) != heads
        or (len(bias) != heads and len(bias) != heads * height)
        or len(state) != heads * height * width
        or not (0 < key_heads <= heads and 0 < height <= MAX_KEY_WIDTH)
    ):
        raise ValueError("delta_rule: shapes differ")
    address(qkv), address(forget), address(out)
    me, at = thread_at(leader, 0), address(state)
    _delta_rule(me, heads, qkv, forget, beta, rate, bias, floor, key_heads, height, tiled, at, out)


class Operations(Recurrent):
    def __init__(self, backend: CpuBackend) -> None:
        self._leader = backend.leader

    def convolve(self, x: Floats, taps: Floats, history: Floats, *, silu: bool) -> None:
        convolve(self._leader, x, taps, history, silu)

    def delta_rule(
        self, qkv: Floats, forget: Floats, beta: Floats, rule: DeltaRule, state: Floats, out: Floats
    ) -> None:
        settings = rule.rate, rule.bias, rule.floor, rule.key_heads, rule.key_width, rule.tiled
        delta_rule(self._leader, qkv, forget, beta, *settings, state, out)
