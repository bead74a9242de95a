"""Finds out which prompts a model takes from its headers and small files, with no weight read."""

import logging
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, get_args

from woodstar.runtime.checkpoint import Checkpoint
from woodstar.runtime.text.chat_format import ChatFormat
from woodstar.runtime.text.tokenizer import Tokenizer
from woodstar.traces.errors import WoodstarError

# A model that takes one of these kinds of prompt also takes those before it.
PromptKind: TypeAlias = Literal["ids", "text", "chat"]

log = logging.getLogger("woodstar")


class TextSupport(NamedTuple):
    takes: PromptKind
    reason: str | None = None  # why it takes no more


def text_support(checkpoint: Checkpoint, template: Path | str | None = None) -> TextSupport:
    """Raises what would keep an engine from opening, such as an unknown kind of tokenizer."""
    tokenizer = Tokenizer.load(checkpoint)
    chat_format = ChatFormat.load(checkpoint, tokenizer, template)
    try:
        tokenizer.encode_prompt("Hello")
    except WoodstarError as error:
        return TextSupport("ids", str(error))
    try:
        chat_format.encode([{"role": "user", "content": "Hello"}])
    except WoodstarError as error:
        return TextSupport("text", str(error))
    return TextSupport("chat")


def check_text(checkpoint: Checkpoint, template: Path | str | None, needs: PromptKind) -> None:
    """Before a download, refuses a model that lacks what is needed, and warns of any other lack."""
    takes, reason = text_support(checkpoint, template)
    kinds = get_args(PromptKind)
    if kinds.index(takes) < kinds.index(needs):
        raise WoodstarError(f"{reason} (no weights were downloaded)")
    if reason:
        log.warning("%s", reason)
