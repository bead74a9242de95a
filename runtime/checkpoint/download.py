"""Downloads weights in a child process.

The Hub client's buffers can be larger than a whole memory budget, and a process can be stopped at
once where a thread cannot. The child prints the bytes done so far, and last the cause of a failure.
"""

import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from woodstar.traces.errors import WoodstarError


def download(repo: str, revision: str, files: Sequence[str], report: Callable[[int], None]) -> None:
    """Into the Hub's cache. `report` hears the bytes done, and may raise to stop the download."""
    command = [sys.executable, "-P", "-m", __name__, constants.HF_HUB_CACHE, repo, revision, *files]
    cause, done = "it was stopped", 0
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
    ) as child:
        try:
            for line in map(str.strip, child.stdout or ()):
                if line.isdecimal():
                    done = max(done, int(line))  # Xet counts twice: as received, and as written
                    report(done)
                elif line:
                    cause = line
        except BaseException:
            child.send_signal(signal.SIGINT)  # so that it removes its unfinished file
            try:
                child.wait(timeout=2)
            except subprocess.TimeoutExpired:
                child.kill()
            raise
    if child.returncode:
        raise WoodstarError(f"the download of {repo} failed: {cause}")


def fetch(repo: str, revision: str, file: str, report: Callable[[int], None] | None = None) -> str:
    bar: Any = partial(_Bar, report)
    return hf_hub_download(repo, file, revision=revision, tqdm_class=bar)


class _Bar(tqdm):
    """Takes the place of the Hub's progress bar: draws nothing, and reports the bytes so far."""

    def __init__(self, report: Callable[[int], None] | None, **options: Any) -> None:
        super().__init__(initial=options.get("initial", 0), disable=True)  # type: ignore[no-untyped-call]
        self._report = report

    def update(self, n: float | None = 1) -> None:
        self.n: int = self.n + int(n or 0)
        if self._report:
            self._report(self.n)


def _main(cache: str, repo: str, revision: str, *files: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    constants.HF_HUB_CACHE, finished = cache, 0

    def report(file_bytes: int) -> None:
        print(finished + file_bytes, flush=True)

    try:
        for file in files:
            size = Path(fetch(repo, revision, file, report)).stat().st_size
            report(size)
            finished += size
    except Exception as error:
        sys.exit(" ".join(str(error).split()) or type(error).__name__)


if __name__ == "__main__":
    _main(*sys.argv[1:])
