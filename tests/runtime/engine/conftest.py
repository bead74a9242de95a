import pytest

from tests.runtime.engine.support import HOST_BYTES
from tests.support.command import woodstar  # noqa: F401
from woodstar.runtime.memory import plan
from woodstar.traces import system


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def _a_process_of_fixed_size(monkeypatch):
    """No plan here depends on what earlier tests left. The real size is tested in children."""
    monkeypatch.setattr(system, "resident_bytes", lambda: HOST_BYTES)
    monkeypatch.setattr(plan, "NUMBA_BYTES", 0)
