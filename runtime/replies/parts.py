"""What a reply is made of, whatever the model's format and the client's protocol."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]

JSON_TYPES: dict[type, str] = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False  # whether its calls must fit `parameters` even when they are not forced

    @property
    def properties(self) -> dict[str, Any]:
        properties = self.parameters.get("properties")
        return properties if isinstance(properties, dict) else {}

    def declaration(self) -> dict[str, Any]:
        """The form that chat templates take."""
        keys = ("name", "description", "parameters")
        return {"type": "function", "function": {key: getattr(self, key) for key in keys}}

    def alternatives(self, key: str) -> list[Schema]:
        """The schemas that one argument may fit, each with at most one type."""
        found: list[Schema] = []
        pending, followed = [self.properties.get(key, {})], set()
        while pending:
            match pending.pop():
                case {"$ref": str(path)}:
                    if path not in followed:
                        followed.add(path)
                        pending.append(self._follow(path))
                case {"anyOf": list(options)} | {"oneOf": list(options)}:
                    pending += options
                case {"type": list(types)} as schema:
                    pending += [{**schema, "type": each} for each in types]
                case schema:
                    found.append(schema if isinstance(schema, dict) else {})
        return found

    def _follow(self, path: str) -> Any:
        target: Any = self.parameters
        for step in path.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return target


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: secrets.token_hex(12), compare=False)


Part: TypeAlias = Text | Thought | Call


def as_json(value: Any) -> str:
    """Spaced as templates write JSON, so that a call is rendered again as it was generated."""
    return json.dumps(value, ensure_ascii=False)
