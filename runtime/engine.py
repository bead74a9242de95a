"""The engine: one model, one memory budget, any number of requests."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, TypeAlias

from woodstar.runtime.backends.base import Floats
from woodstar.runtime.generation import Generation
from woodstar.runtime.options import DEFAULT_MODEL, Options
from woodstar.runtime.plan import Plan
from woodstar.runtime.sampling import Constraint, Sampling
from woodstar.traces.errors import WoodstarError

# Text with no template, token ids, or chat messages.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]


class ContextFull(WoodstarError):
    """The prompt leaves no room for an answer."""


class Engine:
    name: str
    options: Options
    plan: Plan
    load_s: float
    hooks: Any  # traces.Hooks
    pager: Any
    architecture: Any
    checkpoint: Any
    tokenizer: Any
    chat_format: Any
    queued: int  # requests waiting
    running: int
    kv_bytes: int  # in RAM now

    @classmethod
    def open(
        cls,
        model: str | Path = DEFAULT_MODEL,
        options: Options | None = None,
        *,
        hooks: Any = None,
        progress: Any = None,  # the same callable that open_checkpoint takes
        **settings: Any,  # fields of Options
    ) -> AbstractAsyncContextManager["Engine"]:
        """Leaving the block cancels what still runs and flushes the store and the trace."""
        raise NotImplementedError

    def encode(self, prompt: Prompt) -> list[int]:
        """Checked ids. For tools or thinking, pass ids from `chat_format.encode`."""
        raise NotImplementedError

    def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        embeddings: Mapping[int, Floats] | None = None,
        constraint: Callable[[], Constraint] | None = None,  # called once for each sample
    ) -> Generation:
        """Bad input is refused by this call itself, before anything is queued."""
        raise NotImplementedError

    def logits(self, prompt: Prompt) -> AsyncIterator[Floats]:
        """Teacher-forced logits of every position, as blocks of [rows, vocabulary]."""
        raise NotImplementedError
