"""Where compiled kernels are kept, and the child processes that put them there.

LLVM never gives back the memory that compiling takes, so children compile and this process only
loads. Nothing here imports LLVM or Numba: while a child runs, the budget has room for one copy.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from math import inf
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import platformdirs
import xxhash
from filelock import BaseFileLock, FileLock

from woodstar.kv import layout
from woodstar.runtime.backends.base import Precision
from woodstar.traces.errors import WoodstarError

PACKAGE, _HERE = "woodstar.runtime.backends.cpu", Path(__file__).parent
_SOURCES = [*sorted(_HERE.rglob("*.py")), Path(layout.__file__)]
_EXTENSIONS = _HERE / "extensions"

UNFINISHED = 75  # The exit status of a child that stopped for lack of memory, with tasks left.
DAY_S = 24 * 3600
KEPT_FOLDERS, KEPT_DAYS = 8, 30

Report: TypeAlias = Callable[[str, int, int], None] | None


class Kernels(NamedTuple):
    """The kernels that a model needs. Without `isa`, they are for this CPU's best set."""

    precision: Precision
    formats: list[str]
    extensions: list[str]
    isa: str | None = None


def stamp(sources: Iterable[Path], *more: object) -> str:
    """Numba compiles again when a source has changed, moved or been touched."""
    files = [(str(source), source.stat().st_mtime_ns, source.read_bytes()) for source in sources]
    return xxhash.xxh3_64_hexdigest(repr((files, more)).encode())


def extension_stamp(name: str) -> str:
    return stamp(s for s in _SOURCES if s.is_relative_to(_EXTENSIONS / name) or s.stem == name)


@cache
def _core_stamp() -> str:
    sources = (source for source in _SOURCES if _EXTENSIONS not in source.parents)
    return stamp(sources, version("numba"), version("llvmlite"), sys.version)


def own_folder() -> Path:
    """Named after the sources and compilers that the code in it depends on."""
    return platformdirs.user_cache_path("woodstar") / "kernels" / _core_stamp()


def compile_ahead(kernels: Kernels, room: float, progress: Report) -> None:
    """Compile what is missing in at most `room` bytes, before anything else takes memory."""
    # Only LLVM can say which files this CPU needs, so an empty file records that they were made.
    settings = [os.environ.get(name) for name in ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES")]
    machine = np.show_config(mode="dicts")["SIMD Extensions"]
    extensions = list(map(extension_stamp, kernels.extensions))
    ready = own_folder() / f"ready@{stamp((), kernels, extensions, machine, settings)}"
    with suppress(OSError), _pruning_lock():  # A cache that is complete may be read-only.
        os.utime(own_folder())
    if not ready.exists():
        compile_in_children(kernels, progress, room)
        with suppress(OSError):
            ready.touch()
            _prune()


def compile_in_children(kernels: Kernels, progress: Report, room: float = inf) -> None:
    """Each child does at least one task, and makes way for another before it outgrows `room`."""
    command = [sys.executable, "-P", "-m", f"{PACKAGE}.build", json.dumps([room, *kernels])]
    try:
        own_folder().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"cannot keep compiled kernels in {own_folder()}: {error.strerror}"
        raise WoodstarError(f"{message}; set XDG_CACHE_HOME to a writable folder") from error
    status = UNFINISHED
    while status == UNFINISHED:
        status, complaint = _run(command, progress)
    if status:
        cause = complaint or f"status {status}"
        raise WoodstarError(f"compiling the kernels into {own_folder()} failed: {cause}")


def _run(command: list[str], progress: Report) -> tuple[int, str]:
    """The child's exit status, and the last line that it printed after any report of progress."""
    pipe, complaint = subprocess.PIPE, ""
    with subprocess.Popen(command, stdout=pipe, stderr=subprocess.STDOUT, text=True) as child:
        assert child.stdout
        try:
            for line in child.stdout:
                match line.split():
                    case ["compiled", done, total]:
                        complaint = ""
                        if progress:
                            progress("compile", int(done), int(total))
                    case _:
                        complaint = line.strip()
        except BaseException:
            child.kill()
            raise
    return child.returncode, complaint


def _pruning_lock() -> BaseFileLock:
    return FileLock(own_folder().with_name("pruning.lock"))


def _prune() -> None:
    """Remove the folders of other versions that have gone unused.

    A process reads its folder only while it opens a model, and renews the folder's time first. So
    one whose time is more than a day ago is not in use.
    """
    with _pruning_lock():
        folders = filter(Path.is_dir, own_folder().parent.iterdir())
        ages = sorted((time.time() - folder.stat().st_mtime, folder) for folder in folders)
        for rank, (age, folder) in enumerate(ages):
            if age > DAY_S * (KEPT_DAYS if rank < KEPT_FOLDERS else 1):
                # The name goes first, so that a kill leaves no half of a folder that looks whole.
                shutil.rmtree(folder.rename(folder.with_suffix(".old")))
