"""Restates a tool whose valid or nearly valid schema makes a template fail.

gpt-oss's template, for one, joins an enum's default to a string. Only the prompt sees the result:
calls are parsed and constrained by the schema that the client sent.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")


def fit_tool(tool: Any, takes: Callable[[Any], bool]) -> Any:
    """The first of ever plainer forms that the template `takes`, or else the tool as it is."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or takes(tool):
        return tool
    description, schema = _text(function.get("description") or ""), function.get("parameters")
    plainer = (
        (description, _plain(schema, every_default=False)),
        (description, _plain(schema, every_default=True)),
        (f"{description} Its arguments fit: {_text(schema)}".lstrip(), _outline(schema)),
    )
    for description, parameters in plainer:
        restated = {**function, "description": description, "parameters": parameters}
        if takes(candidate := {"type": "function", "function": restated}):
            return candidate
    return tool


def _plain(schema: Any, *, every_default: bool) -> dict[str, Any]:
    """Each keyword has its usual type or is left out, and `true` becomes the empty schema."""

    def inner(value: Any) -> dict[str, Any]:
        return _plain(value, every_default=every_default)

    plain: dict[str, Any] = {}
    for key, value in schema.items() if isinstance(schema, Mapping) else ():
        if key in _SCHEMA_MAPS:
            if isinstance(value, Mapping):
                plain[key] = {name: inner(each) for name, each in value.items()}
        elif key in _SCHEMA_LISTS:
            if isinstance(value, list):
                plain[key] = list(map(inner, value))
        elif key in ("required", "enum"):
            if isinstance(value, list):
                plain[key] = value
        elif key == "items":
            plain[key] = inner({"anyOf": value} if isinstance(value, list) else value)
        elif key == "description":
            plain[key] = "" if value is None else _text(value)
        elif key == "default" and (every_default or schema.keys() & {"enum", "oneOf"}):
            plain[key] = _text(value)
        else:
            plain[key] = value
    return plain


def _outline(schema: Any) -> dict[str, Any]:
    """Only the names of the arguments, and which of them are required."""
    plain = _plain(schema, every_default=False)
    names = {name: {"type": "any", "description": ""} for name in plain.get("properties", ())}
    required = [name for name in names if name in plain.get("required", ())]
    return {"type": "object", "properties": names, "required": required}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
