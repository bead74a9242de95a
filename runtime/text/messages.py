"""Chat messages as clients send them, put in the one form that templates expect."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from woodstar.traces.errors import WoodstarError

Message: TypeAlias = Mapping[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_DEPTH = 100
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Verbatim(str):
    """Text in a message that the program wrote itself, in which control tokens do count."""


def normalise(message: Message, *, audio: bool) -> dict[str, Any]:
    """`audio` says whether the model takes audio parts."""
    role = message.get("role") if isinstance(message, Mapping) else None
    if role not in ROLES:
        raise WoodstarError(f"a message's role must be one of {', '.join(ROLES)}, not {role!r}")
    result = {key: value for key, value in message.items() if value is not None}
    result["role"] = "system" if role == "developer" else role
    result["content"] = _content(result.get("content", ""), audio)
    if reasoning := next((result[key] for key in _REASONING_KEYS if result.get(key)), None):
        if not isinstance(reasoning, str):
            raise WoodstarError("a message's reasoning must be text")
        result.update(reasoning_content=reasoning, thinking=reasoning)
    if calls := result.pop("tool_calls", None):
        result["tool_calls"] = map_arguments(calls, _parse_arguments)
    return result


def map_arguments(calls: Any, change: Callable[[Any], Any]) -> list[dict[str, Any]]:
    changed = []
    for call in calls if isinstance(calls, list | tuple) else [None]:
        if not isinstance(call, Mapping):
            raise WoodstarError("tool_calls must be a list of objects")
        function = call.get("function", call)
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise WoodstarError("a tool call must name its function")
        function = {**function, "arguments": change(function.get("arguments") or {})}
        changed.append({"type": "function", **call, "function": function})
    return changed


def fold_system(
    messages: Sequence[dict[str, Any]], shield: Callable[[str], str], *, first: bool
) -> list[dict[str, Any]]:
    """For a template that drops or refuses system messages, or takes only the `first`.

    Those that open the chat are joined; the others become part of the user's turn beside them.
    """
    folded: list[dict[str, Any]] = []
    joining = False
    for message in messages:
        is_system = message["role"] == "system"
        opening = first and all(earlier["role"] == "system" for earlier in folded[-1:])
        role = "user" if is_system and not opening else message["role"]
        texts = [m["content"] for m in (*folded[-1:], message) if isinstance(m["content"], str)]
        if (is_system or joining) and len(texts) == 2 and folded[-1]["role"] == role:
            ours = any(isinstance(text, Verbatim) for text in texts)
            joined = Verbatim("\n\n".join(map_text(texts, shield))) if ours else "\n\n".join(texts)
            folded[-1] = {**folded[-1], "content": joined}
        else:
            folded.append({**message, "role": role})
        joining = is_system
    return folded


def map_text(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """A copy of JSON-like data, with every string changed, keys included."""
    if depth > MAX_DEPTH:
        raise WoodstarError(f"messages and tools cannot be nested more than {MAX_DEPTH} deep")
    if isinstance(value, str):
        return str.__str__(value) if isinstance(value, Verbatim) else change(value)
    if isinstance(value, Mapping):
        return {
            map_text(key, change): map_text(item, change, depth + 1) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [map_text(item, change, depth + 1) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise WoodstarError(f"messages and tools must be JSON data, not {type(value).__name__}")


def _content(content: Any, audio: bool) -> str | list[Any]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise WoodstarError("a message's content must be text or a list of parts")
    texts = []
    for part in content:
        match part:
            case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case {"type": "audio"} if audio:
                pass
            case _:
                kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
                raise WoodstarError(f"this model cannot take a content part of type {kind!r}")
    return "\n".join(texts) if len(texts) == len(content) else list(content)


def _parse_arguments(arguments: Any) -> Any:
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a call that was cut short stays as it is
            return json.loads(arguments)
    return arguments
