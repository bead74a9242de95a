"""State that a caller holds on to. The compute thread keeps it, under the number `branch`."""

from collections.abc import Mapping
from itertools import count
from typing import Any, Self

from woodstar.runtime.backends.base import Floats
from woodstar.runtime.client import Client
from woodstar.runtime.scheduling.messages import Forget

_branch_numbers = count()


class Prefix:
    """A live state to fork from, with `engine.generate(more, after=prefix)`.

    Forks share its pages. Under memory pressure it gives them up, and is computed again when used.
    """

    def __init__(
        self, client: Client[Any], keys: list[int], embeddings: Mapping[int, Floats]
    ) -> None:
        self.client, self.keys, self.embeddings = client, keys, embeddings
        self.branch = next(_branch_numbers)

    def __len__(self) -> int:
        return len(self.keys)

    def release(self) -> None:
        self.client.post(Forget(self.branch))

    __del__ = release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
