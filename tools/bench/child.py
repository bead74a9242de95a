"""A function run in a new process, so that its memory, caches and OS counters are its own."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import iscoroutinefunction
from typing import Generic, Self, TypeVar

from woodstar.traces.errors import WoodstarError

T = TypeVar("T")


class Child(Generic[T]):
    """Calls `work(emit, *arguments)`, which may be async. Iterating gives what it emits.

    Leaving the block ends the process. Its standard input stays open until then.
    """

    def __init__(self, work: Callable[..., object], *arguments: object) -> None:
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)
        assert self._process.stdin and self._process.stdout
        self._output = self._process.stdout
        pickle.dump((work, arguments), self._process.stdin)
        self._process.stdin.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.terminate()

    def __iter__(self) -> Iterator[T]:
        with suppress(EOFError):
            while not isinstance(item := pickle.load(self._output), Exception):
                yield item
            raise item
        if status := self._process.wait():
            raise WoodstarError(f"a benchmark's process ended with status {status}")

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def result(self) -> T:
        """The one thing that it emits."""
        with self:
            (item,) = self
        return item


def _main() -> None:
    from woodstar.tools.running import run_async

    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a user's policy may print

    def emit(item: object) -> None:
        pickle.dump(item, output)
        output.flush()

    with suppress(KeyboardInterrupt, BrokenPipeError, EOFError):
        work, arguments = pickle.load(sys.stdin.buffer)
        try:
            if iscoroutinefunction(work):
                run_async(work, emit, *arguments)
            else:
                work(emit, *arguments)
        except (WoodstarError, OSError) as error:
            emit(error)


if __name__ == "__main__":
    _main()
