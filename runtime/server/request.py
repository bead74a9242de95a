"""The one form that every protocol's request is put in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from woodstar.runtime.replies import Tool
from woodstar.runtime.replies.grammar import Rules
from woodstar.runtime.sampling import Sampling
from woodstar.runtime.text import Message


@dataclass(frozen=True, slots=True)
class ToolAddress:
    """How the client knows a tool. The model knows it by one flat name."""

    name: str
    namespace: str | None = None
    searches_tools: bool = False


@dataclass(frozen=True, kw_only=True)
class ParsedRequest:
    messages: Sequence[Message] = ()
    answer_start: str = ""  # words that the answer goes on from
    prompts: Sequence[str | Sequence[int]] = ()  # in place of messages, with no template
    tools: Sequence[Tool] = ()  # those that the prompt lists; `rules` has those that may be called
    addresses: Mapping[str, ToolAddress] = field(default_factory=dict)  # by flat name
    left_out: Sequence[str] = ()  # the types of hosted tools
    think: bool | None = None  # None: as the server has it
    think_by_default: bool | None = None  # where the server has no setting; None: the template's
    effort: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    rules: Rules = field(default_factory=Rules)
    sampling: Sampling
    stop: Sequence[str] = ()  # Unlike those of `sampling`, these end only the answer's text.
    stream: bool = False
    logprobs: bool = False
    echo: bool = False  # whether each choice begins with its prompt
    for_writer: Mapping[str, Any] = field(default_factory=dict)

    @property
    def scores_prompts(self) -> bool:
        return self.echo and self.logprobs
