"""Emitted code inside Numba kernels, compiled with them for this CPU.

The functions of one float32 use plain multiplications and additions, so a loop over them is
vectorised and its scalar tail gives the same bits.
"""

from collections.abc import Callable
from math import e, log2
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from woodstar.runtime.backends.cpu.codegen.emitter import Value
from woodstar.runtime.backends.cpu.codegen.isa import Portable


def emitted(emit: Callable[..., Value | None]) -> Callable[..., Any]:
    """Make `emit(emitter, *values)` callable from compiled code. It returns a float32 or nothing.

    Floats are passed as float32 and everything else as int64.
    """
    returns = emit.__annotations__["return"] is not None

    def declare(_: Any, *given: Any) -> Any:
        kinds = [types.float32 if isinstance(k, types.Float) else types.int64 for k in given]

        def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            triples = zip(cgutils.unpack_tuple(builder, packed[0]), given, kinds, strict=True)
            values = [context.cast(builder, *triple) for triple in triples]
            result = ir.FloatType() if returns else ir.VoidType()
            kind, module = ir.FunctionType(result, [v.type for v in values]), builder.module
            function = ir.Function(module, kind, module.get_unique_name(emit.__name__))
            function.linkage = "internal"
            function.attributes.add("alwaysinline")
            v = Portable(function)
            value = emit(v, *v.arguments)
            v.builder.ret(value.raw) if value else v.builder.ret_void()
            call = builder.call(function, values)
            return call if returns else context.get_dummy_value()

        result = types.float32 if returns else types.none
        return result(types.StarArgTuple.from_types(given)), generate

    return cast(Callable[..., Any], intrinsic(declare))


def _exp(v: Portable, x: Value) -> Value:
    return v.exp2(x * log2(e))


@emitted
def sigmoid(v: Portable, x: Value) -> Value:
    return x.like(1.0) / (_exp(v, x * -1.0) + 1.0)


@emitted
def softplus(v: Portable, x: Value) -> Value:
    """max(x, 0) + log(1 + t) for t = exp(-|x|), where log(1 + t) = 2 atanh(t / (2 + t))."""
    t = _exp(v, x.at_most(x * -1.0))
    ratio = t / (t + 2.0)
    series = x.like(0.0)
    for power in range(13, 0, -2):
        series = series * (ratio * ratio) + 2 / power
    return x.at_least(0.0) + series * ratio


exp = emitted(_exp)
