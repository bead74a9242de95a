from tests.support.containers import cache  # noqa: F401  (a fixture)
