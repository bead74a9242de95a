"""Calls as they are written, calls that break, and stop strings beside them."""

import json
import random

import pytest

from tests.runtime.server.support import (
    ANTHROPIC_TOOLS,
    CALL,
    CHAT,
    FUNCTION,
    HELLO,
    MESSAGES,
    RESPONSES,
    TOOLS,
    events,
    saying,
)
from woodstar.runtime.replies import FORMATS, Call, ReplyParser, Text, Thought, Tool
from woodstar.runtime.server.reply import Reply

BODIES = {
    CHAT: {"messages": HELLO, "tools": TOOLS},
    MESSAGES: {"messages": HELLO, "tools": ANTHROPIC_TOOLS},
    RESPONSES: {"input": HELLO, "tools": [{"type": "function", **FUNCTION}]},
}
CITY = "Llanfair " * 8
LONG = CALL.replace("北京", CITY)
UNCLOSED = LONG[: LONG.index('"}}')]


def stream(server, path, said, **more):
    with saying(server, said):
        return events(server.http.post(path, json=BODIES[path] | {"stream": True} | more))


def argument_deltas(frames):
    found = []
    for frame in frames:
        match frame:
            case {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": text}}]}}]}:
                found.append(text)
            case {"delta": {"partial_json": text}}:
                found.append(text)
            case {"type": "response.function_call_arguments.delta", "delta": text}:
                found.append(text)
    return found


def marks_a_call_as_done(frames):
    calls = {f["index"] for f in frames if f.get("content_block", {}).get("type") == "tool_use"}
    for frame in frames:
        match frame:
            case {"type": "content_block_stop", "index": index} if index in calls:
                return True
            case {"choices": [{"finish_reason": "tool_calls"}]}:
                return True
            case {"type": "response.output_item.done", "item": {"type": "function_call"}}:
                return True
            case {"response": {"output": items}} if any("call_id" in item for item in items):
                return True
    return False


@pytest.mark.parametrize("path", BODIES)
def test_arguments_arrive_as_they_are_written(server, path):
    frames = stream(server, path, LONG)
    deltas = argument_deltas(frames)
    assert len(deltas) > 8 and json.loads("".join(deltas)) == {"city": CITY}
    assert marks_a_call_as_done(frames)


@pytest.mark.parametrize("path", BODIES)
def test_a_call_that_the_limit_cuts_is_never_done(server, path):
    frames = stream(server, path, LONG, max_tokens=80)
    assert argument_deltas(frames) and not marks_a_call_as_done(frames)
    reason = {CHAT: '"length"', MESSAGES: '"max_tokens"', RESPONSES: '"response.incomplete"'}[path]
    assert reason in json.dumps(frames[-2:])


@pytest.mark.parametrize("path", BODIES)
def test_a_call_that_the_model_breaks_ends_a_stream_with_an_error(server, path):
    frames = stream(server, path, UNCLOSED)
    assert "did not write it validly" in json.dumps(frames[-1]) and not marks_a_call_as_done(frames)


def test_without_a_stream_a_broken_call_is_text(server):
    with saying(server, UNCLOSED):
        (choice,) = server.chat("Hi", tools=TOOLS, max_tokens=None).choices
    assert (choice.message.content, choice.message.tool_calls) == (UNCLOSED, None)


@pytest.mark.parametrize(("parallel", "indices"), [(True, {0, 1}), (False, {0})])
def test_calls_are_numbered_through_the_reply(server, parallel, indices):
    frames = stream(server, CHAT, f"{CALL}\n{CALL}", parallel_tool_calls=parallel)
    calls = [call for f in frames for call in f["choices"][0]["delta"].get("tool_calls", ())]
    assert {call["index"] for call in calls} == indices
    assert len([call for call in calls if "id" in call]) == len(indices)


def test_a_stop_string_spares_a_call_and_ends_the_sample_at_once(server):
    settings = {"tools": TOOLS, "max_tokens": None, "stop": ["fair"]}
    with saying(server, LONG):
        (call,) = server.chat("Hi", **settings).choices[0].message.tool_calls
    with saying(server, "A fair day" * 20):
        answer = server.chat("Hi", **settings)
    assert json.loads(call.function.arguments) == {"city": CITY}
    assert answer.choices[0].message.content == "A "
    spelled = server.service.engine.tokenizer.encode("A fair", special=False)
    assert answer.usage.completion_tokens == len(spelled)


@pytest.mark.parametrize(
    ("stop", "parts"),
    [
        ("北", [Text("So, fair"), Call("weather", {"city": "北京"})]),
        ("fairy", [Text("So, fair"), Call("weather", {"city": "北京"})]),
        (", f", [Text("So")]),
    ],
)
def test_a_reply_is_the_same_however_its_text_is_cut(stop, parts):
    rng, text = random.Random(0), f"So, fair 北\n</think>\n\nSo, fair\n{CALL}"
    for _ in range(50):
        reply = Reply(ReplyParser(FORMATS["qwen3"], "reasoning", [Tool("weather")]), [stop], True)
        cuts = sorted(rng.sample(range(len(text)), rng.randrange(40)))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            reply.push(text[start:end])
        reply.finish(cut_off=False)
        assert reply.parts == [Thought("So, fair 北"), *parts]
