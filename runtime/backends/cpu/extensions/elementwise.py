"""Kernels for `backends.extensions.elementwise`: one loop, which a row's place never changes."""

from functools import cache
from typing import get_args

import numpy as np

from woodstar.runtime.backends.base import Floats, Norm
from woodstar.runtime.backends.cpu.backend import CpuBackend
from woodstar.runtime.backends.cpu.kernels.emitted import sigmoid
from woodstar.runtime.backends.cpu.kernels.rowwise import normalise_staged, stage
from woodstar.runtime.backends.cpu.kernels.thread_pool import parallel, thread_at
from woodstar.runtime.backends.cpu.sizes import MAX_WIDTH
from woodstar.runtime.backends.extensions.elementwise import Activation, Elementwise
from woodstar.traces.jit import (
    Heads,
    Record,
    Vector,
    address,
    copy,
    floats,
    inner,
    kernel,
    optional,
)

_CODES = {name: code for code, name in enumerate(get_args(Activation))}
_SIGMOID, _SILU = _CODES["sigmoid"], _CODES["silu"]
_ABSENT = np.empty(0, np.float32)


@inner
def _activate(source: int, count: int, activation: int, target: int) -> None:
    x, y = floats(source), floats(target)
    if activation == _SIGMOID:
        for i in range(count):
            y[i] = sigmoid(x[i])
    elif activation == _SILU:
        for i in range(count):
            y[i] = x[i] * sigmoid(x[i])
    else:
        copy(target, source, 4 * count)


@parallel
def _multiply(
    me: Record,
    row: int,
    x: Heads,
    factors: Heads,
    activation: int,
    weight: int,
    eps: float,
    adds: bool,
    out: Heads,
) -> None:
    width, staged, by = x.shape[2], floats(me.row), floats(me.padded)
    own = factors[row % len(factors)]
    for head in range(x.shape[1]):
        stage(me, address(x[row, head]), width)
        if weight:
            normalise_staged(me, width, weight, eps)
        _activate(address(own[head % len(own)]), own.shape[1], activation, me.padded)
        for i in range(own.shape[1], width):
            by[i] = by[0]
        target = floats(address(out[row, head]))
        if adds:
            for i in range(width):
                target[i] += staged[i] * by[i]
        else:
            for i in range(width):
                target[i] = staged[i] * by[i]


@kernel
def multiply(
    leader: int,
    x: Heads,
    factors: Heads,
    activation: int,
    weight: Vector,
    eps: float,
    adds: bool,
    out: Heads,
) -> None:
    if x.shape != out.shape or x.shape[2] > MAX_WIDTH:
        raise ValueError("multiply: shapes differ")
    for axis in range(3):
        if factors.shape[axis] != 1 and factors.shape[axis] != x.shape[axis]:
            raise ValueError("multiply: the factors do not broadcast")
    address(x), address(factors), address(out)
    norm = optional(weight, x.shape[2])
    _multiply(thread_at(leader, 0), len(x), x, factors, activation, norm, eps, adds, out)


@cache
def _constant(value: float) -> Floats:
    return np.array([[value]], np.float32)


def _by_head(x: Floats) -> Floats:
    return x if x.ndim == 3 else x[:, None]


class Operations(Elementwise):
    def __init__(self, backend: CpuBackend) -> None:
        self._backend, self._leader = backend, backend.leader

    def multiply(
        self,
        x: Floats,
        factors: Floats,
        activation: Activation = "none",
        *,
        norm: Norm | None = None,
        out: Floats | None = None,
        add_to: Floats | None = None,
    ) -> Floats:
        adds = add_to is not None
        if add_to is not None:
            out = add_to
        elif out is None:
            out = self._backend.empty(*x.shape)
        weight, eps = (norm.weight, norm.eps) if norm else (_ABSENT, 0.0)
        code = _CODES[activation]
        multiply(
            self._leader, _by_head(x), _by_head(factors), code, weight, eps, adds, _by_head(out)
        )
        return out

    def add(self, x: Floats, add_to: Floats, scale: float = 1.0) -> None:
        self.multiply(x, _constant(scale), add_to=add_to)
