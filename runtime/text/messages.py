"""Chat messages as clients send them, put in the one form that templates expect."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from woodstar.traces.errors import WoodstarError

Message: TypeAlias = Mapping[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_DEPTH = 100
_ARGUMENTS_DEPTH = 5  # how deep a call's arguments lie in a message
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
    content = result.get("content", "")
    result["content"] = _content(_result_as_text(content) if role == "tool" else content, audio)
    for key in _REASONING_KEYS:
        if result.get(key) in (False, [], {}):
            del result[key]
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
        function = {**function, "arguments": change(function.get("arguments"))}
        changed.append({**call, "type": "function", "function": function})
    return changed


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
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "audio"} if audio:
                pass
            case _:
                kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
                raise WoodstarError(f"this model cannot take a content part of type {kind!r}")
    return "\n".join(texts) if len(texts) == len(content) else list(content)


def _result_as_text(content: Any) -> Any:
    """Some clients send what a tool returned as it is, and not as text or parts."""
    is_parts = isinstance(content, list | tuple) and all(map(_is_part, content))
    if is_parts or isinstance(content, str):
        return content
    return json.dumps(map_text(content, str), ensure_ascii=False)


def _is_part(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, Mapping) and "type" in part)


def _parse_arguments(arguments: Any) -> Mapping[str, Any]:
    """Always an object. A client keeps a bad call in its history, and sends it with every turn."""
    value = arguments
    for _ in range(2):  # Some clients encode the JSON text once more.
        if isinstance(value, str):
            value = _parse_json(value)
    if value is None or value == []:
        return {}
    return value if isinstance(value, Mapping) else {"arguments": value}


def _parse_json(text: str) -> Any:
    """An object that was cut short keeps what was written of it. Other text stays as it is."""
    try:
        try:
            value = json.loads(text.strip() or "null", strict=False)
        except ValueError:
            from pydantic_core import from_json

            cut_short = text.lstrip().startswith("{")
            value = from_json(text, allow_partial="trailing-strings") if cut_short else text
        return map_text(value, str, _ARGUMENTS_DEPTH)
    except (ValueError, TypeError, RecursionError, WoodstarError):
        return text
