"""Parallel loops whose launch costs a few cache lines, since a decoded token makes hundreds.

Each thread has a run of the tasks, so that it streams weights in order, and then takes what is left
of the others' runs. The launcher waits only for threads that joined, never for one that is asleep
or has lost its core. Which thread runs a task never changes a result.
"""

import mmap
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from woodstar.runtime.backends.cpu.codegen.rows import ROUTINES
from woodstar.runtime.backends.cpu.kernels.weight_prefetch import fetch_a_piece, latest_use
from woodstar.runtime.backends.cpu.sizes import POOL_SCRATCH, THREAD_SCRATCH
from woodstar.traces.jit import (
    Record,
    atomic_add,
    atomic_get,
    atomic_set,
    call,
    inner,
    int64_fields,
    kernel,
    record_at,
    words,
)

# What a thread needs: its own scratch, and the pool's, and the addresses of the inner loops.
THREAD = int64_fields(
    *("address", "index", "threads", "control", "wake_in", "wake_out"),
    *POOL_SCRATCH,
    *THREAD_SCRATCH,
    *ROUTINES,
)
thread_at = record_at(THREAD)

# Byte offsets in the control block. Words that different threads write lie in different lines.
_OPEN, _BODY, _ARGUMENTS, _STOPPING, _LAUNCHES, _JOINED, _SLEEPERS = 0, 8, 16, 24, 128, 256, 384
_RUNS, _RUN_BYTES = 512, 128  # each thread's next task, then the end of its run
_POLLS_BETWEEN_YIELDS, _YIELDS_BEFORE_SLEEP = 4096, 512  # about a millisecond in all

_transfer = types.int64(types.int32, types.int64, types.int64)
_read, _write = (types.ExternalFunction(name, _transfer) for name in ("read", "write"))
_yield_core = types.ExternalFunction("sched_yield", types.int32())


@inner
def _run_tasks(me: Record) -> None:
    body, arguments = words(me.control + _BODY)[0], words(me.control + _ARGUMENTS)[0]
    for offset in range(me.threads):
        run = me.control + _RUNS + (me.index + offset) % me.threads * _RUN_BYTES
        task = atomic_add(run, 1)
        while task < words(run)[1]:
            call(body, me.address, task, arguments)
            task = atomic_add(run, 1)


@inner
def _launch(me: Record, count: int, body: int, arguments: int) -> None:
    control = me.control
    if count < 2 or me.threads < 2:
        for task in range(count):
            call(body, me.address, task, arguments)
        return
    words(control + _BODY)[0], words(control + _ARGUMENTS)[0] = body, arguments
    for index in range(me.threads):
        run = words(control + _RUNS + index * _RUN_BYTES)
        run[0], run[1] = count * index // me.threads, count * (index + 1) // me.threads
    atomic_set(control + _OPEN, atomic_add(control + _LAUNCHES, 1) + 1)
    sleepers = atomic_get(control + _SLEEPERS)
    if sleepers:
        atomic_add(control + _SLEEPERS, -sleepers)
        _write(np.int32(me.wake_out), me.row, sleepers)
    _run_tasks(me)
    atomic_set(control + _OPEN, 0)
    polls = 0
    while atomic_get(control + _JOINED):
        polls += 1
        if polls % _POLLS_BETWEEN_YIELDS == 0:
            _yield_core()


@kernel
def serve(thread: int) -> None:
    me = thread_at(thread, 0)
    control, served, polls, fetched_after = me.control, 0, 0, 0
    while not atomic_get(control + _STOPPING):
        launch = atomic_get(control + _OPEN)
        if launch not in (0, served):
            atomic_add(control + _JOINED, 1)
            served, polls = atomic_get(control + _OPEN), 0  # it may have closed meanwhile
            if served:
                _run_tasks(me)
            atomic_add(control + _JOINED, -1)
            continue
        latest = latest_use(me)
        if latest != fetched_after and not fetch_a_piece(me, latest):
            fetched_after = latest
        polls += 1
        if polls % _POLLS_BETWEEN_YIELDS == 0:
            _yield_core()
        if polls == _POLLS_BETWEEN_YIELDS * _YIELDS_BEFORE_SLEEP:
            atomic_add(control + _SLEEPERS, 1)
            _read(np.int32(me.wake_in), me.row, 1)
            polls = 0


