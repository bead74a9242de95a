import json

import anthropic
import pytest

from tests.runtime.server.support import ANTHROPIC_TOOLS, CALL, CITY, HELLO, prompt_of, saying

THINK = {"type": "enabled", "budget_tokens": 1024}


def create(server, messages=HELLO, **more):
    more = {"model": "any", "max_tokens": 200, "extra_body": {"temperature": 0}, **more}
    return server.anthropic.messages.create(messages=messages, **more)


def total(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens


def test_blocks_stream_and_a_tool_round_trip_keeps_the_prefix(server):
    settings = {"model": "any", "max_tokens": 200, "tools": ANTHROPIC_TOOLS, "thinking": THINK}
    with saying(server, f"Ask 🦙.\n</think>\n\nOne moment.\n{CALL}"):
        whole = create(server, **settings)
        with server.anthropic.messages.stream(messages=HELLO, **settings) as stream:
            final = stream.get_final_message()
    for message in whole, final:
        thought, text, call = message.content
        assert (thought.thinking, text.text) == ("Ask 🦙.", "One moment.")
        assert (call.name, call.input, message.stop_reason) == (
            "weather",
            {"city": "北京"},
            "tool_use",
        )
        assert thought.signature
    assert total(final.usage) == total(whole.usage) and final.usage.input_tokens == 1

    result = {"type": "tool_result", "tool_use_id": whole.content[2].id, "content": "rain"}
    turns = [{"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    again = create(server, HELLO + turns, **settings | {"max_tokens": 1})
    assert again.usage.cache_read_input_tokens == total(whole.usage) - 1


def test_count_tokens_counts_the_prompt(server):
    request = {"model": "any", "messages": HELLO, "system": "Be", "tools": ANTHROPIC_TOOLS}
    counted = server.anthropic.messages.count_tokens(**request).input_tokens
    assert counted == len(prompt_of(server, lambda: create(server, max_tokens=1, **request)))
    assert server.anthropic.models.list().data[0].max_input_tokens == 4096


def test_a_coding_agents_changing_first_line_does_not_stop_reuse(server):
    def ask(number):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={number};"},
            {
                "type": "text",
                "text": "You edit code. " * 40,
                "cache_control": {"type": "ephemeral"},
            },
        ]
        keep = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        return server.anthropic.beta.messages.create(
            model="any",
            messages=HELLO,
            system=system,
            max_tokens=1,
            metadata={"user_id": "someone"},
            context_management=keep,
        ).usage

    first, second = ask(111), ask(222)
    assert first.input_tokens > 400 and second.input_tokens == 1


def test_stop_reasons(server):
    with saying(server, "one two"):
        assert create(server).stop_reason == "end_turn"
        assert create(server, max_tokens=2).stop_reason == "max_tokens"
        stopped = create(server, stop_sequences=[" tw"])
        full = create(server, [{"role": "user", "content": "x" * 4091}])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " tw")
    assert (stopped.content[0].text, full.stop_reason) == ("one", "model_context_window_exceeded")


def test_a_forced_tool_and_a_schema(server):
    choice = {"type": "tool", "name": "weather"}
    (call,) = create(server, tools=ANTHROPIC_TOOLS, tool_choice=choice).content
    (text,) = create(
        server, output_config={"format": {"type": "json_schema", "schema": CITY}}
    ).content
    assert {call.input["city"], json.loads(text.text)["city"]} <= {"Köln", "北京"}


def test_thinking_ends_at_its_budget(server):
    fond = {"logit_bias": {ord("x"): 100}}
    message = create(server, thinking=THINK | {"budget_tokens": 5}, max_tokens=20, extra_body=fond)
    thought, text = message.content
    assert thought.thinking == "xxxxx" and set(text.text) == {"x"}


def test_an_answer_goes_on_from_the_assistants_last_words(server):
    begun = [*HELLO, {"role": "assistant", "content": "Well<|end|>"}]
    tokenizer, ids = (
        server.service.engine.tokenizer,
        prompt_of(server, lambda: create(server, begun)),
    )
    assert tokenizer.decode(ids).endswith("<|assistant|>Well<|end|>")
    assert ids[-1] not in tokenizer.control_ids


def test_an_image_is_refused_in_the_protocols_form(server):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="image") as refused:
        create(server, [{"role": "user", "content": [image]}])
    assert refused.value.body["type"] == "error"
    assert refused.value.body["error"]["type"] == "invalid_request_error"
