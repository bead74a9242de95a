"""Another installation of Woodstar as the baseline, such as the last release."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from woodstar.runtime.options import Options
from woodstar.tools.bench import trial as program
from woodstar.tools.bench.trial import Outcome, Speed, Trial
from woodstar.traces.errors import WoodstarError

_DESCRIBE = """
import importlib.metadata, pathlib, woodstar.runtime
folder = pathlib.Path(woodstar.runtime.__file__).parents[1]
print(importlib.metadata.version("woodstar"), "in", folder)
"""


@dataclass(frozen=True)
class Installation:
    python: Path

    @classmethod
    def find(cls, path: Path) -> Self:
        """From its Python, its `woodstar` command or its environment's folder."""
        if path.is_dir():
            found = shutil.which("python", path=path / "bin") or shutil.which(path / "python")
        elif (found := shutil.which(path)) and Path(found).stem == "woodstar":
            found = _interpreter_of(Path(found).resolve())
        if not found:
            raise WoodstarError(f"{path} is not a Python, a woodstar command or an environment")
        return cls(Path(found).absolute())  # Resolving the link would leave its environment.

    def version(self) -> str:
        return self._last_line("-c", _DESCRIBE)

    def run(self, model: str, options: Options, trial: Trial, follow: Sequence[int]) -> Outcome:
        """Options that are at their default are left out, since it may not know them."""
        usual = vars(Options())
        given = {name: value for name, value in vars(options).items() if value != usual[name]}
        work = {"model": model, "options": given, "trial": asdict(trial), "follow": list(follow)}
        said = json.loads(self._last_line(program.__file__, input=json.dumps(work, default=str)))
        return Outcome({phase: Speed(**s) for phase, s in said["speeds"].items()}, said["tokens"])

    def _last_line(self, *arguments: str, input: str = "") -> str:
        # PYTHONPATH, or without -P the working folder, could give it or its children our code.
        command = [str(self.python), "-P", *arguments]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        ran = subprocess.run(command, input=input, env=env, capture_output=True, errors="replace")
        if ran.returncode or not ran.stdout.strip():
            cause = ran.stderr.strip().rpartition("\n")[2] or f"status {ran.returncode}"
            raise WoodstarError(f"the Woodstar of {self.python} failed: {cause[:300]}")
        return ran.stdout.strip().rpartition("\n")[2]


def _interpreter_of(command: Path) -> str | None:
    """The one that its first line names. Launchers that name none lie beside theirs."""
    with command.open("rb") as file:
        named = file.readline(4096).decode(errors="replace").removeprefix("#!").strip()
    if Path(named).name.startswith("python"):
        return shutil.which(named)
    return shutil.which("python", path=command.parent)
