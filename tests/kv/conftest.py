import pytest

from tests.kv.support import LAYOUTS


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "café [1].coli_kv"
