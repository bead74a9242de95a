"""Audio in messages. A part holds its clip's codes, so a saved transcript needs no sound file."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def audio_parts(messages: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    for message in messages:
        if isinstance(content := message.get("content"), list | tuple):
            yield from (p for p in content if isinstance(p, Mapping) and p.get("type") == "audio")


def with_audio(parts: Iterable[Mapping[str, Any]], text: str) -> str | list[dict[str, Any]]:
    """A message's content: the clips, then any text."""
    clips = [dict(part) for part in parts]
    return clips + [{"type": "text", "text": text}] * bool(text) if clips else text


def text_of(message: Mapping[str, Any], clip: str = "[audio] ") -> str:
    """A message's content, for reading, with `clip` in place of each audio part."""
    if not isinstance(content := message.get("content", ""), list):
        return str(content)
    return "".join(str(p.get("text", clip) if isinstance(p, dict) else p) for p in content)
