"""The little that the kernels need beyond Numba: typed entry points and raw memory."""

import errno
import threading
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from woodstar.traces.system import abi

Function = TypeVar("Function", bound=Callable[..., Any])
Record: TypeAlias = Any

Vector: TypeAlias = Annotated[NDArray[np.float32], types.float32[::1]]
Rows: TypeAlias = Annotated[NDArray[np.float32], types.float32[:, :]]
Heads: TypeAlias = Annotated[NDArray[np.float32], types.float32[:, :, :]]
Sums: TypeAlias = Annotated[NDArray[np.float64], types.float64[:, ::1]]
Indices: TypeAlias = Annotated[NDArray[np.int32], types.int32[::1]]
IndexRows: TypeAlias = Annotated[NDArray[np.int32], types.int32[:, ::1]]
IndexColumns: TypeAlias = Annotated[NDArray[np.int32], types.int32[:, :]]
Bytes: TypeAlias = Annotated[NDArray[np.uint8], types.Array(types.uint8, 1, "C", readonly=True)]
ByteRows: TypeAlias = Annotated[NDArray[np.uint8], types.uint8[:, ::1]]
Addresses: TypeAlias = Annotated[NDArray[np.int64], types.int64[::1]]

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_WORD = ir.IntType(64)


class _Recording(threading.local):
    tape: Any = None  # hears of this thread's calls


recording = _Recording()


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Every array that a step's kernels fill comes from here, so that a tape can keep its place."""
    tape = recording.tape
    return tape.empty(shape, dtype) if tape else np.empty(shape, dtype)


def kernel(function: Function) -> Function:
    """An entry point, compiled now for its annotated types and never again for others."""
    hints = get_type_hints(function, include_extras=True)
    del hints["return"]
    signature = tuple(_SCALARS.get(hint) or hint.__metadata__[0] for hint in hints.values())
    compiled = numba.njit([signature], nogil=True, cache=True, **_OPTIONS)(function)

    @wraps(compiled)
    def call(*arguments: Any) -> Any:
        tape = recording.tape
        return tape.call_kernel(compiled, arguments) if tape else compiled(*arguments)

    return cast(Function, call)


def inner(function: Function) -> Function:
    """A function that only compiled code calls."""
    compiled = numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)
    # Left alone, Numba compiles another copy for every constant that the function is called with.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda kinds, named: resolve([*map(types.unliteral, kinds)], named)
    return cast(Function, compiled)


def by_address(function: Callable[..., None]) -> Any:
    """A function of integers, for `call(function.address, ...)`. It must not raise.

    Callers of an `inner` function each compile a copy of it. This one is compiled once.
    """
    signature = types.void(*[types.int64] * function.__code__.co_argcount)
    return numba.cfunc(signature, cache=True, _nrt=False, error_model="numpy")(function)


def _primitive(result: Any, emit: Callable[..., Any]) -> Callable[..., Any]:
    """Make `emit(builder, *int64 values)` callable from compiled code."""

    def declare(_: Any, *given: Any) -> Any:

        def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            pairs = zip(cgutils.unpack_tuple(builder, packed[0]), given, strict=True)
            value = emit(builder, *(context.cast(builder, *pair, types.int64) for pair in pairs))
            if result is types.none:
                return context.get_dummy_value()
            kind = context.get_value_type(result)
            return value if value.type == kind else builder.inttoptr(value, kind)

        return result(types.StarArgTuple.from_types(given)), generate

    return cast(Callable[..., Any], intrinsic(declare))


def _pointer(kind: Any) -> Callable[[int], Any]:
    return _primitive(types.CPointer(kind), lambda _, address: address)


floats, words, octets = (_pointer(kind) for kind in (types.float32, types.int64, types.uint8))
integers = _pointer(types.int32)


def record_at(dtype: np.dtype[Any]) -> Callable[[int, int], Record]:
    """A function from (address, index) to that record of an array."""
    return _primitive(
        numba.from_dtype(dtype),
        lambda b, address, index: b.add(address, b.mul(index, _WORD(dtype.itemsize))),
    )


