import json

import pydantic
import pytest

from tests.runtime.server.support import CALL, FUNCTION, HELLO, events, prompt_of, saying

TOOLS = [{"type": "function", "strict": False, **FUNCTION}]


def test_items_stream_in_order_and_come_back_as_one_turn(server):
    settings = {
        "model": "any",
        "tools": TOOLS,
        "reasoning": {"effort": "low"},
        "instructions": "Be",
    }
    with saying(server, f"Ask 北京.\n</think>\n\nOne moment.\n{CALL}"):
        whole = server.openai.responses.create(input="Hello", **settings)
        with server.openai.responses.stream(input=HELLO, **settings) as stream:
            seen, final = list(stream), stream.get_final_response()
    for response in whole, final:
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text) == ("Ask 北京.", "One moment.")
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "北京"})
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert (seen[0].type, seen[-1].type) == ("response.created", "response.completed")
    assert "".join(e.delta for e in seen if e.type == "response.output_text.delta") == "One moment."
    done = [event.item.id for event in seen if event.type == "response.output_item.done"]
    assert done == [item.id for item in final.output]

    result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": "rain"}
    again = server.openai.responses.create(
        input=[*HELLO, *whole.output, result], max_output_tokens=2, store=False, **settings
    )
    assert again.usage.input_tokens_details.cached_tokens == whole.usage.total_tokens - 1


def test_it_prompts_as_chat_completions_does(server):
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]
    ours = prompt_of(
        server, lambda: server.openai.responses.create(model="", input=parts, max_output_tokens=1)
    )
    assert ours == prompt_of(server, lambda: server.chat(HELLO))


@pytest.mark.parametrize(
    ("limits", "fond_of", "reasoning_tokens"),
    [
        ({}, "{", range(1)),
        ({"max_output_tokens": 120}, "<", range(90, 100)),
        ({"input": "x" * (4096 - 3 - 160)}, "<", range(120, 130)),
    ],
    ids=["no reasoning", "reasoning until the limit", "reasoning until the context ends"],
)
def test_a_schema_gives_a_parsed_object(server, limits, fond_of, reasoning_tokens):
    class Answer(pydantic.BaseModel):
        sure: bool

    settings = {"model": "any", "input": "Hi", "extra_body": {"logit_bias": {ord(fond_of): 100}}}
    response = server.openai.responses.parse(text_format=Answer, **settings | limits)
    assert isinstance(response.output_parsed, Answer) and response.status == "completed"
    assert response.usage.output_tokens_details.reasoning_tokens in reasoning_tokens


def test_every_reasoning_item_of_a_turn_is_in_the_prompt(server):
    thoughts = [{"type": "reasoning", "summary": [{"text": text}]} for text in ("One. ", "Two.")]
    body = {"input": [*HELLO, *thoughts, *HELLO], "max_output_tokens": 1}
    ids = prompt_of(server, lambda: server.http.post("/v1/responses", json=body))
    assert "One. Two." in server.service.engine.tokenizer.decode(ids)


def test_a_cut_answer_is_incomplete_and_has_its_logprobs(server):
    body = {"input": "Hi", "max_output_tokens": 3, "top_logprobs": 2, "stream": True}
    with saying(server, "xyzzy"):
        *before, last = events(server.http.post("/v1/responses", json=body))
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    deltas = [t for e in before if e["type"] == "response.output_text.delta" for t in e["logprobs"]]
    assert deltas == last["response"]["output"][0]["content"][0]["logprobs"]
    assert [(t["token"], len(t["top_logprobs"])) for t in deltas] == [("x", 2), ("y", 2), ("z", 2)]
