"""Reasoning and tool calls, in the way that each model family writes them."""

from woodstar.runtime.replies.formats import FORMATS, ReplyFormat, detect
from woodstar.runtime.replies.parser import ReplyParser
from woodstar.runtime.replies.parts import Call, Part, Text, Thought, Tool

__all__ = [
    "FORMATS",
    "Call",
    "Part",
    "ReplyFormat",
    "ReplyParser",
    "Text",
    "Thought",
    "Tool",
    "detect",
]
