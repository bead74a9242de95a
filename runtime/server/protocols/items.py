"""The input items of OpenAI's /v1/responses, as chat messages."""

from typing import Any

from woodstar.runtime.replies import INPUT
from woodstar.runtime.server.protocols.content import text_of
from woodstar.runtime.server.protocols.parameters import kind_of
from woodstar.runtime.server.protocols.tools import TOOL_SEARCH, Toolbox
from woodstar.runtime.server.refusals import Json, unsupported

_BOOKKEEPING = ("type", "id", "call_id", "status")


def read_items(items: list[Json], toolbox: Toolbox) -> list[Json]:
    """Reasoning, text and calls that follow one another are one turn of the assistant's.

    Tools that the items load are added to `toolbox`.
    """
    messages: list[Json] = []
    begun = False  # whether there is more than a system prompt yet

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    def call(name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        turn()["tool_calls"].append({"id": item.get("call_id"), "function": function})

    def result(content: Any) -> None:
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})

    def loaded(tools: Any) -> str:
        return toolbox.describe([tool.name for tool in toolbox.add(tools, deferred=True)])

    for item in items:
        match item:
            case {"type": "function_call"}:
                call(toolbox.flat_name(item), item.get("arguments"))
            case {"type": "custom_tool_call"}:
                call(toolbox.flat_name(item), {INPUT: item.get("input") or ""})
            case {"type": "tool_search_call"}:
                call(TOOL_SEARCH, item.get("arguments"))
            case {"type": "tool_search_output", "tools": tools}:
                result(loaded(tools))
            case {"type": "additional_tools", "tools": tools} if begun:
                messages.append({"role": "system", "content": loaded(tools)})
            case {"type": "additional_tools", "tools": tools}:
                toolbox.add(tools)
            case {"type": str(kind)} if kind.endswith("_call_output"):
                result(item.get("output"))
            case {"type": str(kind), "call_id": _} if kind.endswith("_call"):
                # The client ran one of OpenAI's own tools, such as a shell, for another model.
                given = {name: value for name, value in item.items() if name not in _BOOKKEEPING}
                call(kind.removesuffix("_call"), given)
            case {"type": str(kind)} if kind.endswith("_call") or kind.startswith("mcp_"):
                pass  # A hosted tool's. The assistant's text has what it took from there.
            case {"type": "reasoning"}:
                parts = item.get("content") or item.get("summary")
                if thought := "".join(map(_reasoning, parts if isinstance(parts, list) else ())):
                    turn()["reasoning_content"] = turn().get("reasoning_content", "") + thought
            case {"type": "agent_message", "author": str(author), "content": content}:
                messages.append({"role": "user", "content": f"From {author}:\n{text_of(content)}"})
            case {"type": "current_time_reminder", "current_time": str(time)}:
                messages.append({"role": "system", "content": f"The time is {time}."})
            case {"type": "compaction" | "compaction_summary" | "context_compaction"}:
                # Only the provider that wrote such a summary can read it.
                note = text_of({"type": "encrypted_content"})
                messages.append({"role": "user", "content": note})
            case {"type": "ghost_snapshot"}:
                pass  # Codex keeps this to undo a turn.
            case {"role": "assistant"}:
                turn()["content"] += text_of(item.get("content"))
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case _:
                raise unsupported("input", f"with this item {kind_of(item)}")
        begun |= bool(messages) and messages[-1]["role"] not in ("system", "developer")
    return messages


def _reasoning(part: Any) -> str:
    match part:
        case str(text) | {"text": str(text)}:
            return text
    raise unsupported("input", f"with this reasoning {kind_of(part)}")