def parallel(body: Callable[..., None]) -> Callable[..., None]:
    """Turn `body(me, task, *arguments)` into `(me, count, *arguments)`, which runs every task.

    The arguments stay on the launcher's stack, and other threads reach them through a trampoline.
    """
    compiled: Any = inner(body)
    word = ir.IntType(64)

    def declare(_: Any, *given: Any) -> Any:
        thread, _, *rest = (types.unliteral(kind) for kind in given)
        packed = types.Tuple(rest)

        def invoke(context: Any, builder: Any, function: Any, kinds: Any, values: Any) -> None:
            result = function.get_compile_result(types.none(*kinds))
            context.add_linking_libs([result.library])
            context.call_internal_no_propagate(builder, result.fndesc, result.signature, values)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            me, count, *others = cgutils.unpack_tuple(builder, values[0])
            name = builder.module.get_unique_name(f"run_{body.__name__}")
            trampoline = ir.Function(
                builder.module, ir.FunctionType(ir.VoidType(), [word] * 3), name
            )
            trampoline.linkage = "internal"
            b = ir.IRBuilder(trampoline.append_basic_block())
            address, task, at = trampoline.args
            loaded = b.load(b.inttoptr(at, context.get_value_type(packed).as_pointer()))
            passed = [b.inttoptr(address, me.type), task, *cgutils.unpack_tuple(b, loaded)]
            invoke(context, b, compiled, [thread, types.int64, *rest], passed)
            b.ret_void()

            slot = cgutils.alloca_once_value(builder, context.make_tuple(builder, packed, others))
            pointers = [builder.ptrtoint(pointer, word) for pointer in (trampoline, slot)]
            invoke(context, builder, _launch, [thread, *[types.int64] * 3], [me, count, *pointers])
            return context.get_dummy_value()

        return types.none(types.StarArgTuple.from_types(given)), generate

    return cast(Callable[..., None], intrinsic(declare))


class ThreadPool:
    """The threads and their scratch. Whoever calls a kernel with `leader` is thread 0."""

    def __init__(self, threads: int, routines: Mapping[str, int]) -> None:
        control_bytes = -(-(_RUNS + threads * _RUN_BYTES) // mmap.PAGESIZE) * mmap.PAGESIZE
        own_bytes = sum(THREAD_SCRATCH.values())
        size = control_bytes + sum(POOL_SCRATCH.values()) + threads * own_bytes
        memory = np.zeros(size + mmap.PAGESIZE, np.uint8)
        self._memory = memory[-memory.ctypes.data % mmap.PAGESIZE :]
        self._records = records = np.zeros(threads, THREAD)
        self._wake_in, self._wake_out = os.pipe()
        indices, start = np.arange(threads), self._memory.ctypes.data
        records["address"] = records.ctypes.data + indices * THREAD.itemsize
        records["index"], records["threads"] = indices, threads
        records["wake_in"], records["wake_out"] = self._wake_in, self._wake_out
        for name, routine in routines.items():
            records[name] = routine
        for name, size in {"control": control_bytes, **POOL_SCRATCH}.items():
            records[name], start = start, start + size
        for name, size in THREAD_SCRATCH.items():
            records[name], start = start + indices * own_bytes, start + size

        self.leader = records.ctypes.data
        self.matrices: list[object] = []  # idle threads read them, so they outlive the threads
        self._workers = [
            threading.Thread(target=self._serve, args=[i], name="woodstar-compute", daemon=True)
            for i in range(1, threads)
        ]
        for worker in self._workers:
            worker.start()

    def _serve(self, index: int) -> None:
        serve(int(self._records["address"][index]))

    def close(self) -> None:
        if not self._memory[_STOPPING]:
            self._memory[_STOPPING] = 1
            os.write(self._wake_out, bytes(len(self._workers)))
            for worker in self._workers:
                worker.join()
            self.matrices.clear()
            os.close(self._wake_in)
            os.close(self._wake_out)
