"""Text to token ids and back, and chat messages to token ids."""

from woodstar.runtime.text.chat_format import ChatFormat
from woodstar.runtime.text.check import PromptKind, check_text, text_support
from woodstar.runtime.text.messages import Message, Verbatim
from woodstar.runtime.text.thinking import EFFORTS
from woodstar.runtime.text.tokenizer import TextStream, Tokenizer

__all__ = [
    "EFFORTS",
    "ChatFormat",
    "Message",
    "PromptKind",
    "TextStream",
    "Tokenizer",
    "Verbatim",
    "check_text",
    "text_support",
]
