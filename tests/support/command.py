"""The `woodstar` command, in this process or in one of its own."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from tempfile import TemporaryFile
from unittest.mock import patch

import pytest

from woodstar.tools.cli import main

PROGRAM = [sys.executable, "-m", "woodstar.tools.cli"]
# So that a tiny model's endless answer lasts for minutes on any machine, and can be interrupted.
SLOWLY = ("--expert-cache", "200KiB", "--read-limit", "5MB/s")
# For `python -c`: runs a command, then prints the peak resident size.
_MEASURED = """
import sys
from woodstar.traces.system import peak_resident_bytes
from woodstar.tools.cli import main
assert main(sys.argv[1:]) == 0
print(peak_resident_bytes())
"""


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The line of a run that failed as it should: on stderr, last, and with no traceback."""
        assert self.status != 0 and "Traceback" not in self.err
        (line,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert self.err.endswith(line + "\n")
        return line


@pytest.fixture
def woodstar(capsys):
    def run(*arguments, stdin=b""):
        with TemporaryFile() as file, patch("sys.stdin", file):
            file.write(stdin)
            file.seek(0)
            status = main([str(argument) for argument in arguments])
        return Ran(status, *capsys.readouterr())

    return run


def start(*arguments, **settings):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*PROGRAM, *map(str, arguments)], **pipes | settings)


def finish(process, stdin=None):
    out, err = process.communicate(stdin, timeout=300)
    return Ran(process.returncode, out.decode(), err.decode())


def at_the_smallest_budget(*arguments):
    """The budget that a refusal names, and the peak resident size of a run with it, in bytes."""
    refusal = finish(start(*arguments, "--ram", "50MiB")).error
    least = int(re.search(r"at least (\d+)MiB", refusal)[1]) << 20
    command = [sys.executable, "-c", _MEASURED, *map(str, (*arguments, "--ram", least))]
    return least, int(subprocess.check_output(command).split()[-1])
