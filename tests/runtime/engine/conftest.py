import math

import pytest

from tests.runtime.engine.support import HOST_BYTES
from tests.support.command import woodstar  # noqa: F401
from woodstar.runtime import plan, scheduler, watch
from woodstar.runtime.request import Sample
from woodstar.traces import system


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def _samples_keep_their_logits(monkeypatch):
    advance = Sample.advance

    def keeping(sample, logits):
        vars(sample).setdefault("logits", []).append(logits.copy())
        advance(sample, logits)

    monkeypatch.setattr(Sample, "advance", keeping)


@pytest.fixture(autouse=True)
def _a_process_of_fixed_size(monkeypatch):
    """No plan here depends on what earlier tests left. The real size is tested in children."""
    monkeypatch.setattr(system, "resident_bytes", lambda: HOST_BYTES)
    monkeypatch.setattr(plan, "NUMBA_BYTES", 0)


@pytest.fixture(autouse=True)
def _nothing_depends_on_the_clock(monkeypatch):
    monkeypatch.setattr(scheduler, "BURST_S", math.inf)
    monkeypatch.setattr(watch, "PROGRESS_INTERVAL_S", math.inf)
