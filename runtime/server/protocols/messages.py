"""Anthropic's /v1/messages."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator

from woodstar.runtime.events import Result, Started
from woodstar.runtime.replies import Call, CallDelta, CallStart, Text, Thought
from woodstar.runtime.server.protocols.content import text_of
from woodstar.runtime.server.protocols.conversation import (
    Conversation,
    Effort,
    ends_unfinished,
    read_schema,
)
from woodstar.runtime.server.protocols.parameters import Nested
from woodstar.runtime.server.protocols.tools import Toolbox
from woodstar.runtime.server.protocols.writer import BlockWriter, accounts
from woodstar.runtime.server.refusals import Json, Refusal, unsupported
from woodstar.runtime.server.reply import Block
from woodstar.runtime.server.request import ParsedRequest
from woodstar.runtime.server.wire import Frame

SIGNATURE = "unsigned"  # Clients drop a thinking block that has none.


class Output(Nested):
    effort: Effort | None = None
    format: Json | None = None


def _as_object(choice: Any) -> Any:
    """Proxies pass on OpenAI's form, which is the type alone."""
    return {"type": choice} if isinstance(choice, str) else choice


class MessageParameters(Conversation):
    IDLE = {"mcp_servers": [[]]}

    messages: list[Json]
    system: str | list[Json] = ""
    tool_choice: Annotated[Json, BeforeValidator(_as_object)] = {"type": "auto"}
    output_config: Output = Output()
    output_format: Json | None = None
    context_management: dict[str, list[Json]] = {}

    def to_request(self) -> ParsedRequest:
        if any(edit.get("keep") != "all" for edit in self.context_management.get("edits", ())):
            raise unsupported("context_management", "that clears anything")
        # A hosted search for tools is left out, so those that it would have found are listed.
        listed = any(str(tool.get("type")).startswith("tool_search") for tool in self.tools)
        toolbox = Toolbox()
        for tool in self.tools:
            deferred = bool(tool.get("defer_loading")) and not listed
            toolbox.add([{"input_schema": None, **tool}], deferred=deferred)
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        messages += [each for message in self.messages for each in _translate(message, toolbox)]
        format = self.output_config.format or self.output_format
        return self.chat_request(
            messages,
            toolbox,
            choice=self.tool_choice,
            parallel=not self.tool_choice.get("disable_parallel_tool_use"),
            schema=read_schema(format, "output_config.format"),
            continues=ends_unfinished(messages),
            effort=self.output_config.effort,
            think_by_default=False,
        )


def _translate(message: Json, toolbox: Toolbox) -> Iterator[Json]:
    role, content = message.get("role"), message.get("content")
    parts, thoughts, calls, answered = [], [], [], False
    blocks: list[Any] = content if isinstance(content, list) else [content or ""]
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking" | "server_tool_use" | "mcp_tool_use"}:
                pass
            case {"type": str(kind)} if kind.endswith("_tool_result"):
                pass  # A hosted tool's. The assistant's text has what it took from there.
            case {"type": "tool_use", "id": id, "name": name}:
                calls.append(
                    {"id": id, "function": {"name": name, "arguments": block.get("input")}}
                )
            case {"type": "tool_result", "tool_use_id": id}:
                answered = True
                yield {"role": "tool", "tool_call_id": id, "content": _result(block, toolbox)}
            case _:
                parts.append(_dereferenced(block, toolbox))
    if role == "assistant":
        said = "".join(map(text_of, parts))
        thought = "".join(thoughts)
        yield {
            "role": role,
            "content": said,
            "reasoning_content": thought or None,
            "tool_calls": calls,
        }
    elif parts or not answered:
        yield {"role": role, "content": parts}


def _result(block: Json, toolbox: Toolbox) -> list[Any]:
    content = block.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    return ["Error:"] * bool(block.get("is_error")) + [_dereferenced(p, toolbox) for p in parts]


def _dereferenced(block: Any, toolbox: Toolbox) -> Any:
    match block:
        case {"type": "tool_reference", "tool_name": str(name)} | {
            "type": "tool_addition",
            "tool": {"type": "tool_reference", "name": str(name)},
        }:
            return toolbox.describe([name])
    return block


class MessageWriter(BlockWriter):
    ID_PREFIX = "msg_"

    def on_start(self, started: Started) -> Iterator[Frame]:
        usage = _usage(started.prompt_tokens, started.cached_tokens, 0)
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, usage)
        yield {"type": "message_start", "message": message}

    def open_block(self, position: int, empty: Text | Thought | CallStart) -> Iterator[Frame]:
        block = self._block(empty, signature="")
        yield {"type": "content_block_start", "index": position, "content_block": block}

    def fill_block(self, position: int, piece: Text | Thought | CallDelta) -> Iterator[Frame]:
        match piece:
            case Text(text):
                yield _delta(position, type="text_delta", text=text)
            case Thought(text):
                yield _delta(position, type="thinking_delta", thinking=text)
            case CallDelta(_, text):
                yield _delta(position, type="input_json_delta", partial_json=text)

    def close_block(self, position: int) -> Iterator[Frame]:
        if isinstance(self.reply.blocks[position], Thought):
            yield _delta(position, type="signature_delta", signature=SIGNATURE)
        yield {"type": "content_block_stop", "index": position}

    def on_result(self, result: Result) -> Iterator[Frame]:
        yield {"type": "message_delta", "delta": self._stop_reason(), "usage": _final_usage(result)}
        yield {"type": "message_stop"}

    def whole(self, result: Result) -> Json:
        blocks = [self._block(part, SIGNATURE) for part in self.reply.parts]
        return self._message(blocks, self._stop_reason(), _final_usage(result))

    def failure(self, refusal: Refusal) -> Iterator[Frame]:
        yield refusal.for_anthropic()

    def ping(self) -> Iterator[Frame]:
        yield {"type": "ping"}

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        named = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**named, "content": content, **ending, "usage": usage}

    def _stop_reason(self) -> Json:
        (sample,), stop = self.samples, self.reply.stop
        if sample.out_of_room:
            wanted = self.request.sampling.max_tokens == sample.tokens
            reason = "max_tokens" if wanted else "model_context_window_exceeded"
        elif self.reply.calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _block(self, block: Block, signature: str) -> Json:
        match block:
            case Text(text):
                return {"type": "text", "text": text}
            case Thought(text):
                return {"type": "thinking", "thinking": text, "signature": signature}
        named = {"type": "tool_use", "id": f"toolu_{block.id}", "name": self.address(block).name}
        return named | {"input": block.arguments if isinstance(block, Call) else {}}


def _delta(position: int, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": position, "delta": delta}


def _usage(prompt: int, cached: int, output: int) -> Json:
    """In this protocol, input tokens leave out the cached ones."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }


def _final_usage(result: Result) -> Json:
    usage = result.usage
    counts = _usage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
    return counts | accounts(result)
