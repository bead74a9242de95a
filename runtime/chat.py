"""A conversation that keeps the ids that it generated, and may live in a named file."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from woodstar.runtime.engine import Engine
from woodstar.runtime.generation import Generation
from woodstar.runtime.sampling import Sampling


class Chat:
    """A turn is committed, and saved, before its Result. A cancelled answer is kept as it stands.

    With n > 1 the first sample goes on. A turn that doesn't fit raises `ContextFull` and changes
    nothing.
    """

    messages: list[dict[str, Any]]  # the transcript
    ids: list[int]
    notices: list[str]  # what to tell the user on opening: resumed, not bit-exact, ...
    think: bool | None

    @classmethod
    def open(
        cls,
        engine: Engine,
        path: Path | str | None = None,
        *,
        system: str | None = None,
        think: bool | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        rebuild: bool = False,
    ) -> AbstractAsyncContextManager["Chat"]:
        raise NotImplementedError

    @property
    def turns(self) -> int:
        raise NotImplementedError

    def send(self, text: str, sampling: Sampling | None = None) -> Generation:
        raise NotImplementedError

    def send_raw(self, prompt: str | Sequence[int], sampling: Sampling | None = None) -> Generation:
        """Go on with no template. A prompt that repeats the conversation so far adds the rest."""
        raise NotImplementedError

    def retry(self, sampling: Sampling | None = None, *, text: str | None = None) -> Generation:
        """Answer the last turn again, with `text` in place of what the user said if given."""
        raise NotImplementedError

    async def undo(self) -> None:
        """Forget the last turn."""

    async def drop_oldest(self, turns: int) -> None:
        """Forget the first turns, keeping the system prompt. The rest is prefilled again."""
