"""Loads compiled kernels and opens the backend. Run as a program, it compiles them."""

import json
import sys
from collections.abc import Callable, Collection
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

import llvmlite.binding as llvm
import numba
from filelock import FileLock

from woodstar.runtime.backends.base import Backend, Precision
from woodstar.runtime.backends.cpu import kernel_cache
from woodstar.runtime.backends.cpu.codegen.isa import Avx2, supported
from woodstar.runtime.backends.cpu.codegen.library import Library, Target, Unit, compile_unit
from woodstar.runtime.backends.cpu.kernel_cache import Kernels, Report
from woodstar.traces import system
from woodstar.traces.atomic import atomic_write

# Each comes after those that it imports, so that a task compiles one. "backend" imports them all.
_KERNELS = ("rowwise", "matmul", "pages", "experts", "attention", "indexer", "routing")
_MODULES = (*(f"kernels.{name}" for name in _KERNELS), "backend")
_TASK_BYTES = 128 << 20  # The most that one task adds to a process.


def runnable_instruction_sets() -> list[str]:
    """Best first. Numba's own settings for the CPU's name and features narrow the choice."""
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    if features is None and name != "generic":
        features = llvm.get_host_cpu_features().flatten()
    present = {feature[1:] for feature in (features or "").split(",") if feature.startswith("+")}
    return supported(present | set(Avx2.features if name == "haswell" else ()))


def host_target(isa: str) -> Target:
    """Zen keeps non-temporal lines in its second level; others may have only the first for them."""
    host = llvm.get_host_cpu_name()
    cpu, streams = numba.config.CPU_NAME or host, host.startswith("znver")
    return Target(isa, llvm.get_process_triple(), cpu, streams)


@cache
def _machine_stamp() -> str:
    machine = host_target(runnable_instruction_sets()[0]), llvm.get_host_cpu_features().flatten()
    return kernel_cache.stamp((), machine, numba.config.CPU_FEATURES)


def _folder() -> Path:
    return kernel_cache.own_folder() / _machine_stamp()


def _target(kernels: Kernels) -> Target:
    return host_target(kernels.isa or runnable_instruction_sets()[0])


def _units(kernels: Kernels) -> dict[str, Unit]:
    """The inner loops that are needed, by the name of the file that holds their object code."""
    target, formats = _target(kernels), kernels.formats
    # Attention reads float16 and float32 pages as it would weights, and routers are exact.
    units = {Unit(), Unit("F16"), Unit("F32")}
    units |= {Unit(name, exact=kernels.precision == "f32").plainest(target) for name in formats}
    units |= {Unit(name, exact=True).plainest(target) for name in {"BF16"} & set(formats)}
    return {f"{target.isa}.{unit.name}": unit for unit in units}


def _tasks(kernels: Kernels) -> list[str]:
    """A task is named after the file that it leaves. MODULE@STAMP marks what Numba has cached."""
    extensions = (f"extensions.{e}@{kernel_cache.extension_stamp(e)}" for e in kernels.extensions)
    return [*sorted(_units(kernels)), *(f"{name}@" for name in _MODULES), *extensions]


def _missing(kernels: Kernels) -> list[str]:
    return [task for task in _tasks(kernels) if not (_folder() / task).exists()]


def _import_kernels(module: str) -> ModuleType:
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_folder())
    try:
        return import_module(f"{kernel_cache.PACKAGE}.{module}")
    finally:
        numba.config.CACHE_DIR = usual


def _load_extension(name: str, kernels: Kernels, progress: Report) -> ModuleType:
    if _missing(kernels := kernels._replace(extensions=[name])):
        kernel_cache.compile_in_children(kernels, progress)
    return _import_kernels(f"extensions.{name}")


def open_cpu(
    precision: Precision,
    threads: int,
    formats: Collection[str],
    progress: Report = None,
    isa: str | None = None,
) -> Backend:
    kernels = Kernels(precision, sorted(formats), [], isa)
    if _missing(kernels):
        kernel_cache.compile_in_children(kernels, progress)
    target, units = _target(kernels), _units(kernels).items()
    libraries = {unit: Library((_folder() / name).read_bytes(), target) for name, unit in units}
    backend: Callable[..., Backend] = _import_kernels("backend").CpuBackend
    arithmetic = f"cpu {target.isa} {precision}"
    extensions = partial(_load_extension, kernels=kernels, progress=progress)
    return backend(precision, threads, target, libraries, arithmetic, extensions)


def _compile(kernels: Kernels, task: str) -> None:
    code = b""
    if unit := _units(kernels).get(task):
        code = compile_unit(unit, _target(kernels))
    else:
        _import_kernels(task.partition("@")[0])
    with atomic_write(_folder() / task, sole_writer=True) as file:
        file.write(code)


def _compile_within(room: float, kernels: Kernels) -> int:
    """Compile until all is done or the next task might pass `room`. Returns the exit status."""
    _folder().mkdir(parents=True, exist_ok=True)
    total, missing = len(_tasks(kernels)), _missing(kernels)
    for done, task in enumerate(missing, total - len(missing)):
        if task != missing[0] and system.resident_bytes() + _TASK_BYTES > room:
            return kernel_cache.UNFINISHED
        print("compiled", done, total, flush=True)
        with FileLock(_folder() / f"{task}.lock"):
            if not (_folder() / task).exists():  # Another process may have been first.
                _compile(kernels, task)
    if missing:
        print("compiled", total, total, flush=True)
    return 0


if __name__ == "__main__":
    room, *fields = json.loads(sys.argv[1])
    sys.exit(_compile_within(room, Kernels(*fields)))
