"""Compiles the kernels once and caches them.

LLVM never gives back the memory that compiling takes, so a child process compiles and this one
only loads. The cache's folder is named after everything that the code in it depends on.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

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

_PACKAGE, _HERE = "woodstar.runtime.backends.cpu", Path(__file__).parent
_EXTENSIONS = _HERE / "extensions"
_SOURCES = [*sorted(_HERE.rglob("*.py")), Path(layout.__file__)]
_CORE_SOURCES = [source for source in _SOURCES if _EXTENSIONS not in source.parents]
_VERSIONS = f"{numba.__version__} {llvmlite.__version__}".encode()

# A task is named after the file that it leaves: "ISA.UNIT" holds object code, and "MODULE@STAMP"
# marks that Numba has cached a module's kernels.
_CORE = "backend@"

Report: TypeAlias = Callable[[str, int, int], None] | None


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
def _source_digest() -> str:
    return xxhash.xxh3_64_hexdigest(b"".join([_VERSIONS, *map(Path.read_bytes, _SOURCES)]))


def _stamp(sources: Iterable[Path], *more: object) -> str:
    """Numba compiles again when a source has changed, moved or been touched."""
    files = [(str(source), source.stat().st_mtime_ns, source.read_bytes()) for source in sources]
    return xxhash.xxh3_64_hexdigest(repr((files, more)).encode())


@cache
def _folder() -> Path:
    machine = host_target(runnable_instruction_sets()[0]), llvm.get_host_cpu_features().flatten()
    stamp = _stamp(_CORE_SOURCES, machine, numba.config.CPU_FEATURES, _VERSIONS, sys.version)
    return platformdirs.user_cache_path("woodstar") / "kernels" / stamp


def _import_kernels(folder: Path, task: str) -> ModuleType:
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        return import_module(f"{_PACKAGE}.{task.partition('@')[0]}")
    finally:
        numba.config.CACHE_DIR = usual


def _compile(folder: Path, task: str) -> None:
    code = b""
    if "@" in task:
        _import_kernels(folder, _CORE)
        _import_kernels(folder, task)
    else:
        isa, name = task.split(".")
        code = compile_unit(Unit.named(name), host_target(isa))
    with (folder / f"{task}.part").open("wb") as file:
        file.write(code)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(folder / task)


def _compile_in_child(tasks: list[str], progress: Report) -> None:
    folder = _folder()
    folder.mkdir(parents=True, exist_ok=True)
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


def _ensure(tasks: list[str], progress: Report) -> Path:
    folder = _folder()
    try:
        if missing := [task for task in tasks if not (folder / task).exists()]:
            _compile_in_child(missing, progress)
    except OSError as error:
        message = f"cannot keep compiled kernels in {folder}: {error.strerror}"
        raise WoodstarError(f"{message}; set XDG_CACHE_HOME to a writable folder") from error
    return folder


def load_extension(name: str, progress: Report) -> ModuleType:
    own = (s for s in _SOURCES if s.is_relative_to(_EXTENSIONS / name) or s.stem == name)
    task = f"extensions.{name}@{_stamp(own)}"
    return _import_kernels(_ensure([task], progress), task)


def open_cpu(
    precision: Precision,
    threads: int,
    formats: Collection[str],
    progress: Report = None,
    isa: str | None = None,
) -> "CpuBackend":
    target = host_target(isa or runnable_instruction_sets()[0])
    # Attention reads float16 and float32 pages as it would weights, and routers are exact.
    units = {Unit(), Unit("F16"), Unit("F32")}
    units |= {Unit(name, exact=precision == "f32").plainest(target) for name in formats}
    units |= {Unit(name, exact=True).plainest(target) for name in {"BF16"} & set(formats)}
    tasks = {unit: f"{target.isa}.{unit.name}" for unit in units}
    folder = _ensure([*sorted(tasks.values()), _CORE], progress)
    libraries = {u: Library((folder / task).read_bytes(), target) for u, task in tasks.items()}
    backend: type[CpuBackend] = _import_kernels(folder, _CORE).CpuBackend
    arithmetic = f"cpu {target.isa} {precision} {_source_digest()}"
    extensions = partial(load_extension, progress=progress)
    return backend(precision, threads, target, libraries, arithmetic, extensions)


if __name__ == "__main__":
    print(0, flush=True)
    for done, task in enumerate(sys.argv[2:], 1):
        with FileLock(Path(sys.argv[1], f"{task}.lock")):
            if not Path(sys.argv[1], task).exists():  # another process may have been first
                _compile(Path(sys.argv[1]), task)
        print(done, flush=True)
