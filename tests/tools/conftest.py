from tests.support.command import woodstar  # noqa: F401
