"""Reasoning effort reaches each template as the nearest level that it has."""

import re

import pytest

from tests.runtime.replies.support import chat_format
from tests.support import peer
from woodstar.runtime.text.thinking import EFFORTS
from woodstar.traces.errors import WoodstarError

HELLO = [{"role": "user", "content": "Hi"}]
ON = "{{ 'off' if enable_thinking is false else level }}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ reasoning_effort | default('medium') }}", "low low low medium high high high"),
        (
            "{% set level = reasoning_effort | default('xhigh') %}"
            "{{ raise_exception('no') if level not in ['low', 'medium', 'xhigh'] }}" + ON,
            "off low low medium xhigh xhigh xhigh",
        ),
        (
            "{% set level = 'high' if reasoning_effort == 'high' else 'max' %}" + ON,
            "off high high high high max max",
        ),
        (
            "{% set level = 'most' if reasoning_effort == 'max' else 'usual' %}" + ON,
            "off usual usual usual usual most most",
        ),
        (
            "{{ {'low': 1, 'high': 2, 'max': 3}[thinking_effort or 'max'] if thinking else 0 }}",
            "0 1 1 2 2 3 3",
        ),
        (
            "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}",
            "low low low high high max max",
        ),
        ("{{ enable_thinking }}", "False True True True True True True"),
    ],
)
def test_each_effort_selects_the_nearest_level(tmp_path, source, expected):
    chat = chat_format(tmp_path, source)
    assert [chat.render(HELLO, effort=effort) for effort in EFFORTS] == expected.split()
    assert chat.render(HELLO, think=False, effort="max") == expected.split()[0]
    assert chat.render(HELLO, think=True, effort="none") == expected.split()[1]


def test_an_unknown_effort_is_refused(tmp_path):
    with pytest.raises(WoodstarError, match=r"one of none, .* not 'most'"):
        chat_format(tmp_path, "x").encode(HELLO, effort="most")


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "shown", "expected"),
    [
        ("Kimi-K3", r"thinking_effort=(\w+)", "- low low high high max max"),
        ("openai-gpt-oss-120b", r"Reasoning: (\w+)", "low low low medium high high high"),
        ("thinkingmachines-Inkling", r"level: ([\d.]+)", "0 0.1 0.2 0.7 0.9 0.99 0.99"),
        ("deepseek-ai-DeepSeek-V4", r"Effort: (\w+)", "- - - - - Absolute Absolute"),
        (
            "deepseek-ai-DeepSeek-V4-Flash-0731",
            r"Effort: (\w+)",
            "- - - Absolute Absolute Beyond Beyond",
        ),
    ],
)
def test_published_templates_get_their_own_levels(tmp_path, name, shown, expected):
    chat = chat_format(tmp_path, peer.template(name))
    found = [re.search(shown, chat.render(HELLO, effort=effort)) for effort in EFFORTS]
    assert [match[1] if match else "-" for match in found] == expected.split()
