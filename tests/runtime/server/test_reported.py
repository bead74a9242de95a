"""Requests that other servers' users reported. They are model-written, after the reports named."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.runtime.server.support import prompt_text, saying
from tests.support import peer, tiny
from tests.support.server import running

LINES = Path(__file__).with_name("reported.jsonl").read_text().splitlines()
CASES = {case["name"]: case for case in map(json.loads, LINES)}
# Like Qwen3.5's, it goes through a call's arguments as a mapping, and opens with reasoning.
STRICT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments|items %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}"
    "<|end|>{% endfor %}<|assistant|>"
    "{{ '<think>\\n' if enable_thinking is not false else '</think>' }}"
)


def post(server, name, **more):
    response = server.http.post(CASES[name]["path"], json=CASES[name]["body"] | more)
    assert response.status_code == 200, response.text
    return response.json()


def prompt(server, name, **more):
    return prompt_text(server, CASES[name]["path"], CASES[name]["body"] | more)


@contextmanager
def with_template(folder, source):
    (folder / "template.jinja").write_text(source)
    with running(tiny.safetensors(), {"chat_template": folder / "template.jinja"}) as server:
        yield server


@pytest.fixture(scope="module", params=["ours", pytest.param("Qwen3.5-4B", marks=pytest.mark.real)])
def strict(request, tmp_path_factory):
    source = STRICT_TEMPLATE if request.param == "ours" else peer.template(request.param)
    with with_template(tmp_path_factory.mktemp("strict"), source) as server:
        yield server


def test_a_namespace_is_offered_and_a_hosted_tool_left_out(server):
    text = prompt(server, "namespace")
    assert '"read"' in text and '"mcp__notes__find"' in text and "web_search" not in text


def test_cut_off_arguments_do_not_end_a_conversation(strict):
    text = prompt(strict, "cut-off arguments")
    assert "<function=read>" in text and "Error: bad JSON" in text


def test_an_effort_is_one_of_the_templates_own(tmp_path):
    shown = "{{ reasoning_effort }}: " + CASES["effort"]["template"]
    with with_template(tmp_path, shown) as server:
        levels = [
            prompt(server, "effort", reasoning_effort=each) for each in ("xhigh", "high", "low")
        ]
    assert [text.partition(":")[0] for text in levels] == ["xhigh", "xhigh", "low"]


def test_a_seed_of_minus_one_is_a_new_one_each_time(server):
    answers = [post(server, "seed", ignore_eos=True, logprobs=True)["choices"] for _ in range(3)]
    assert len(set(map(json.dumps, answers))) == 3


def test_a_stop_string_does_not_cut_the_reasoning(strict):
    with saying(strict, "It is so.\n</think>\n\nA is B"):
        (choice,) = post(strict, "stop")["choices"]
    assert choice["message"]["reasoning_content"].strip() == "It is so."
    assert (choice["message"]["content"], choice["finish_reason"]) == ("A", "stop")


def test_a_referenced_tool_is_text_and_leaves_the_prompts_start_alone(server):
    body = CASES["deferred"]["body"]
    first = prompt(server, "deferred", tools=body["tools"][:1], messages=body["messages"][:1])
    later = prompt(server, "deferred")
    assert later.startswith(first) and '"name": "edit"' in later.removeprefix(first)


def test_each_prompt_has_a_choice_with_the_logprobs_of_its_own_tokens(server):
    choices = post(server, "scoring")["choices"]
    assert [choice["index"] for choice in choices] == [0, 1]
    for choice, ids in zip(choices, CASES["scoring"]["body"]["prompt"], strict=True):
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert first is None and len(rest) == len(ids) and all(value < 0 for value in rest)
        assert "".join(choice["logprobs"]["tokens"][:-1]) == bytes(ids).decode()


def test_a_long_string_under_a_schema_runs_to_the_limit(server):
    answer = post(server, "long string", reasoning_effort="none", logit_bias={ord('"'): -100})
    assert answer["choices"][0]["finish_reason"] == "length"
    assert answer["usage"]["completion_tokens"] == 1500
