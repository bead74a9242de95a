import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from woodstar.tools import inputs
from woodstar.tools.bench.workload import Workload, read_workload
from woodstar.traces.errors import WoodstarError

OPENAI = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Où\u2028est-il ?"},
    {"role": "assistant", "content": "Là."},
    {"role": "user", "content": [{"type": "text", "text": "Why?"}]},
]
SHAREGPT = [
    {"from": "system", "value": "Be brief."},
    {"from": "human", "value": "Où\u2028est-il ?"},
    {"from": "gpt", "value": "Là."},
    {"from": "Human ", "value": "Why?"},
]
TURNS = ["Où\u2028est-il ?", "Why?"]


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


FORMS = {
    "messages": json.dumps(OPENAI, indent=2),
    "a request": json.dumps({"model": "any", "messages": OPENAI}),
    "a message a line": lines(OPENAI),
    "sharegpt": json.dumps([{"id": "a", "conversations": SHAREGPT}]),
    "sharegpt lines": lines([{"conversations": SHAREGPT[:3]}, {"conversations": SHAREGPT[3:]}]),
    "mt-bench": lines([{"question_id": 1, "system": "Be brief.", "turns": TURNS}]),
}
SAVED = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_workload_reads_the_same(tmp_path, form, saved):
    file = tmp_path / "my chat é.json"
    file.write_bytes(SAVED[saved](FORMS[form]).encode())
    assert read_workload(file) == Workload("Be brief.", TURNS)


def test_the_built_in_workload_has_a_hundred_different_turns():
    assert len(set(read_workload(None).turns)) == 100


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "holds no prompt"),
        (b"[]", "holds no prompt"),
        (b'"a"\n\n{"prompt": "b",}\n', "line 3: not JSON"),
        (b'"a"\n{"question": "b"}\n', "line 2: expected text"),
        (b'["a", {"prompt": ""}]', "item 2: expected text"),
        (b'{"ids": ["1", "2"]}', "whole token ids"),
        (b'{"ids": "1,2"}', "whole token ids"),
        (b'[{"from": "me", "value": "a"}, {"from": "human", "value": "b"}]', "role 'me'"),
        (b"[" * 100_000, "too deep"),
        ('"é"'.encode("utf-16"), "not UTF-8"),
        ('"a"'.encode("utf-16-le"), "not UTF-8"),
        (b"[1, 2]", "not token ids"),
        (b'{"role": "assistant", "content": "a"}', "no message from a user"),
        (b'{"role": "user", "content": [{"type": "image_url"}]}', "not text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, data, cause):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(WoodstarError, match=cause):
        read_workload(tmp_path / "bad")


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_CHARACTERS", 10)
    (tmp_path / "long").write_text("x" * 11)
    with pytest.raises(WoodstarError, match="limit"):
        inputs.read_text(tmp_path / "long")


KEYS = st.sampled_from(
    ["role", "content", "from", "value", "messages", "turns", "prompt", "ids", "system", "text"]
)
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "user", "human", "system", "hi"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(VALUES, max_size=3))
def test_any_json_gives_text_turns_or_one_line(tmp_path_factory, values):
    file = tmp_path_factory.getbasetemp() / "any.jsonl"
    file.write_text(lines(values))
    try:
        assert {type(turn) for turn in read_workload(file).turns} == {str}
    except WoodstarError as error:
        assert "\n" not in str(error)
