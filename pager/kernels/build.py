"""Run as a program, it compiles the pager's kernels."""

import json
import sys

from woodstar.pager.kernels import CACHE, MODULES
from woodstar.traces.kernel_build import Build

BUILD, TASKS = Build(CACHE), [f"{module}@" for module in MODULES]

if __name__ == "__main__":
    (room,) = json.loads(sys.argv[1])
    sys.exit(BUILD.compile_within(room, TASKS))
