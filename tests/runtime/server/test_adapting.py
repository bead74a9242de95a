"""What clients send beyond a protocol's plainest form."""

import json

import pytest

from tests.runtime.server.support import (
    CHAT,
    CITY,
    COMPLETIONS,
    FUNCTION,
    HELLO,
    MESSAGES,
    RESPONSES,
    TOOLS,
    events,
    prompt_text,
    saying,
)
from tests.support import tiny
from tests.support.server import running
from woodstar.runtime.server.protocols.chat import ChatParameters
from woodstar.runtime.server.protocols.responses import ResponseParameters

NOTES = {"type": "namespace", "name": "notes", "tools": [{"type": "function", **FUNCTION}]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,PIXELS"}}
CALLED = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "weather"}}]}


def written(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def ask(**given):
    return ChatParameters.read({"messages": HELLO, **given}).to_request()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"options": {"num_predict": 3, "num_ctx": 8}, "keep_alive": "5m"}, {"max_tokens": 3}),
        ({"extra_body": {"top_k": 2, "seed": 1}, "seed": 5}, {"top_k": 2, "seed": 5}),
        ({"max_completion_tokens": 3, "max_tokens": 9}, {"max_tokens": 3}),
        ({"max_tokens": -1, "seed": -1}, {}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {"5": 1.5, "6": -100}}),
        ({"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "repeat_last_n": -1}, {}),
        ({"enable_thinking": False}, {"thinking": {"type": "disabled"}}),
        ({"think": "high"}, {"reasoning_effort": "high"}),
        ({"reasoning": {"effort": "low", "max_tokens": None}}, {"reasoning_effort": "low"}),
        ({"reasoning": {"enabled": True, "max_tokens": 7}}, {"think": True, "thinking_budget": 7}),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        ({"guided_json": CITY}, {"response_format": {"schema": CITY}}),
        ({"tools": [FUNCTION], "tool_choice": "any"}, {"tools": TOOLS, "tool_choice": "required"}),
        ({"tools": [], "tool_choice": "auto", "verbosity": "low"}, {}),
    ],
)
def test_another_servers_spelling_asks_the_same(theirs, ours):
    assert ask(**theirs) == ask(**ours) and (ask(**ours) != ask()) == bool(ours)


def test_a_window_on_a_penalty_is_taken():
    assert ask(repeat_penalty=1.1, repeat_last_n=64).sampling.penalty_window == 64


def test_the_servers_defaults_yield_to_a_requests_own():
    defaults = {"max_tokens": 3, "ignore_eos": True, "logit_bias": {ord("a"): 100}, "stop": ["b"]}
    with running(tiny.safetensors(), {"context": 32}, sampling=defaults) as server:

        def text(**more):
            answer = server.http.post(COMPLETIONS, json={"prompt": [1, 2], **more}).json()
            return answer["choices"][0]["text"]

        assert [text(), text(n_predict=2), text(max_tokens=-1)] == ["aaa", "aa", "a" * 30]
        fond = {"logit_bias": {ord("b"): 100}}
        assert [text(**fond), text(**fond, stop=[])] == ["", "bbb"]


@pytest.mark.parametrize(
    ("marks", "more"),
    [
        ({}, {"continue_final_message": True, "add_generation_prompt": False}),
        ({"prefix": True}, {}),
    ],
)
def test_a_chat_goes_on_from_the_assistants_last_words(server, marks, more):
    messages = [*HELLO, {"role": "assistant", "content": "Well", **marks}]
    text = prompt_text(server, CHAT, {"messages": messages, **more})
    assert text == "<|user|>Hello<|end|><|assistant|>Well"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("tool", "said", "expected"),
    [
        (
            NOTES,
            written("notes__weather", city="Rome"),
            {"name": "weather", "namespace": "notes", "arguments": '{"city": "Rome"}'},
        ),
        (
            {"type": "custom", "name": "patch"},
            written("patch", input='a "b"\n'),
            {"type": "custom_tool_call", "name": "patch", "input": 'a "b"\n'},
        ),
        (
            SEARCH,
            written("tool_search", query="x"),
            {"type": "tool_search_call", "execution": "client", "arguments": {"query": "x"}},
        ),
    ],
    ids=["namespace", "free-form", "search"],
)
def test_a_call_comes_back_in_its_tools_form_and_is_reused(server, stream, tool, said, expected):
    body = {"input": HELLO, "tools": [tool, {"type": "web_search"}], "think": False}
    body["instructions"] = f"Streamed: {stream}"  # so that nothing is cached from the other run
    with saying(server, said):
        response = server.http.post(RESPONSES, json=body | {"stream": stream})
    answer = events(response)[-1]["response"] if stream else response.json()
    (item,) = answer["output"]
    assert expected.items() <= item.items()

    kind = item["type"].replace("search_call", "search") + "_output"
    result = {"type": kind, "call_id": item["call_id"], "output": "rain", "tools": []}
    again = server.http.post(
        RESPONSES, json=body | {"input": [*HELLO, item, result], "max_tokens": 1}
    )
    reused = again.json()["usage"]["input_tokens_details"]["cached_tokens"]
    assert reused == answer["usage"]["total_tokens"] - 1


