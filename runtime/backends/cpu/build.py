"""Compiles the kernels once and caches them.

LLVM never gives back the memory that compiling takes, so a child process compiles and this one
only loads. The cache's folder is named after everything that the code in it depends on.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import llvmlite
import llvmlite.binding as llvm
import numba
import platformdirs
import xxhash
from filelock import FileLock

from woodstar.kv import layout
from woodstar.runtime.backends.base import Precision
from woodstar.runtime.backends.cpu.vector.isa import Avx2, supported
from woodstar.runtime.backends.cpu.vector.library import Library, Target, Unit, compile_unit
from woodstar.traces.errors import WoodstarError

if TYPE_CHECKING:
    from woodstar.runtime.backends.cpu.backend import CpuBackend

_KERNELS = "kernels"  # the one task that is not a unit, and the file that marks it done
_SOURCES = [*sorted(Path(__file__).parent.rglob("*.py")), Path(layout.__file__)]


def runnable_instruction_sets() -> list[str]:
    """Best first. Numba's own settings for the CPU's name and features narrow the choice."""
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    if features is None and name != "generic":
        features = llvm.get_host_cpu_features().flatten()
    present = {feature[1:] for feature in (features or "").split(",") if feature.startswith("+")}
    return supported(present | set(Avx2.features if name == "haswell" else ()))


def host_target(isa: str) -> Target:
    cpu = numba.config.CPU_NAME or llvm.get_host_cpu_name()
    return Target(isa, llvm.get_process_triple(), cpu)


@cache
def _source_digest() -> str:
    versions = f"{numba.__version__} {llvmlite.__version__}".encode()
    return xxhash.xxh3_64_hexdigest(b"".join([versions, *map(Path.read_bytes, _SOURCES)]))


@cache
def _folder() -> Path:
    # Numba also compiles again when a source has moved or been touched.
    stamps = [(str(source), source.stat().st_mtime_ns) for source in _SOURCES]
    machine = host_target(runnable_instruction_sets()[0]), llvm.get_host_cpu_features().flatten()
    key = repr((_source_digest(), stamps, machine, numba.config.CPU_FEATURES, sys.version))
    return (
        platformdirs.user_cache_path("woodstar")
        / "kernels"
        / xxhash.xxh3_64_hexdigest(key.encode())
    )


@contextmanager
def _numba_cache(folder: Path) -> Iterator[None]:
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        yield
    finally:
        numba.config.CACHE_DIR = usual


def _compile(folder: Path, task: str) -> None:
    code = b""
    if task == _KERNELS:
        with _numba_cache(folder):
            import_module("woodstar.runtime.backends.cpu.backend")
    else:
        isa, name = task.split(".")
        code = compile_unit(Unit.named(name), host_target(isa))
    with (folder / f"{task}.part").open("wb") as file:
        file.write(code)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(folder / task)


def _compile_in_child(tasks: list[str], progress: Callable[[str, int, int], None] | None) -> None:
    folder = _folder()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (tasks := [task for task in tasks if not (folder / task).exists()]):
            return
        command = [sys.executable, "-P", "-m", __name__, str(folder), *tasks]
        pipe, lines = subprocess.PIPE, []
        with subprocess.Popen(command, stdout=pipe, stderr=subprocess.STDOUT, text=True) as child:
            assert child.stdout
            try:
                for line in child.stdout:
                    lines.append(line.strip())
                    if progress and lines[-1].isdigit():
                        progress("compile", int(line), len(tasks))
            except BaseException:
                child.kill()
                raise
    if child.returncode:
        cause = lines[-1] if lines and not lines[-1].isdigit() else f"status {child.returncode}"
        raise WoodstarError(f"compiling the kernels into {folder} failed: {cause}")


def open_cpu(
    precision: Precision,
    threads: int,
    formats: Collection[str],
    progress: Callable[[str, int, int], None] | None = None,
    isa: str | None = None,
) -> "CpuBackend":
    target, folder = host_target(isa or runnable_instruction_sets()[0]), _folder()
    # Attention reads float16 and float32 pages as it would weights, and routers are exact.
    units = {Unit(), Unit("F16"), Unit("F32")}
    units |= {Unit(name, exact=precision == "f32").plainest(target) for name in formats}
    units |= {Unit(name, exact=True).plainest(target) for name in formats if name == "BF16"}
    files = {unit: folder / f"{target.isa}.{unit.name}" for unit in units}
    try:
        if not all(file.exists() for file in (folder / _KERNELS, *files.values())):
            _compile_in_child([*sorted(file.name for file in files.values()), _KERNELS], progress)
        libraries = {unit: Library(file.read_bytes(), target) for unit, file in files.items()}
        with _numba_cache(folder):
            from woodstar.runtime.backends.cpu.backend import CpuBackend
    except OSError as error:
        message = f"cannot keep compiled kernels in {folder}: {error.strerror}"
        raise WoodstarError(f"{message}; set XDG_CACHE_HOME to a writable folder") from error
    arithmetic = f"cpu {target.isa} {precision} {_source_digest()}"
    return CpuBackend(precision, threads, target, libraries, arithmetic)


if __name__ == "__main__":
    print(0, flush=True)
    for done, task in enumerate(sys.argv[2:], 1):
        _compile(Path(sys.argv[1]), task)
        print(done, flush=True)
