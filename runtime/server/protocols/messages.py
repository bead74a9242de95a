"""Anthropic's /v1/messages."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterator
from typing import Any

from woodstar.runtime.events import Result, Started
from woodstar.runtime.replies import Call, Part, Text, Thought
from woodstar.runtime.replies.parts import as_json
from woodstar.runtime.server.ask import Ask
from woodstar.runtime.server.protocols.parameters import (
    Effort,
    Nested,
    Parameters,
    kind_of,
    read_effort,
    read_rules,
    read_schema,
    read_tool,
)
from woodstar.runtime.server.protocols.writer import BlockWriter, accounts, frame
from woodstar.runtime.server.refusals import Json, Refusal, unsupported

SIGNATURE = "unsigned"  # clients drop a thinking block that has none


class Thinking(Nested):
    type: str
    budget_tokens: int | None = None
    display: str | None = None


class Output(Nested):
    effort: Effort | None = None
    format: Json | None = None


class MessageParameters(Parameters):
    messages: list[Json]
    system: str | list[Json] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] = []
    tools: list[Json] = []
    tool_choice: Json = {"type": "auto"}
    thinking: Thinking | None = None
    output_config: Output = Output()
    output_format: Json | None = None
    context_management: dict[str, list[Json]] = {}

    def ask(self) -> Ask:
        if other := [tool for tool in self.tools if tool.get("type") not in (None, "custom")]:
            raise unsupported("tools", kind_of(other[0]))
        if any(edit.get("keep") != "all" for edit in self.context_management.get("edits", ())):
            raise unsupported("context_management", "that clears anything")
        tools = [read_tool(tool, "input_schema") for tool in self.tools]
        rules = read_rules(
            tools,
            self._choice(),
            parallel=not self.tool_choice.get("disable_parallel_tool_use"),
            schema=read_schema(
                self.output_config.format or self.output_format, "output_config.format"
            ),
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
        )

        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        messages += [each for message in self.messages for each in _translate(message)]
        unfinished = bool(messages) and messages[-1]["role"] == "assistant"
        start = messages.pop()["content"] if unfinished and not messages[-1]["tool_calls"] else ""
        think = self.thinking.type != "disabled" if self.thinking else None
        if start and rules.force_a_form:
            raise unsupported("messages", "ending with the assistant's, with a forced format")
        return Ask(
            messages=messages,
            answer_start=start,
            tools=tools,
            think=think,
            think_by_default=False,
            template_kwargs=read_effort(self.output_config.effort)[1] if think else {},
            rules=rules,
            sampling=self.sampling(self.stop_sequences, max_tokens=self.max_tokens),
            stream=self.stream,
        )

    def _choice(self) -> str | Json:
        match self.tool_choice.get("type"):
            case "auto" | "none" as mode:
                return str(mode)
            case "any":
                return "required"
            case "tool":
                return {"type": "function", "name": self.tool_choice.get("name")}
        raise unsupported("tool_choice", kind_of(self.tool_choice))


def _translate(message: Json) -> Iterator[Json]:
    role, content = message.get("role"), message.get("content")
    texts, thoughts, calls, answered = [], [], [], False
    for block in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass
            case {"type": "tool_use", "id": id, "name": name, "input": arguments}:
                calls.append({"id": id, "function": {"name": name, "arguments": arguments}})
            case {"type": "tool_result", "tool_use_id": id}:
                answered = True
                yield {"role": "tool", "tool_call_id": id, "content": _result(block)}
            case _:
                raise unsupported("messages", f"with this content {kind_of(block)}")
    if role == "assistant":
        said = {"content": "".join(texts), "reasoning_content": "".join(thoughts) or None}
        yield {"role": role, **said, "tool_calls": calls}
    elif texts or not answered:
        yield {"role": role, "content": texts}


def _result(block: Json) -> Any:
    content = block.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    return ["Error:", *parts] if block.get("is_error") else parts


class MessageWriter(BlockWriter):
    ID_PREFIX = "msg_"

    def on_start(self, started: Started) -> Iterator[str]:
        usage = _usage(started.prompt_tokens, started.cached_tokens, 0)
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, usage)
        yield frame({"type": "message_start", "message": message})

    def open_block(self, position: int) -> Iterator[str]:
        part = self.replies[0].parts[position]
        empty = Call(part.name, {}, part.id) if isinstance(part, Call) else type(part)("")
        block = _block(empty, signature="")
        yield frame({"type": "content_block_start", "index": position, "content_block": block})

    def fill_block(self, position: int, piece: Part) -> str:
        match piece:
            case Text(text):
                return _delta(position, type="text_delta", text=text)
            case Thought(text):
                return _delta(position, type="thinking_delta", thinking=text)
            case Call(_, arguments):
                return _delta(position, type="input_json_delta", partial_json=as_json(arguments))

    def close_block(self, position: int) -> Iterator[str]:
        if isinstance(self.replies[0].parts[position], Thought):
            yield _delta(position, type="signature_delta", signature=SIGNATURE)
        yield frame({"type": "content_block_stop", "index": position})

    def on_result(self, result: Result) -> Iterator[str]:
        usage = _final_usage(result)
        yield frame({"type": "message_delta", "delta": self._ending(result), "usage": usage})
        yield frame({"type": "message_stop"})

    def whole(self, result: Result) -> Json:
        blocks = [_block(part, SIGNATURE) for part in self.replies[0].parts]
        return self._message(blocks, self._ending(result), _final_usage(result))

    def failure(self, refusal: Refusal) -> str:
        return frame(refusal.for_anthropic())

    def ping(self) -> str:
        return frame({"type": "ping"})

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        named = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**named, "content": content, **ending, "usage": usage}

    def _ending(self, result: Result) -> Json:
        choice = result.choices[0]
        if choice.finish_reason == "length":
            wanted = self.ask.sampling.max_tokens == len(choice.token_ids)
            reason = "max_tokens" if wanted else "model_context_window_exceeded"
        elif self.replies[0].calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if choice.stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": choice.stop}


def _block(part: Part, signature: str) -> Json:
    match part:
        case Text(text):
            return {"type": "text", "text": text}
        case Thought(text):
            return {"type": "thinking", "thinking": text, "signature": signature}
        case Call(name, arguments, id):
            return {"type": "tool_use", "id": f"toolu_{id}", "name": name, "input": arguments}


def _delta(position: int, **delta: str) -> str:
    return frame({"type": "content_block_delta", "index": position, "delta": delta})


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