def on_stack(size: int) -> Callable[[], int]:
    """A function that gives the address of `size` bytes, which last until its caller returns."""
    return _primitive(
        types.int64, lambda b: b.ptrtoint(cgutils.alloca_once(b, _WORD, -(-size // 8)), _WORD)
    )


def c_function(name: str, result_bits: int = 32) -> Callable[..., int]:
    """A function of the C library, or of Windows, that takes integers and addresses.

    In place of -1, the C library's return minus `errno`.
    """

    def declared(builder: Any, name: str, result: Any, count: int) -> Any:
        kind = ir.FunctionType(result, [_WORD] * count)
        return cgutils.get_or_insert_function(builder.module, kind, name)

    def emit(b: Any, *arguments: Any) -> Any:
        result = b.call(declared(b, name, ir.IntType(result_bits), len(arguments)), arguments)
        result = b.sext(result, _WORD)
        if abi.WINDOWS:
            return result
        error = b.load(b.call(declared(b, abi.ERRNO, ir.IntType(32).as_pointer(), 0), []))
        return b.select(b.icmp_signed("==", result, _WORD(-1)), b.neg(b.sext(error, _WORD)), result)

    return _primitive(types.int64, emit)


def linux_function(name: str, result_bits: int = 32) -> Callable[..., int]:
    """Like `c_function`, but elsewhere it fails with ENOSYS, and leaves nothing to link."""
    if abi.LINUX:
        return c_function(name, result_bits)
    return _primitive(types.int64, lambda *_: _WORD(-errno.ENOSYS))


def _call(builder: Any, address: Any, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_WORD] * len(arguments))
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


def _bytes(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, cgutils.voidptr_t)


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _WORD.as_pointer())


call = _primitive(types.none, _call)
copy = _primitive(
    types.none, lambda b, to, at, size: cgutils.raw_memcpy(b, _bytes(b, to), _bytes(b, at), size, 1)
)
clear = _primitive(types.none, lambda b, at, size: cgutils.memset(b, _bytes(b, at), size, 0))
touch = _primitive(types.none, lambda b, at: b.load_atomic(_bytes(b, at), "monotonic", 1))
atomic_get = _primitive(types.int64, lambda b, at: b.load_atomic(_word(b, at), "seq_cst", 8))
atomic_set = _primitive(types.none, lambda b, at, n: b.store_atomic(n, _word(b, at), "seq_cst", 8))
atomic_add = _primitive(
    types.int64, lambda b, at, n: b.atomic_rmw("add", _word(b, at), n, "seq_cst")
)
# It is ordered after the writes before it but not before the reads after it, so it doesn't wait.
publish = _primitive(types.none, lambda b, at, n: b.store_atomic(n, _word(b, at), "release", 8))


def _pause(builder: Any) -> None:
    """For loops that poll: it spares power, and leaves the core to its other hardware thread."""
    if builder.module.triple.startswith("x86"):
        name, arguments = "llvm.x86.sse2.pause", []
    elif builder.module.triple.startswith(("aarch64", "arm64")):
        name, arguments = "llvm.aarch64.isb", [ir.IntType(32)(15)]  # Arm's `yield` doesn't wait.
    else:
        return
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


pause = _primitive(types.none, _pause)


_time, _CLOCK = on_stack(16), abi.PERF_CLOCK

if abi.WINDOWS:
    _counter, _frequency = map(c_function, ("QueryPerformanceCounter", "QueryPerformanceFrequency"))

    @inner
    def now() -> float:
        time = _time()
        _counter(time)
        _frequency(time + 8)
        return words(time)[0] / words(time)[1]  # type: ignore[no-any-return]

else:
    _clock_gettime = c_function("clock_gettime")

    @inner
    def now() -> float:
        """`time.perf_counter`, for compiled code."""
        time = _time()
        _clock_gettime(_CLOCK, time)
        return words(time)[0] + words(time)[1] * 1e-9  # type: ignore[no-any-return]


@inner
def address(array: NDArray[Any]) -> int:
    """Where an array starts, once its last axis is known to be contiguous."""
    if array.shape[-1] > 1 and array.size > 0 and array.strides[-1] != array.itemsize:
        raise ValueError("an array's last axis must be contiguous")
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@inner
def optional(vector: Vector, width: int) -> int:
    """The address of `width` values, or 0 for an empty vector."""
    if len(vector) and len(vector) != width:
        raise ValueError("a vector has the wrong length")
    return address(vector) if len(vector) else 0


@inner
def ordered(bits: int) -> int:
    """A float32's bits as an integer that orders as floats do, or such an integer as bits again.

    A maximum of integers is vectorised, and one of floats is not.
    """
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))  # type: ignore[return-value]


@inner
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@inner
def padded(count: int) -> int:
    """The inner loops take values 32 at a time."""
    return (count + 31) & -32
