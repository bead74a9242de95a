"""The pager's compiled part. Importing a module here compiles it, so go through `load`."""

from pathlib import Path

from woodstar.traces.kernel_cache import ModuleCache
from woodstar.traces.system import OS_PAGE

_MODULES = "blocking", "aio", "reads", "ring", "rows", "cache", "loader", "steps"
CACHE = ModuleCache(__name__, _MODULES, Path(__file__).parent.glob("*.py"), OS_PAGE)
load = CACHE.load
