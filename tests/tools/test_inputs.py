import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from woodstar.tools import inputs, json_stream
from woodstar.tools.bench.workload import Workload, read_workload
from woodstar.tools.cli.batch import spooled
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
        (b'{"role": "user", "text": "a"}', 'line 1: a message from the user has no "content"'),
        (b'"a"\n[{"role": "user", "content": " "}]', "line 2: there is no message from a user"),
        (b'{"role": "user", "content": [{"type": "text", "text": ""}]}', "no message from a user"),
        (b'{"role": "user", "content": "a", "system": "b"}', "cannot hold 'system'"),
        (b'{"role": "user", "content": "a", "prompt": "b"}', "cannot hold 'prompt'"),
        (b'"a"\n" "', "line 2: expected text"),
        (b'{"turns": [1, 2]}', "expected text"),
        (b'{"system": "a", "ids": [1]}', "cannot take a system prompt"),
        (b'{"prompt": "a", "prompt": "b"}', "same key twice"),
        (b'["a", "b"]\n["c", "d"]', "line 2: a list of prompts must be all"),
        (b'["a",\n"b"', "line 2: not JSON"),
        (b'["a",]', "not JSON"),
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


def said(role, content):
    return {"role": role, "content": content}


SYSTEM, ONE, TWO = said("system", "s"), said("user", "one"), said("user", "two")
ANSWER = said("assistant", "a")


@pytest.mark.parametrize(
    ("values", "prompts"),
    [
        ([{"role": "user", "prompt": text} for text in ("one", "two")], [[ONE], [TWO]]),
        ([[{"role": "user", "prompt": text} for text in ("one", "two")]], [[ONE], [TWO]]),
        ([ONE, TWO], [[ONE], [TWO]]),
        ([ONE, "two"], [[ONE], [TWO]]),
        ([SYSTEM, ONE, TWO], [[SYSTEM, ONE], [SYSTEM, TWO]]),
        ([SYSTEM, ONE, ANSWER, TWO, SYSTEM, TWO], [[SYSTEM, ONE, ANSWER, TWO], [SYSTEM, TWO]]),
        ([[ONE, TWO]], [[ONE, TWO]]),
    ],
)
def test_each_line_of_a_batch_is_the_prompt_that_was_meant(tmp_path, values, prompts):
    (tmp_path / "batch").write_text(lines(values))
    assert [record.messages for record in inputs.read_records(tmp_path / "batch")] == prompts


@pytest.mark.parametrize("form", [lines, json.dumps])
def test_a_batch_takes_memory_for_one_entry_at_a_time(tmp_path, form):
    (file := tmp_path / "batch").write_text(form([{"prompt": "\U0001f600" + "x" * 2000}] * 5000))
    tracemalloc.start()
    try:
        with spooled(file) as records:
            assert sum(1 for _ in records) == len(records) == 5000
        assert tracemalloc.get_traced_memory()[1] < file.stat().st_size / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("text", ['"%s"', "[%s1]", '{"role": "user", "content": "1"}\n%s'])
def test_an_entry_past_the_limit_is_refused(tmp_path, monkeypatch, text):
    monkeypatch.setattr(inputs, "MAX_CHARACTERS", 200)
    filling = lines([ANSWER] * 20) if "role" in text else "1," * 200
    (tmp_path / "long").write_text(text % filling)
    with pytest.raises(WoodstarError, match="line 1: an entry is past the limit"):
        list(inputs.read_records(tmp_path / "long"))


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(ANY_JSON, max_size=4), st.integers(1, 9), st.sampled_from([None, 2]))
def test_a_stream_reads_what_json_loads_reads_wherever_it_is_cut(values, characters, indent):
    text = json.dumps(values, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_READ_CHARACTERS", characters)
        stream = json_stream.JsonStream(io.StringIO(f"{text}\n{text}"), "file", 1 << 20)
        assert (stream.next_character(), stream.first_item()) == ("[", next(iter(values), None))
        assert [list(stream.items()), stream.value()] == [json.loads(text)] * 2
        assert stream.next_character() == ""
        assert stream.place == f"file, line {2 * len(text.splitlines())}"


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
