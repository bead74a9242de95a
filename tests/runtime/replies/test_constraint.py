import json
from dataclasses import replace

import numpy as np
import pytest

from tests.runtime.replies.support import CALLS, CLOCK, TOOLS, WEATHER, chat_format, parse
from woodstar.runtime.replies import FORMATS, Call, Text, Thought
from woodstar.runtime.replies.calls import write_calls
from woodstar.runtime.replies.constraint import Constraints
from woodstar.runtime.replies.grammar import Rules
from woodstar.traces.errors import WoodstarError

COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "青"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
STRICT = [replace(tool, strict=True) for tool in TOOLS]


class Model:
    """Says anything that the constraint allows."""

    def __init__(self, format, folder):
        markers = repr(format).encode("ascii", "backslashreplace").decode("unicode_escape")
        self.format = format
        self.tokenizer = chat_format(folder, "<|other|>", markers=markers).tokenizer
        self.constraints = Constraints(self.tokenizer, format)
        (self.stop,) = self.tokenizer.stop_ids

    def allows(self, text, rules, opening="free"):
        constraint = self.constraints.compile(opening, rules)()
        for token in (*self.tokenizer.encode(text, special=True), self.stop):
            if not constraint.mask()[token]:
                return False
            constraint.advance(token)
        return True

    def babble(self, rules, opening, seed):
        """Fond of what closes a string or a value, so that it ends."""
        rng, tokenizer, ids = np.random.default_rng(seed), self.tokenizer, []
        constraint, weights = self.constraints.compile(opening, rules)(), np.ones(tokenizer.size)
        weights[[*tokenizer.control_ids, tokenizer.token_id('"')]] = 30
        closing = self.format.calls[0].argument.partition("{value}")[2]
        wanted = []
        while self.stop not in ids[-1:]:
            allowed = np.flatnonzero(weights if (mask := constraint.mask()) is None else mask)
            if not wanted and len(allowed) > 300 and rng.random() < 0.2:
                wanted = tokenizer.encode(closing, special=True)
            if wanted and (token := wanted.pop(0)) in allowed:
                ids.append(token)
            else:
                ids.append(int(rng.choice(allowed, p=weights[allowed] / weights[allowed].sum())))
            constraint.advance(ids[-1])
        return ids[:-1]

    def parts(self, rules, opening, seed):
        text = self.tokenizer.decode(self.babble(rules, opening, seed))
        return parse(self.format, [text], opening, rules.tools)


@pytest.fixture(scope="module", params=FORMATS)
def model(request, tmp_path_factory):
    return Model(FORMATS[request.param], tmp_path_factory.mktemp("model"))


def test_a_forced_call_always_parses_and_fits_its_schema(model):
    for seed in range(4):
        parts = model.parts(Rules(tools=[WEATHER], must_call=True, parallel=False), "decided", seed)
        (call,) = [part for part in parts if not isinstance(part, Text) or part.text.strip()]
        arguments = call.arguments
        assert call.name == "get_weather" and arguments.keys() <= WEATHER.properties.keys()
        assert isinstance(arguments["city"], str) and arguments["days"] in range(10)
        assert arguments.get("unit", "C") in "CF" and arguments.get("hourly", True) in (True, False)


def test_a_forced_marker_is_the_models_own_token(model):
    ids = model.babble(Rules(tools=[CLOCK], must_call=True, parallel=False), "decided", 0)
    marks = model.tokenizer.control_ids
    natural = model.tokenizer.encode(model.tokenizer.decode(ids), special=True)
    assert [id for id in ids if id in marks] == [id for id in natural if id in marks] != []


def test_the_formats_own_writing_is_allowed(model):
    span, spelling = model.format.reasoning, model.format.calls[0]
    calls = write_calls(spelling, CALLS[: 1 if spelling.between is None else None])
    thought = (f"{span.begin}Hm.{span.end}" if span else "") + spelling.answer
    assert model.allows(thought + calls, Rules(tools=TOOLS, must_call=True))
    assert model.allows(f"{thought}Wait.{spelling.before}{calls}", Rules(tools=STRICT))
    assert model.allows(f"{thought}No need.", Rules(tools=STRICT))
    assert not model.allows(f"{thought}No need.", Rules(tools=TOOLS, must_call=True))
    assert not model.allows(thought + calls, Rules(tools=[CLOCK], must_call=True))


def test_a_strict_tool_cannot_be_called_wrongly(model):
    wrong = write_calls(model.format.calls[0], [Call("get_weather", {"city": "Rome", "days": 12})])
    assert not model.allows(wrong, Rules(tools=STRICT))


def test_reasoning_is_free_and_the_answer_fits_the_schema(model):
    opening = "reasoning" if model.format.reasoning else "decided"
    for seed in range(4):
        *thoughts, answer = model.parts(Rules(schema=COLOUR, thinking_budget=20), opening, seed)
        assert all(isinstance(part, Thought) for part in thoughts)
        assert json.loads(answer.text) in ({"colour": "red"}, {"colour": "青"})


def test_a_budget_ends_the_reasoning(tmp_path):
    model = Model(FORMATS["glm-4.7"], tmp_path)
    constraint = model.constraints.compile("reasoning", Rules(thinking_budget=5))()
    for _ in range(5):
        assert constraint.mask() is None
        constraint.advance(model.tokenizer.token_id("a"))
    (forced,) = np.flatnonzero(constraint.mask())
    assert model.tokenizer.decode([forced]) == "</think>"
    constraint.advance(forced)
    assert constraint.mask() is None


def test_only_a_forced_form_takes_room_from_reasoning():
    def budget(**rules):
        return Rules(**rules).within(100).thinking_budget

    assert budget(tools=STRICT) is None
    assert budget(schema={}) == budget(must_call=True, thinking_budget=100) == 75
    assert budget(schema={}, thinking_budget=90) == 90


def test_a_control_token_in_a_schema_stays_text(tmp_path):
    model = Model(FORMATS["plain"], tmp_path)
    ids = model.babble(Rules(schema={"const": "<|other|></s>"}), "decided", 0)
    assert json.loads(model.tokenizer.decode(ids)) == "<|other|></s>"
    assert not model.tokenizer.control_ids & set(ids)


def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(tmp_path):
    constraints = Model(FORMATS["plain"], tmp_path).constraints
    with pytest.raises(WoodstarError, match="uniqueItems"):
        constraints.compile("decided", Rules(schema={"type": "array", "uniqueItems": True}))
    assert constraints.compile("decided", Rules(tools=TOOLS)) is None
