"""The one rule for writing to a name that a user gave.

An output takes a name that is free. It replaces a file only if that file is empty or an earlier
output of the same kind, and only for kinds that are cheap to make again. So the same command can
run twice, and a slip of the hand costs no model, conversation or document.
"""

import os
from collections.abc import Callable
from pathlib import Path

from woodstar.traces.errors import WoodstarError


def check_output(path: Path, kind: str, is_same_kind: Callable[[Path], bool] | None = None) -> None:
    """Raise unless `kind`, such as "a trace", may be written at `path`.

    A kind with no `is_same_kind`, such as a model, never replaces anything.
    """
    if not os.path.lexists(path):
        return
    if is_same_kind is None:
        raise WoodstarError(
            f"{path} exists already, and {kind} never overwrites: remove it, or choose another name"
        )
    if not (path.is_file() and (not path.stat().st_size or is_same_kind(path))):
        raise WoodstarError(f"{path} exists and is not {kind}; choose another name")


def check_output_folder(path: Path) -> None:
    """A folder of outputs is new or empty, so that no two runs are mixed in it."""
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise WoodstarError(f"{path} exists and is not empty: choose another folder")
