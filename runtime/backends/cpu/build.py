"""Loads compiled kernels and opens the backend. Run as a program, it compiles them."""

import json
import sys
from collections.abc import Callable, Collection
from functools import partial
from types import ModuleType

import llvmlite.binding as llvm
import numba
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from woodstar.runtime.backends.base import Backend, Precision
from woodstar.runtime.backends.cpu.codegen.isa import VBMI, Avx2, supported
from woodstar.runtime.backends.cpu.codegen.library import Library, Target, Unit, compile_unit
from woodstar.runtime.backends.cpu.kernel_cache import CACHE, Kernels, extension_stamp
from woodstar.traces.kernel_build import Build
from woodstar.traces.progress import Progress

# Each comes after those that it imports, so that a task compiles one. "backend" imports them all.
_KERNELS = "thread_pool rowwise matmul pages experts attention indexer routing tables"
_MODULES = (*(f"kernels.{name}" for name in _KERNELS.split()), "backend")
_BUILD = Build(CACHE)


def _host_features() -> set[str]:
    """Numba's own settings for the CPU's name and features narrow them."""
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    if features is None and name != "generic":
        features = llvm.get_host_cpu_features().flatten()
        if __cpu_features__.get("ASIMDDP"):  # LLVM does not look for Arm's dot products.
            features += ",+neon,+dotprod"
    present = {feature[1:] for feature in (features or "").split(",") if feature.startswith("+")}
    return present | set(Avx2.features if name == "haswell" else ())


def runnable_instruction_sets() -> list[str]:
    """Best first."""
    return supported(_host_features())


def host_target(isa: str) -> Target:
    """Zen keeps non-temporal lines in its second level; others may have only the first for them."""
    host = llvm.get_host_cpu_name()
    cpu, streams = numba.config.CPU_NAME or host, host.startswith("znver")
    permutes_bytes = isa.startswith("avx512") and VBMI in _host_features()
    return Target(isa, llvm.get_process_triple(), cpu, streams, permutes_bytes)


def _target(kernels: Kernels) -> Target:
    return host_target(kernels.isa or runnable_instruction_sets()[0])


def _units(kernels: Kernels) -> dict[str, Unit]:
    """The inner loops that are needed, by the name of the file that holds their object code."""
    target, formats = _target(kernels), kernels.formats
    # Attention reads float16 and float32 pages as it would weights, and routers are exact.
    units = {Unit(), Unit("F16"), Unit("F32"), Unit("BF16", exact=True).plainest(target)}
    units |= {Unit(name, exact=kernels.precision == "f32").plainest(target) for name in formats}
    return {f"{target.isa}.{unit.name}": unit for unit in units}


def _tasks(kernels: Kernels) -> list[str]:
    extensions = (f"extensions.{e}@{extension_stamp(e)}" for e in kernels.extensions)
    return [*sorted(_units(kernels)), *(f"{name}@" for name in _MODULES), *extensions]


def _load_extension(name: str, kernels: Kernels, progress: Progress | None) -> ModuleType:
    if _BUILD.missing(_tasks(kernels := kernels._replace(extensions=[name]))):
        CACHE.compile_in_children(kernels, progress)
    return _BUILD.import_kernels(f"extensions.{name}")


def open_cpu(
    precision: Precision,
    threads: int,
    formats: Collection[str],
    progress: Progress | None = None,
    isa: str | None = None,
) -> Backend:
    kernels = Kernels(precision, sorted(formats), [], isa)
    if _BUILD.missing(_tasks(kernels)):
        CACHE.compile_in_children(kernels, progress)
    target, units = _target(kernels), _units(kernels).items()
    libraries = {unit: Library((_BUILD.folder / name).read_bytes(), target) for name, unit in units}
    backend: Callable[..., Backend] = _BUILD.import_kernels("backend").CpuBackend
    arithmetic = f"cpu {target.isa} {precision}"
    extensions = partial(_load_extension, kernels=kernels, progress=progress)
    return backend(precision, threads, target, libraries, arithmetic, extensions)


def _compile_within(room: float, kernels: Kernels) -> int:
    units, target = _units(kernels), _target(kernels)
    return _BUILD.compile_within(
        room, _tasks(kernels), lambda task: compile_unit(units[task], target)
    )


if __name__ == "__main__":
    room, *fields = json.loads(sys.argv[1])
    sys.exit(_compile_within(room, Kernels(*fields)))
