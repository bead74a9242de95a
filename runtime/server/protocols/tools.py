"""A request's tools, in any protocol's form, as the flat list of functions that models know."""

import re
from typing import Any

from woodstar.runtime.replies import InputGrammar, Tool
from woodstar.runtime.replies.grammar import Rules
from woodstar.runtime.replies.parts import NAME, as_json
from woodstar.runtime.server.protocols.parameters import kind_of
from woodstar.runtime.server.refusals import Json, Refusal, unsupported
from woodstar.runtime.server.request import ToolAddress

TOOL_SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"


class Toolbox:
    """A deferred tool may be called, but the prompt does not list it.

    It is described where the history loads it, so the prompt's start stays the same and is reused.
    """

    def __init__(self) -> None:
        self.addresses: dict[str, ToolAddress] = {}
        self.left_out: list[str] = []  # the types of tools that only their own provider can run
        self._tools: dict[str, Tool] = {}
        self._listed: set[str] = set()
        self._flat_names: dict[tuple[str | None, str], str] = {}
        self._by_bare_name: dict[str, str] = {}

    def add(self, declarations: Any, *, deferred: bool = False) -> list[Tool]:
        if not isinstance(declarations, list):
            raise Refusal("tools must be a list", param="tools")
        tools = []
        for declared in declarations:
            match declared:
                case {"type": "namespace", "tools": list(members)}:
                    namespace, about = _name(declared), _description(declared)
                    for index, member in enumerate(members):
                        tools += self._add_one(member, namespace, "" if index else about)
                case _:
                    tools += self._add_one(declared, None, "")
        self._listed.update(() if deferred else (tool.name for tool in tools))
        return tools

    def _add_one(self, declared: Any, namespace: str | None, about: str) -> list[Tool]:
        """`about` describes the namespace, which is done once, with its first tool."""
        free_form = searches = False
        match declared:
            case {"function": dict(inner)}:
                declared = inner
            case {"custom": dict(inner)}:
                declared, free_form = inner, True
            case {"type": "tool_search", "execution": "client"}:
                declared, searches = {**declared, "name": TOOL_SEARCH}, True
            case {"type": "custom"}:
                free_form = "input_schema" not in declared
            case {"type": str(kind)} if kind != "function":
                self.left_out.append(kind)
                return []
            case dict() if [*declared.values()] == [{}]:  # Gemini's clients name one by its key.
                self.left_out += declared
                return []
        address = ToolAddress(_name(declared), namespace, searches)
        name, description = self._register(address), _description(declared)
        if about:
            description = f"{description}\n\nAbout the tools of {namespace}: {about}".lstrip()
        if free_form:
            tool = Tool.taking_text(name, description, _grammar(declared.get("format")))
        else:
            tool = Tool(name, description, _schema(declared), bool(declared.get("strict")))
        self._tools[name] = tool
        return [tool]

    def _register(self, address: ToolAddress) -> str:
        key = address.namespace, address.name
        if key not in self._flat_names:
            name = _joined(*key)
            while name in self.addresses:
                name += "_"
            self._flat_names[key], self.addresses[name] = name, address
            self._by_bare_name.setdefault(address.name, name)
        return self._flat_names[key]

    def flat_name(self, reference: Json) -> str:
        """The model's name for the tool that a call or a choice names, even if it is now gone."""
        namespace, name = reference.get("namespace") or None, reference.get("name")
        if not (isinstance(name, str) and isinstance(namespace, str | None)):
            raise Refusal("a tool call or a tool_choice must name its function")
        if known := self._flat_names.get((namespace, name)):
            return known
        return _joined(namespace, name) if namespace else self._by_bare_name.get(name, name)

    def describe(self, names: list[str]) -> str:
        """Tells the model of tools that were loaded in the middle of a conversation."""
        lines = (
            as_json(self._tools[name].declaration()["function"]) if name in self._tools else name
            for name in names
        )
        return "\n".join(["You can now call these tools:", *lines]) if names else "No tools match."

    def rules(self, choice: str | Json, *, parallel: bool, **others: Any) -> Rules:
        """`choice` is in either of OpenAI's forms."""
        match choice:
            case "none" | {"type": "none"}:
                return Rules(**others)
            case "auto" | {"type": "auto"}:
                mode, names = "auto", list(self._tools)
            case "required" | "any" | {"type": "required" | "any"}:
                mode, names = "required", list(self._tools)
            case {"type": "function" | "custom" | "tool"} | {"function": dict()}:
                mode, names, parallel = "required", [self._chosen(choice)], False
            case {"allowed_tools": {"mode": str(mode), "tools": list(allowed)}} | {
                "mode": str(mode),
                "tools": list(allowed),
            }:
                names = [self._chosen(each) for each in allowed if not _is_hosted(each)]
            case _:
                raise unsupported(
                    "tool_choice", choice if isinstance(choice, str) else kind_of(choice)
                )
        lacking = f" ({', '.join(self.left_out):.100} cannot be run here)" * bool(self.left_out)
        if missing := [name for name in names if name not in self._tools]:
            message = f"tool_choice: {missing[0]!r:.100} is not in tools{lacking}"
            raise Refusal(message, param="tool_choice")
        if mode == "required" and not names:
            message = f"tool_choice requires a call, but there are no tools{lacking}"
            raise Refusal(message, param="tool_choice")
        tools = [self._tools[name] for name in dict.fromkeys(names)]
        return Rules(tools=tools, must_call=mode == "required", parallel=parallel, **others)

    def listed(self, rules: Rules) -> list[Tool]:
        """A forced call keeps every tool in the prompt, so that the turns round it are reused."""
        tools = self._tools.values() if rules.must_call else rules.tools
        return [tool for tool in tools if tool.name in self._listed]

    def _chosen(self, reference: Any) -> str:
        match reference:
            case {"function": dict(named)} | {"custom": dict(named)} | dict(named):
                return self.flat_name(named)
        raise Refusal("tool_choice must name its function", param="tool_choice")


def _is_hosted(reference: Any) -> bool:
    return isinstance(reference, dict) and reference.get("type") not in (None, "function", "custom")


def _joined(namespace: str | None, name: str) -> str:
    if namespace is None or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def _name(declared: Any) -> str:
    name = declared.get("name") if isinstance(declared, dict) else None
    if not (isinstance(name, str) and len(name) <= 128 and re.fullmatch(NAME, name)):
        message = f"tools: {name!r:.100} is not a name of letters, digits and _-./"
        raise Refusal(message, param="tools")
    return name


def _description(declared: Json) -> str:
    if not isinstance(description := declared.get("description") or "", str):
        raise Refusal(f"tools: the description of {declared['name']} must be text", param="tools")
    return description


def _schema(declared: Json) -> Json:
    schema = declared.get("parameters") or declared.get("input_schema") or Tool("").parameters
    if not isinstance(schema, dict):
        raise Refusal(f"tools: the schema of {declared['name']} must be an object", param="tools")
    return schema


def _grammar(format: Any) -> InputGrammar | None:
    match format:
        case None | {"type": "text"}:
            return None
        case {"grammar": {"syntax": "lark" | "regex" as syntax, "definition": str(text)}} | {
            "syntax": "lark" | "regex" as syntax,
            "definition": str(text),
        }:
            return InputGrammar(syntax, text)
    raise Refusal("tools: a format must be text, or a grammar in lark or regex", param="tools")
