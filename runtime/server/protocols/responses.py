"""OpenAI's /v1/responses, without stored state: a client sends the whole transcript."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, ClassVar, Literal

from woodstar.runtime.events import Result, Started, Token
from woodstar.runtime.replies import Call, Part, Text, Thought
from woodstar.runtime.replies.parts import as_json
from woodstar.runtime.server.ask import Ask
from woodstar.runtime.server.prompts import Job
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
from woodstar.runtime.text import Tokenizer
from woodstar.runtime.text.messages import normalise

_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"}


class Reasoning(Nested):
    effort: Effort | None = None
    summary: str | None = None  # this and the next are hints: the reasoning itself is returned
    generate_summary: str | None = None
    context: Literal["auto", "all_turns"] | None = None


class TextOptions(Nested):
    format: Json | None = None
    verbosity: Literal["medium"] | None = None


class ResponseParameters(Parameters):
    IDLE: ClassVar[Mapping[str, Sequence[Any]]] = {
        "background": [False],
        "truncation": ["disabled"],
        "context_management": [[]],
    }

    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: int | None = None
    top_logprobs: int = 0
    include: list[str] = []
    stream_options: Json = {}
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()

    def ask(self) -> Ask:
        if other := [tool for tool in self.tools if tool.get("type") != "function"]:
            raise unsupported("tools", kind_of(other[0]))
        tools = list(map(read_tool, self.tools))
        schema = read_schema(self.text.format, "text.format")
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        think, variables = read_effort(self.reasoning.effort)
        return Ask(
            messages=[*system, *_translate(items)],
            tools=tools,
            think=think,
            template_kwargs=variables,
            rules=read_rules(tools, self.tool_choice, self.parallel_tool_calls, schema=schema),
            sampling=self.sampling(
                max_tokens=self.max_output_tokens, top_logprobs=self.top_logprobs
            ),
            stream=self.stream,
            logprobs=self.top_logprobs > 0 or "message.output_text.logprobs" in self.include,
            echo={name: getattr(self, name) for name in (*_ECHOED, "tools", "tool_choice")},
        )


def _translate(items: list[Json]) -> list[Json]:
    """Reasoning, text and calls that follow one another are one turn of the assistant's."""
    messages: list[Json] = []

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        match item:
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                call = {"id": id, "function": {"name": name, "arguments": arguments}}
                turn()["tool_calls"].append(call)
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": output})
            case {"type": "reasoning"}:
                parts = item.get("content") or item.get("summary")
                thought = "".join(map(_reasoning, parts if isinstance(parts, list) else ()))
                turn()["reasoning_content"] = turn().get("reasoning_content", "") + thought
            case {"role": "assistant"}:
                turn()["content"] += normalise(item, audio=False)["content"]
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case _:
                raise unsupported("input", f"with this item {kind_of(item)}")
    return messages


def _reasoning(part: Any) -> str:
    match part:
        case {"text": str(text)}:
            return text
    raise unsupported("input", f"with this reasoning {kind_of(part)}")


class ResponseWriter(BlockWriter):
    ID_PREFIX = "resp_"

    def __init__(self, job: Job, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(job, model, tokenizer)
        self._numbers = count()
        self._created = False
        self._streamed = 0  # tokens whose logprobs have gone out in a delta

    def on_start(self, started: Started) -> Iterator[str]:
        yield self.ping()

    def open_block(self, position: int) -> Iterator[str]:
        part, item = self.replies[0].parts[position], self._item(position)
        emptied: Json = {"arguments": ""} if isinstance(part, Call) else {"content": []}
        item |= {**emptied, "status": "in_progress"}
        yield self._event("output_item.added", output_index=position, item=item)
        if not isinstance(part, Call):
            empty = self._content(type(part)(""), [])
            yield self._event("content_part.added", **self._place(position), part=empty)

    def fill_block(self, position: int, piece: Part) -> str:
        place = self._place(position)
        match piece:
            case Text(text):
                tokens = self.replies[0].tokens
                logprobs = list(map(self.logprob, tokens[self._streamed :]))
                self._streamed = len(tokens)
                return self._event("output_text.delta", **place, delta=text, logprobs=logprobs)
            case Thought(text):
                return self._event("reasoning_text.delta", **place, delta=text)
            case Call(_, arguments):
                return self._event(
                    "function_call_arguments.delta", **place, delta=as_json(arguments)
                )

    def close_block(self, position: int) -> Iterator[str]:
        place, item = self._place(position), self._item(position)
        if "content" in item:
            part = item["content"][0]
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._event(f"{part['type']}.done", **place, **fields)
            yield self._event("content_part.done", **place, part=part)
        else:
            yield self._event("function_call_arguments.done", **place, arguments=item["arguments"])
        yield self._event("output_item.done", output_index=position, item=item)

    def on_result(self, result: Result) -> Iterator[str]:
        response = self.whole(result)
        yield self._event(response["status"], response=response)

    def whole(self, result: Result) -> Json:
        usage, reply = result.usage, self.replies[0]
        cut = result.choices[0].finish_reason == "length"
        return self._response("incomplete" if cut else "completed") | {
            "output": list(map(self._item, range(len(reply.parts)))),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                **accounts(result),
            },
        }

    def failure(self, refusal: Refusal) -> str:
        error = {"code": "server_error", "message": str(refusal)}
        return self.ping() + self._event(
            "failed", response=self._response("failed") | {"error": error}
        )

    def ping(self) -> str:
        names = ("in_progress",) if self._created else ("created", "in_progress")
        self._created = True
        return "".join(self._event(name, response=self._response("in_progress")) for name in names)

    def _event(self, name: str, **fields: Any) -> str:
        return frame({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})

    def _response(self, status: str) -> Json:
        named = {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
        }
        return {**named, **self.ask.echo, "status": status, "output": [], "store": False}

    def _place(self, position: int) -> Json:
        place = {"item_id": self._item_id(position), "output_index": position}
        return (
            place
            if isinstance(self.replies[0].parts[position], Call)
            else place | {"content_index": 0}
        )

    def _item_id(self, position: int) -> str:
        kind = {Text: "msg", Thought: "rs", Call: "fc"}[type(self.replies[0].parts[position])]
        return f"{kind}_{self.id.removeprefix(self.ID_PREFIX)}_{position}"

    def _item(self, position: int) -> Json:
        reply, item = self.replies[0], {"id": self._item_id(position), "status": "completed"}
        match part := reply.parts[position]:
            case Text():
                first = not any(isinstance(earlier, Text) for earlier in reply.parts[:position])
                content = [self._content(part, reply.tokens if first else [])]
                return {"type": "message", **item, "role": "assistant", "content": content}
            case Thought():
                return {
                    "type": "reasoning",
                    **item,
                    "summary": [],
                    "content": [self._content(part, [])],
                }
            case Call(name, arguments, id):
                call = {"call_id": f"call_{id}", "name": name, "arguments": as_json(arguments)}
                return {"type": "function_call", **item, **call}

    def _content(self, part: Text | Thought, tokens: list[Token]) -> Json:
        if isinstance(part, Thought):
            return {"type": "reasoning_text", "text": part.text}
        logprobs = list(map(self.logprob, tokens))
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs}
