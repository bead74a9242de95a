import pytest

from tests.runtime.server.support import THINKING_TEMPLATE
from tests.support import tiny
from tests.support.server import running


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(THINKING_TEMPLATE)
    options = {"chat_template": template, "chunk": 64}
    with running(tiny.safetensors(), options) as client:
        yield client
        assert not any(key[1:] == ("500",) for key in client.metrics())
