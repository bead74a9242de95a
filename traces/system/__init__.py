"""Everything that differs between systems: Linux's calls, and a plain path for macOS."""

from woodstar.traces.system.cores import *  # noqa: F403
from woodstar.traces.system.files import *  # noqa: F403
from woodstar.traces.system.limits import *  # noqa: F403
from woodstar.traces.system.memory import *  # noqa: F403
