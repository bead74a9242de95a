import pytest


@pytest.fixture(params=["torch", "cpu"])
def backend(request):
    return request.param
