"""Text to token ids and back, and chat messages to token ids."""

from woodstar.runtime.text.chat_format import ChatFormat
from woodstar.runtime.text.messages import Message, Verbatim
from woodstar.runtime.text.thinking import EFFORTS
from woodstar.runtime.text.tokenizer import TextStream, Tokenizer

__all__ = ["EFFORTS", "ChatFormat", "Message", "TextStream", "Tokenizer", "Verbatim"]
