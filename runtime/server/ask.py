"""The one form that every protocol's request is put in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from woodstar.runtime.replies import Tool
from woodstar.runtime.replies.grammar import Rules
from woodstar.runtime.sampling import Sampling
from woodstar.runtime.text import Message


@dataclass(frozen=True, kw_only=True)
class Ask:
    messages: Sequence[Message] = ()
    answer_start: str = ""  # words that the answer goes on from
    prompt: str | Sequence[int] | None = None  # in place of messages, with no template
    tools: Sequence[Tool] = ()  # all that were declared; `rules` has those that may be called
    think: bool | None = None  # None: as the server has it
    think_by_default: bool | None = None  # where the server has no setting; None: the template's
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    rules: Rules = field(default_factory=Rules)
    sampling: Sampling
    stream: bool = False
    logprobs: bool = False
    echo: Mapping[str, Any] = field(default_factory=dict)  # what the protocol's writer needs
