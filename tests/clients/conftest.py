"""Real clients against a real server, set up as the manual says. `make test-clients` runs these."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.server import running
from woodstar.runtime.options import DEFAULT_MODEL

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_SHARE": "1",
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
}


@pytest.fixture(scope="session")
def clients():
    if not (folder := os.environ.get("WOODSTAR_CLIENTS")):
        pytest.skip("run by `make test-clients`")
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "clients may see only loopback"
    return Path(folder)


@pytest.fixture(scope="session")
def granite(clients):
    options = {"ram": "6GiB", "context": 32768}
    settings = {"port": 8080, "keep_alive_s": 5, "sampling": {"max_tokens": 200}}
    with running(DEFAULT_MODEL, options, **settings) as server:
        yield server


@pytest.fixture
def shell(clients, tmp_path):
    """Runs a script in an empty home folder, with the clients on its PATH."""
    folders = ("node_modules/.bin", "libraries/bin", "aider/bin")
    path = os.pathsep.join([*(str(clients / folder) for folder in folders), os.environ["PATH"]])
    environment = {"PATH": path, "HOME": str(tmp_path), "LANG": "C.UTF-8", **NO_TELEMETRY}

    def run(script):
        ran = subprocess.run(
            ["bash", "-ec", script],
            cwd=tmp_path,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, (ran.stdout, ran.stderr)
        return ran.stdout

    return run
