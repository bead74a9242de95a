import pytest


def pytest_addoption(parser):
    help = "where the torch backend's suites compute; given, they cover every family"
    parser.addoption("--device", choices=("cpu", "cuda", "mps"), help=help)


@pytest.fixture
def device(request):
    return request.config.getoption("--device") or "cpu"
