"""What the protocols' requests share.

Invariant: no parameter is dropped unless it is a hint, or has a value that changes nothing. Any
other that no field takes is refused by name.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from woodstar.runtime.replies import Tool
from woodstar.runtime.replies.calls import NAME
from woodstar.runtime.replies.grammar import Rules
from woodstar.runtime.replies.parts import Schema
from woodstar.runtime.sampling import Sampling
from woodstar.runtime.server.ask import Ask
from woodstar.runtime.server.refusals import Json, Refusal, unsupported

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# The server has one model, whatever a client calls it, and always reuses what it can.
HINTS = frozenset(
    {"model", "cache_control", "cache_prompt", "metadata", "client_metadata", "store", "user"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"}
    | {"safety_identifier", "service_tier", "inference_geo", "speed", "diagnostics"}
    | {"include", "return_token_ids", "storage_routing"}
)
MAX_VALUES, MAX_DEPTH = 32_768, 32
MAX_STOPS, MAX_STOP_LENGTH = 32, 256


class Nested(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Parameters(Nested):
    """The fields here are taken by every protocol, as other local servers take them."""

    # Parameters that we cannot honour, with the values at which they ask for nothing.
    IDLE: ClassVar[Mapping[str, Sequence[Any]]] = {}

    stream: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    ignore_eos: bool = False
    min_tokens: int = 0

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = json.loads(body, parse_float=_finite, parse_constant=_finite)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"the body is not valid JSON: {error!s:.200}") from None
        if not isinstance(given, dict):
            raise Refusal("the body must be a JSON object")
        _check_shape({**given, "prompt": None}, max(MAX_VALUES, len(body) // 32))
        asked = {
            name: value
            for name, value in given.items()
            if value is not None and value not in cls.IDLE.get(name, ())
        }
        if unknown := asked.keys() - cls.model_fields.keys() - HINTS:
            raise unsupported(min(unknown), "with this value" * (min(unknown) in cls.IDLE))
        try:
            return cls.model_validate({k: v for k, v in asked.items() if k in cls.model_fields})
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            place = ".".join(map(str, first["loc"]))[:100]
            raise Refusal(f"{place}: {first['msg']}", param=str(first["loc"][0])) from None

    def ask(self) -> Ask:
        raise NotImplementedError

    def sampling(self, stop: str | Sequence[str] = (), **own: Any) -> Sampling:
        if self.min_tokens and not self.ignore_eos:
            raise unsupported("min_tokens", "without ignore_eos")
        stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stops):
            limit = f"{MAX_STOPS} strings of {MAX_STOP_LENGTH} characters"
            raise Refusal(f"stop takes at most {limit}", param="stop")
        shared = self.model_dump(include=Parameters.model_fields.keys() - {"stream", "min_tokens"})
        if self.top_k == -1:  # other servers' way to keep all
            shared["top_k"] = 0
        return Sampling(**shared, **own, stop=stops)


def _check_shape(body: Json, most: int) -> None:
    """A small value costs many times its bytes once it is copied, rendered or compiled."""
    level: list[Any] = [body]
    left = most
    for _ in range(MAX_DEPTH):
        holders = [each for each in level if isinstance(each, dict | list)]
        if (left := left - sum(map(len, holders))) < 0:
            raise Refusal(f"the body holds more than {most} JSON values", 413)
        level = [v for each in holders for v in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise Refusal(f"the body is nested more than {MAX_DEPTH} deep")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def read_tool(declared: Any, schema_key: str = "parameters") -> Tool:
    name = declared.get("name") if isinstance(declared, dict) else None
    if not (isinstance(name, str) and len(name) <= 128 and re.fullmatch(NAME, name)):
        raise Refusal(
            f"tools: {name!r:.100} is not a name of letters, digits and _-./", param="tools"
        )
    description, schema = declared.get("description") or "", declared.get(schema_key)
    if not (isinstance(description, str) and isinstance(schema, dict | None)):
        raise Refusal(f"tools: {name} needs text for description and an object for {schema_key}")
    return Tool(name, description, schema or Tool("").parameters, bool(declared.get("strict")))


def read_rules(tools: Sequence[Tool], choice: str | Json, parallel: bool, **others: Any) -> Rules:
    """`choice` is in either of OpenAI's forms."""
    match choice:
        case "none":
            return Rules(**others)
        case "auto" | "required":
            mode, names = choice, [tool.name for tool in tools]
        case {"type": "function"}:
            mode, names, parallel = "required", [_name_in(choice)], False
        case {"allowed_tools": {"mode": str(mode), "tools": list(allowed)}} | {
            "mode": str(mode),
            "tools": list(allowed),
        }:
            names = list(map(_name_in, allowed))
        case _:
            raise unsupported("tool_choice", repr(choice))
    by_name = {tool.name: tool for tool in tools}
    if missing := [name for name in names if name not in by_name]:
        raise Refusal(f"tool_choice: {missing[0]!r:.100} is not in tools", param="tool_choice")
    if mode == "required" and not names:
        raise Refusal("tool_choice requires a call, but there are no tools", param="tool_choice")
    allowed = [by_name[name] for name in dict.fromkeys(names)]
    return Rules(tools=allowed, must_call=mode == "required", parallel=parallel, **others)


def _name_in(reference: Any) -> str:
    match reference:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise Refusal("tool_choice must name its function", param="tool_choice")


def read_schema(format: Json | None, param: str) -> Schema | None:
    match format:
        case None | {"type": "text"}:
            return None
        case {"json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise Refusal(f"{param} must be text, json_object, or json_schema with a schema", param=param)


def read_effort(effort: Effort | None) -> tuple[bool | None, Json]:
    """Whether to think, and the template's variables for how much."""
    if effort in (None, "none"):
        return (None if effort is None else False), {}
    nearest = {"minimal": "low", "xhigh": "high"}
    return True, {"reasoning_effort": nearest.get(effort, effort)}


def kind_of(item: Any) -> str:
    return f"of type {item.get('type') if isinstance(item, dict) else type(item).__name__!r}"
