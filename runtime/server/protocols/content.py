"""Turns the parts of messages into text.

A client resends its history, so a part that is refused there ends the conversation for good. An
image or a file is therefore refused only in the question that is being asked now. Anywhere else
the model is told that there was one, and that it cannot be seen.
"""

from typing import Any

from woodstar.runtime.replies.parts import as_json
from woodstar.runtime.server.protocols.parameters import kind_of
from woodstar.runtime.server.refusals import Json, unsupported

_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "An image"),
    **dict.fromkeys(("file", "input_file", "document", "container_upload"), "A file"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "A recording"),
    **dict.fromkeys(("video", "video_url", "input_video"), "A video"),
    "encrypted_content": "Encrypted text",
}


def as_text(messages: list[Json]) -> list[Json]:
    """The messages, each with a string for its content."""
    turns = [i for i, m in enumerate(messages) if m.get("role") not in ("system", "developer")]
    roles = [messages[index].get("role") for index in turns[-2:]]
    # Chat completions have no place for an image in a result, so agents send it as the user's.
    question = turns[-1] if roles[-1:] == ["user"] and roles[0] != "tool" else None
    return [_with_text(message, index == question) for index, message in enumerate(messages)]


def text_of(content: Any, *, strict: bool = False) -> str:
    """With `strict`, what is not text is refused."""
    if content is None:
        return ""
    parts = content if isinstance(content, list) else [content]
    return "\n".join(_text(part, strict) for part in parts)


def _with_text(message: Json, strict: bool) -> Json:
    content = message.get("content")
    if message.get("role") == "assistant" and isinstance(content, list):
        if thoughts := [thought for part in content if (thought := _thought(part)) is not None]:
            message = {"reasoning_content": "".join(thoughts), **message}
        content = [part for part in content if _thought(part) is None]
    return {**message, "content": text_of(content, strict=strict)}


def _thought(part: Any) -> str | None:
    match part:
        case {"type": "thinking", "thinking": thought} | {"type": "reasoning", "text": thought}:
            return text_of(thought)
        case {"type": "redacted_thinking"}:
            return ""
    return None


def _text(part: Any, strict: bool) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)} | {
            "type": "compaction",
            "content": str(text),
        }:
            return text
        case (
            {"type": "document", "source": {"type": "text", "data": inner}}
            | {"type": "document", "source": {"type": "content", "content": inner}}
            | {"type": "search_result", "content": inner}
        ):
            labels = (part.get(name) for name in ("title", "source", "context"))
            heading = [label for label in labels if isinstance(label, str)]
            return "\n".join([*heading, text_of(inner, strict=strict)])
        case {"text": str(text), **others} if not others:
            return text
        case {"type": "text" | "input_text" | "output_text"} if part.get("text") is None:
            return ""
        case _ if strict:
            raise unsupported("messages", f"with this content {kind_of(part)}")
        case {"type": str(kind)} if kind in _MEDIA:
            return f"[{_MEDIA[kind]} was here, which this model cannot see.]"
    return as_json(part)  # Some clients send a tool's result as it was returned.
