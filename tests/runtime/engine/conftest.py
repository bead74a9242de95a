import math

import pytest

from woodstar.runtime import watch
from woodstar.runtime.request import Sample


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
def _no_timed_progress(monkeypatch):
    monkeypatch.setattr(watch, "PROGRESS_INTERVAL_S", math.inf)
