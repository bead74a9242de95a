"""OpenAI's /v1/chat/completions."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from woodstar.runtime.replies import Call, Text, Thought
from woodstar.runtime.replies.parts import as_json
from woodstar.runtime.server.ask import Ask
from woodstar.runtime.server.protocols.completions import ChoiceParameters, ChoiceWriter
from woodstar.runtime.server.protocols.parameters import (
    Effort,
    kind_of,
    read_effort,
    read_rules,
    read_schema,
    read_tool,
)
from woodstar.runtime.server.protocols.writer import Placed
from woodstar.runtime.server.refusals import Json, unsupported


class ChatParameters(ChoiceParameters):
    IDLE: ClassVar[Mapping[str, Sequence[Any]]] = {
        "modalities": [["text"]],
        "verbosity": ["medium"],
        "functions": [[]],
        "function_call": ["none"],
    }

    messages: list[Json]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = {}

    def ask(self) -> Ask:
        if other := [tool for tool in self.tools if tool.get("type", "function") != "function"]:
            raise unsupported("tools", kind_of(other[0]))
        for name in ("function_call", "audio"):
            if any(message.get(name) for message in self.messages):
                raise unsupported("messages", f"with {name}")
        tools = [read_tool(tool.get("function")) for tool in self.tools]
        schema = read_schema(self.response_format, "response_format")
        think, variables = read_effort(self.reasoning_effort)
        switch = self.chat_template_kwargs.get("enable_thinking")
        longest = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return Ask(
            messages=self.messages,
            tools=tools,
            think=switch if isinstance(switch, bool) else think,
            template_kwargs=variables | self.chat_template_kwargs,
            rules=read_rules(tools, self.tool_choice, self.parallel_tool_calls, schema=schema),
            sampling=self.sampling(
                self.stop, max_tokens=longest, n=self.n, top_logprobs=self.top_logprobs
            ),
            stream=self.stream,
            logprobs=self.logprobs or self.top_logprobs > 0,
            echo=self.stream_options,
        )


class ChatWriter(ChoiceWriter):
    ID_PREFIX, OBJECT, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    _begun = False

    def on_pieces(self, index: int, pieces: list[Placed]) -> Iterator[str]:
        # Clients want the role alone in each sample's first chunk, and time the first token by it.
        for each in () if self._begun else range(len(self.replies)):
            opening = {"role": "assistant", "content": ""}
            yield self.chunk(
                {"index": each, "delta": opening, "logprobs": None, "finish_reason": None}
            )
        self._begun = True
        yield from super().on_pieces(index, pieces)

    def said(self, pieces: list[Placed]) -> Json:
        message: Json = {}
        for _, piece in pieces:
            if isinstance(piece, Call):
                function = {"name": piece.name, "arguments": as_json(piece.arguments)}
                call: Json = {"id": f"call_{piece.id}", "type": "function", "function": function}
                calls = message.setdefault("tool_calls", [])  # a reply's calls come all at once
                calls.append(call | {"index": len(calls)} if self.ask.stream else call)
            else:
                field = _FIELDS[type(piece)]
                message[field] = message.get(field, "") + piece.text
        if self.ask.stream:
            return {"delta": message}
        empty = None if "tool_calls" in message else ""
        return {"message": {"role": "assistant", "content": empty, **message}}

    def logprobs(self, index: int) -> Json:
        return {"content": list(map(self.logprob, self.replies[index].tokens))}


_FIELDS = {Text: "content", Thought: "reasoning_content"}
