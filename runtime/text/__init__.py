"""Text to token ids and back, and chat messages to token ids."""

from woodstar.runtime.text.chat_format import ChatFormat
from woodstar.runtime.text.check import check_text, text_support
from woodstar.runtime.text.messages import Message, Verbatim
from woodstar.runtime.text.tokenizer import Tokenizer

__all__ = ["ChatFormat", "Message", "Tokenizer", "Verbatim", "check_text", "text_support"]
