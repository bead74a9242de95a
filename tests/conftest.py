import platformdirs
import pytest


def pytest_addoption(parser):
    help = "where the torch backend's suites compute; given, they cover every family"
    parser.addoption("--device", choices=("cpu", "cuda", "mps"), help=help)


@pytest.fixture
def device(request):
    return request.config.getoption("--device") or "cpu"


@pytest.fixture(scope="session", autouse=True)
def _cache_folder_of_our_own(tmp_path_factory):
    """Tests and their children leave the user's store alone, and share what is slow to make."""
    users, ours = platformdirs.user_cache_path(), tmp_path_factory.mktemp("cache")
    for shared in ("woodstar/kernels", "huggingface", "matplotlib", "ms-playwright"):
        (users / shared).mkdir(parents=True, exist_ok=True)
        (ours / shared).parent.mkdir(exist_ok=True)
        (ours / shared).symlink_to(users / shared)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(ours))
        yield