def test_a_free_form_call_in_chat_completions_comes_whole(server):
    body = {"messages": HELLO, "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    with saying(server, written("patch", input="a b c")):
        message = server.chat(max_tokens=None, **body).choices[0].message
        chunks = events(server.http.post(CHAT, json=body | {"stream": True}))
    (streamed,) = [c for each in chunks for c in each["choices"][0]["delta"].get("tool_calls", ())]
    assert message.tool_calls[0].custom.input == streamed["custom"]["input"] == "a b c"
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
    history = {"messages": [*HELLO, message.to_dict(), result]}
    assert written("patch", input="a b c") in prompt_text(server, CHAT, body | history)


def test_tools_whose_flat_names_collide_stay_apart():
    tools = [NOTES, {"name": "notes__weather"}, {**NOTES, "name": "notes__"}, FUNCTION]
    choice = {"type": "function", "namespace": "notes__", "name": "weather"}
    asked = ResponseParameters.read(
        {"input": "Hi", "tools": tools, "tool_choice": choice}
    ).to_request()
    assert len({tool.name for tool in asked.tools}) == len(set(asked.addresses.values())) == 4
    assert asked.addresses[asked.rules.tools[0].name].namespace == "notes__"


@pytest.mark.parametrize(
    "loading",
    [
        [{"type": "additional_tools", "role": "developer", "tools": [NOTES]}],
        [
            {"type": "tool_search_call", "call_id": "1", "arguments": {}},
            {"type": "tool_search_output", "call_id": "1", "tools": [NOTES]},
        ],
    ],
)
def test_tools_loaded_later_can_be_called_and_leave_the_start_alone(server, loading):
    first = {"input": [{"type": "additional_tools", "tools": [SEARCH]}, *HELLO]}
    later = {"input": first["input"] + loading}
    start = prompt_text(server, RESPONSES, first).removesuffix("<|end|><|assistant|>")
    text = prompt_text(server, RESPONSES, later)
    assert "tool_search" in start and text.startswith(start) and "notes__weather" in text
    with saying(server, written("notes__weather", city="Rome")):
        assert server.http.post(RESPONSES, json=later).json()["output"][0]["namespace"] == "notes"


def test_tools_behind_a_hosted_search_are_listed(server):
    search = {"type": "tool_search_tool_regex_20251119", "name": "finder"}
    tools = [search, {"name": "edit", "input_schema": {"type": "object"}, "defer_loading": True}]
    text = prompt_text(server, MESSAGES, {"messages": HELLO, "tools": tools})
    assert '"edit"' in text and "finder" not in text


@pytest.mark.parametrize("choice", [{"type": "tool", "name": "web_search"}, {"type": "any"}])
def test_a_forced_hosted_tool_is_refused_by_name(server, choice):
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    response = server.http.post(
        MESSAGES, json={"messages": HELLO, "tools": tools, "tool_choice": choice}
    )
    assert response.status_code == 400 and "web_search_20250305" in response.text


def test_a_hosted_tools_past_calls_do_not_end_a_conversation(server):
    blocks = [{"type": "server_tool_use", "id": "1"}, {"type": "web_search_tool_result"}]
    said = {"role": "assistant", "content": [*blocks, {"type": "text", "text": "Rain"}]}
    items = [{"type": "web_search_call", "id": "1"}, {"role": "assistant", "content": "Rain"}]
    plain = prompt_text(server, CHAT, {"messages": [*HELLO, items[1], *HELLO]})
    assert prompt_text(server, MESSAGES, {"messages": [*HELLO, said, *HELLO]}) == plain
    assert prompt_text(server, RESPONSES, {"input": [*HELLO, *items, *HELLO]}) == plain


def test_another_agents_message_is_a_users(server):
    content = [{"type": "input_text", "text": "Look"}]
    body = {"input": [{"type": "agent_message", "author": "/root", "content": content}]}
    assert prompt_text(server, RESPONSES, body).startswith("<|user|>From /root:\nLook<|end|>")


def anthropic_result(*content):
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": list(content)}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    return {"messages": HELLO + turns}


def responses_result(*output):
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    return {
        "input": [*HELLO, call, {"type": "function_call_output", "call_id": "1", "output": output}]
    }


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (MESSAGES, anthropic_result({"type": "image", "source": {"data": "PIXELS"}})),
        (MESSAGES, anthropic_result({"type": "document", "source": {"data": "PIXELS"}})),
        (RESPONSES, responses_result({"type": "input_image", "image_url": "PIXELS"})),
        (CHAT, {"messages": [*HELLO, CALLED, {"role": "tool", "content": [IMAGE]}]}),
        (CHAT, {"messages": [CALLED, {"role": "tool"}, {"role": "user", "content": [IMAGE]}]}),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}, *HELLO]}),
    ],
)
def test_what_cannot_be_seen_is_a_note_outside_the_question(server, path, body):
    text = prompt_text(server, path, body)
    assert "which this model cannot see" in text and "PIXELS" not in text


