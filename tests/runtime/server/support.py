"""A tiny model says nothing sensible, so these tests put words in its mouth with a constraint."""

import json
import threading
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from woodstar.runtime.models.compiled import CompiledSteps

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Köln", "北京"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "The weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "The weather", "input_schema": CITY}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call>'
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]

# The tiny model's own template, with reasoning. It knows nothing of tools.
THINKING_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content }}"
    "{{ '\\n</think>\\n\\n' }}{% endif %}{{ m.content }}<|end|>{% endfor %}"
    "<|assistant|>{% if enable_thinking %}{{ '<think>\\n' }}{% endif %}"
)


class Script:
    def __init__(self, ids):
        self._ids = list(ids)

    def mask(self):
        return np.arange(self._ids[0] + 1) == self._ids[0]

    def advance(self, token):
        del self._ids[0]


@contextmanager
def saying(server, text):
    """Within the block the model says `text`, and stops."""
    engine = server.service.engine
    ids = engine.tokenizer.encode(f"{text}<|end|>", special=True)
    generate = engine.generate
    engine.generate = lambda *given, **more: generate(
        *given, **more | {"constraint": lambda: Script(ids)}
    )
    try:
        yield
    finally:
        del engine.generate


class Gate:
    """Holds the engine inside a layer, once `after` layers have run, until the block ends."""

    def __init__(self, server, after=0):
        self._pager, self._after = server.service.engine.pager, after
        self.reached, self._opened = threading.Event(), threading.Event()
        self.layers = 0

    def __enter__(self):
        fetch = self._pager.fetch

        def gated(*arguments, **more):
            self.layers += 1
            if self.layers > self._after:
                self.reached.set()
                self._opened.wait()
            return fetch(*arguments, **more)

        # A compiled step would reach the pager without Python.
        self._uncompiled = patch.object(CompiledSteps, "suits", lambda *_: False)
        self._uncompiled.start()
        self._pager.fetch = gated
        return self

    def open(self):
        self._opened.set()

    def __exit__(self, *_):
        self.open()
        del self._pager.fetch
        self._uncompiled.stop()


def events(response):
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def prompt_text(server, path, body):
    """The prompt of a request that is accepted."""

    def send():
        response = server.http.post(path, json={"max_tokens": 1} | body)
        assert response.status_code == 200, response.text

    return server.service.engine.tokenizer.decode(prompt_of(server, send))


def prompt_of(server, send):
    """The ids that the engine is given when `send` is called."""
    engine, seen = server.service.engine, []
    generate = engine.generate
    engine.generate = lambda ids, *more, **named: seen.append(ids) or generate(ids, *more, **named)
    try:
        send()
    finally:
        del engine.generate
    return seen[0]
