"""The official clients against a trained model, through `woodstar serve`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

from tests.support.server import spawned, until
from woodstar.runtime.options import DEFAULT_MODEL

pytestmark = pytest.mark.real

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city"}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
REPORT = '{"temperature": "17 C", "sky": "rain"}'
GREEDY = {"model": "any", "max_tokens": 60, "extra_body": {"temperature": 0}}


class Capital(pydantic.BaseModel):
    country: str
    capital: str


def user(text):
    return [{"role": "user", "content": text}]


def serve(folder):
    return spawned(DEFAULT_MODEL, "--ram", "2GiB", "--threads", 1, "--cache-dir", folder)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("store")) as server:
        yield server


def test_a_chat_remembers_and_reuses_its_first_turn(granite):
    messages = user("My name is Zephyr. Say hello.")
    first = granite.chat(messages, max_tokens=40)
    second = granite.chat(
        [*messages, first.choices[0].message, *user("What is my name?")], max_tokens=20
    )
    assert "Zephyr" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_characters_of_several_tokens_stream_whole(granite):
    messages = user("Repeat exactly, and nothing else: 🦙🦜")
    chunks = list(granite.chat(messages, stream=True, logprobs=True, max_tokens=12))[1:]
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    tokens = [token.token for chunk in chunks for token in chunk.choices[0].logprobs.content]
    assert "🦙" in text and "🦙" not in "".join(tokens)
    with granite.anthropic.messages.stream(
        messages=messages, **GREEDY | {"max_tokens": 12}
    ) as stream:
        assert "".join(stream.text_stream) == text


def test_a_tool_round_trip_in_each_protocol(granite):
    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
    first = granite.chat(QUESTION, tools=tools, max_tokens=60)
    (call,) = (message := first.choices[0].message).tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
    second = granite.chat([*QUESTION, message, result], tools=tools, max_tokens=24)
    assert "17" in second.choices[0].message.content
    # Into the call, as far as the model's spacing is that of the JSON which is written back.
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens

    settings = GREEDY | {"tools": [WEATHER | {"input_schema": CITY}]}
    with granite.anthropic.messages.stream(messages=QUESTION, **settings) as stream:
        (use,) = stream.get_final_message().content
    result = {"type": "tool_result", "tool_use_id": use.id, "content": REPORT}
    turns = [*QUESTION, {"role": "assistant", "content": [use]}, *user([result])]
    answer = granite.anthropic.messages.create(messages=turns, **settings)
    assert use.input == {"city": "Paris"} and "17" in answer.content[0].text
    assert answer.usage.input_tokens == 1  # the same prompt as in the other protocol

    settings = {"model": "any", "temperature": 0, "max_output_tokens": 60}
    settings["tools"] = [{"type": "function", "parameters": CITY, "strict": True, **WEATHER}]
    (call,) = granite.openai.responses.create(input=QUESTION, **settings).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
    assert (
        "17"
        in granite.openai.responses.create(input=[*QUESTION, call, result], **settings).output_text
    )


def test_a_schema_in_each_protocol(granite):
    messages = user("Give the capital of Japan, as JSON.")
    chat = granite.openai.chat.completions.parse(
        messages=messages, response_format=Capital, **GREEDY
    )
    message = granite.anthropic.messages.parse(messages=messages, output_format=Capital, **GREEDY)
    expected = Capital(country="Japan", capital="Tokyo")
    assert chat.choices[0].message.parsed == message.parsed_output == expected


def test_the_costliest_bodies_stay_inside_the_budget(granite):
    def nested(depth, leaves):
        return [nested(depth - 1, leaves)] if depth else leaves

    limit = 1 << 20
    deep = {"function": {"name": "f", "parameters": {"🦙": nested(25, [0] * 32_000)}}}
    for body in (
        {"messages": user("\x7f~" * (limit // 2 - 100) + "🦙")},
        {"messages": QUESTION, "metadata": [nested(4, [])] * (limit // 12)},
        {"messages": QUESTION, "tools": [deep]},
    ):
        content = json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(content) <= limit
        assert granite.http.post("/v1/chat/completions", content=content).status_code in (400, 413)
    memory = granite.http.get("/status").json()["memory"]
    assert memory["peak"] <= memory["budget"]


def test_a_coding_agent_is_resumed_after_a_kill_with_the_same_answer(tmp_path):
    rules = " ".join(f"Rule {i}: keep file {i} tidy and tested." for i in range(40))
    path = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [
        {"name": f"tool_{i}", "description": f"Step {i}", "input_schema": path} for i in range(12)
    ]

    def turn(server, number):
        messages = user("Fix the failing test.")
        for i in range(number):
            use = {"type": "tool_use", "id": str(i), "name": f"tool_{i}", "input": {"path": "a.py"}}
            result = {"type": "tool_result", "tool_use_id": str(i), "content": f"line {i} is wrong"}
            messages += [{"role": "assistant", "content": [use]}, *user([result])]
        system = f"x-anthropic-billing-header: cch={server.process.pid}{number};\n{rules}"
        settings = GREEDY | {"max_tokens": 12, "system": system, "tools": tools}
        answer = server.anthropic.messages.create(messages=messages, **settings)
        return answer.content, answer.usage.cache_read_input_tokens, answer.usage.input_tokens

    with serve(tmp_path / "other") as server:
        alone, cached, _ = turn(server, 2)
        assert cached == 0
    with serve(tmp_path) as server:
        _, _, first = turn(server, 0)
        _, cached, fresh = turn(server, 1)
        assert cached >= first > 1000
        written = server.http.get("/status").json()["plan"]["position_bytes"] * (cached + fresh)
        until(lambda: server.metrics()["woodstar_kv_bytes_written_total",] >= written)
    with serve(tmp_path) as server, ThreadPoolExecutor(3) as pool:
        others = [pool.submit(server.chat, f"Count to {n}0.", max_tokens=24) for n in (1, 2, 3)]
        resumed, restored, _ = turn(server, 2)
        assert resumed == alone and restored >= cached + fresh
        assert turn(server, 2)[::2] == (alone, 1) and all(each.result() for each in others)