def test_documents_and_data_in_a_result_are_text(server):
    document = {"type": "document", "title": "Log", "source": {"type": "text", "data": "All well"}}
    text = prompt_text(server, MESSAGES, anthropic_result(document, {"degrees": 17}))
    assert 'Log\nAll well\n{"degrees": 17}' in text


def test_a_history_in_an_older_or_damaged_form_does_not_end_a_conversation(server):
    def prompt(*turns):
        return prompt_text(server, CHAT, {"messages": [*HELLO, *turns, *HELLO]})

    result = {"role": "tool", "content": "Rain"}
    older = {"role": "assistant", "function_call": {"name": "weather", "arguments": "{}"}}
    assert prompt(older, result | {"role": "function"}) == prompt(CALLED, result)
    nameless = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"a": 17}'}}]}
    assert '{"a": 17}' in prompt(nameless, result)
    assert "A recording was here" in prompt({"role": "assistant", "audio": {"id": "1"}})
    items = [{"type": "compaction", "encrypted_content": "PIXELS"}, {"type": "ghost_snapshot"}]
    items += [{"type": "reasoning", "summary": ["Hm"]}, *HELLO]
    text = prompt_text(server, RESPONSES, {"input": items})
    assert "Encrypted text was here" in text and "Hm" in text and "PIXELS" not in text


@pytest.mark.parametrize(
    ("loose", "plain"),
    [
        ({"reasoning": True}, {"think": True}),
        ({"reasoning": "off"}, {"reasoning_effort": "none"}),
        ({"reasoningEffort": "Ultra", "textVerbosity": "low"}, {"reasoning_effort": "max"}),
        ({"structured_outputs": {"json": CITY}}, {"json_schema": CITY}),
        ({"format": "", "do_sample": True, "ttl": 300, "backend_sampling": False}, {}),
        ({"messages": [{"role": "user", "content": [{"text": "Hello"}]}]}, {}),
        ({"tools": [{"googleSearch": {}}]}, {"tools": [{"type": "googleSearch"}]}),
        ({"web_search_options": {}}, {"tools": [{"type": "web_search"}]}),
        (
            {"tools": TOOLS, "tool_choice": {"function": FUNCTION}},
            {"tools": TOOLS, "tool_choice": TOOLS[0]},
        ),
    ],
)
def test_a_loose_spelling_asks_for_what_the_plain_one_does(loose, plain):
    loose, plain = (ChatParameters.read({"messages": HELLO} | each) for each in (loose, plain))
    assert loose.to_request() == plain.to_request()
