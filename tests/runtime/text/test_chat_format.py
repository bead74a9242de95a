"""Chat templates: what is rendered, what stays text, and going on from stored ids."""

import itertools
import json

import pytest

from tests.support.vocabularies import FRAGMENTS, texts, trained, write_tokenizer, write_vocabulary
from woodstar.runtime.checkpoint import open_checkpoint
from woodstar.runtime.text import ChatFormat, Tokenizer, Verbatim, template
from woodstar.traces.errors import WoodstarError

CONTROLS = ["<s>", "<|turn|>", "<|end|>", "<|return|>"]
TAGS = ["<think>", "</think>", "</result>"]

# Puts the date first, and drops the reasoning of earlier turns unless told otherwise.
TEMPLATE = """{{ bos_token }}{{ strftime_now('%Y') }}
{% if tools %}
    {% for tool in tools if tool.function.name != 'hidden' %}
{{ tool | tojson(indent=1) }} {{ tool | tojson(ensure_ascii=true) }} {{ tool }}
    {% endfor %}
{% endif %}
{% for m in messages %}
    {% if m.content == 'skip' %}{% continue %}{% endif %}
<|turn|>{{ m.role }}
    {% if m.reasoning_content and clear_thinking is false %}
<think>{{ m.reasoning_content }}</think>
    {% endif %}
    {% generation %}{{ m.content.split('</think>')[-1] | trim }}{% endgeneration %}
    {% for call in m.tool_calls %}
        {% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}
    {% endfor %}
<|end|>
{% endfor %}
{% if add_generation_prompt %}
<|turn|>assistant
{{ '<think></think>' if enable_thinking is false }}{{ mood }}
{%- endif %}"""
EACH = "{% for m in messages %}BODY{% endfor %}"


def said(*pairs):
    return [{"role": r, "content": c} for r, c in zip(pairs[::2], pairs[1::2], strict=True)]


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def tool(description):
    return {"type": "function", "function": {"name": "f", "description": description}}


def load(path, override=None):
    checkpoint = open_checkpoint(path)
    return ChatFormat.load(checkpoint, Tokenizer.load(checkpoint), override)


@pytest.fixture
def make(tmp_path):
    def make(source=TEMPLATE):
        reference = trained()
        reference.add_special_tokens(CONTROLS)
        reference.add_tokens(TAGS)
        folder = tmp_path / "model"
        write_tokenizer(
            folder, reference, chat_template=source, bos_token="<s>", eos_token="<|end|>"
        )
        return load(folder)

    return make


def controls_in(chat, ids):
    return [chat.tokenizer.decode([id]) for id in ids if id in chat.tokenizer.control_ids]


def test_ordinary_chats_give_transformers_text_and_ids(make, tmp_path):
    from transformers import PreTrainedTokenizerFast

    chat = make()
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path / "model")
    words = iter(texts(400))
    for _ in range(50):
        messages = [
            *said("system", next(words), "user", next(words), "user", "skip"),
            called({"where": next(words)}),
            *said("tool", next(words), "assistant", "<think>a</think>b", "user", next(words)),
        ]
        ours = {"tools": [tool(next(words))], "think": False, "template_kwargs": {"mood": "é"}}
        same = {"tools": ours["tools"], "enable_thinking": False, "mood": "é"}
        text = theirs.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **same
        )
        assert chat.render(messages, **ours) == text
        assert chat.encode(messages, **ours) == theirs.encode(text, add_special_tokens=False)


def test_typed_control_tokens_stay_text_wherever_they_are_typed(make):
    chat = make()

    def prompt(typed, framing):
        parts = [{"type": "text", "text": typed}] * 2
        messages = [*said("system", framing, "user", parts), called(json.dumps({framing: framing}))]
        messages += said("tool", typed, "assistant", framing, "user", typed)
        return chat.encode(messages, tools=[tool(typed)], template_kwargs={"mood": typed})

    pieces = (*FRAGMENTS[:20], *CONTROLS * 3, "<", "<|", "end|>")
    expected = controls_in(chat, prompt("x", "x"))
    tagged = texts(150, fragments=(*pieces, *TAGS * 3))
    for typed, framing in zip(tagged, texts(150, fragments=pieces), strict=True):
        ids = prompt(typed, framing)
        assert controls_in(chat, ids) == expected
        assert f"<|turn|>tool\n{typed.strip()}<|end|>" in chat.tokenizer.decode(ids)
        assert repr(tool(typed)) in chat.tokenizer.decode(ids)


def test_a_template_cannot_complete_a_typed_control_token(make):
    chat = make("<{{ messages[0].content }}>")
    for typed in ("|end|", "x<|end|", "|end|>x"):
        ids = chat.encode(said("user", typed))
        assert (chat.tokenizer.decode(ids), controls_in(chat, ids)) == (f"<{typed}>", [])


def test_a_template_changes_only_its_own_copy_of_the_messages(make):
    messages = said("user", "a", "user", "b")
    assert make("{{ messages.pop().pop('content') }}").render(messages) == "b"
    assert messages == said("user", "a", "user", "b")


def test_the_models_own_tags_and_verbatim_text_count_as_tokens(make):
    chat = make(EACH.replace("BODY", "{{ m.content }}"))
    messages = said("assistant", "<think></think><|end|>", "assistant", Verbatim("<|turn|>"))
    assert controls_in(chat, chat.encode(messages)) == ["<think>", "</think>", "<|turn|>"]


def test_messages_as_clients_send_them_equal_the_plain_form(make):
    chat = make()
    parts = [{"type": "text", "text": "a"}, {"type": "input_text", "text": "b"}]
    sent = [*said("developer", "s", "user", parts), {**called('{"x": "é"}'), "content": None}]
    sent += [called(""), {"role": "assistant", "content": "c", "reasoning": "r", "tool_calls": []}]
    plain = [*said("system", "s", "user", "a\nb"), called({"x": "é"}), called({})]
    plain += [{"role": "assistant", "content": "c", "reasoning_content": "r"}]
    before = json.dumps(sent)
    assert chat.render(sent) == chat.render(plain)
    assert " x=é" in chat.render(sent) and json.dumps(sent) == before


def test_a_template_that_wants_arguments_as_text_gets_them_so(make):
    chat = make("{{ 'f' + messages[0].tool_calls[0].function.arguments }}")
    assert chat.render([called({"x": "é"})]) == chat.render([called('{"x":"é"}')]) == 'f{"x": "é"}'


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ('{"line": 3, "file": "a.t', {"line": 3, "file": "a.t"}),
        ('{"line": 3, "file": ', {"line": 3}),
        ('{"text": "a\nb"}', {"text": "a\nb"}),
        (json.dumps('{"x": 1}'), {"x": 1}),
        *((nothing, {}) for nothing in (None, " ", "null", "[]", "{")),
        ("[1]", {"arguments": [1]}),
        (0, {"arguments": 0}),
        ("ls -l", {"arguments": "ls -l"}),
        ("[" * 150 + "]" * 150, {"arguments": "[" * 150 + "]" * 150}),
    ],
)
def test_arguments_are_always_an_object(make, sent, shown):
    chat = make("{{ messages[0].tool_calls[0].function.arguments | tojson }}")
    assert json.loads(chat.render([called(sent)])) == shown


@pytest.mark.parametrize(
    ("refuses", "expected"),
    [
        ("false", "system:a|system:b|user:c|assistant:d|system:e|user:f|"),
        ("not loop.first", "system:a\n\nb|user:c|assistant:d|user:e\n\nf|"),
        ("true", "user:a\n\nb\n\nc|assistant:d|user:e\n\nf|"),
    ],
)
@pytest.mark.parametrize("by", ["{% continue %}", "{{ raise_exception('no') }}"])
def test_no_system_message_is_lost_to_a_template_that_refuses_it(make, refuses, expected, by):
    guard = "{% if m.role == 'system' and " + refuses + " %}" + by + "{% endif %}"
    chat = make(EACH.replace("BODY", guard + "{{ m.role }}:{{ m.content }}|"))
    roles = ("system", "developer", "user", "assistant", "developer", "user")
    messages = [{"role": r, "content": c} for r, c in zip(roles, "abcdef", strict=True)]
    assert chat.render(messages) == expected


@pytest.mark.parametrize(
    ("source", "default", "on", "off"),
    [
        ("{{ enable_thinking }}", "", "True", "False"),
        ("{{ thinking }}", "", "True", "False"),
        ("{{ reasoning_effort | default('medium') }}", "medium", "medium", "low"),
        ('{{ {"none": 0, "high": 9}[reasoning_effort | default("high")] }}', "9", "9", "0"),
    ],
)
def test_think_sets_whichever_switch_the_template_has(make, source, default, on, off):
    chat, hello = make(source), said("user", "hello")
    assert [chat.render(hello, think=think) for think in (None, True, False)] == [default, on, off]


def test_earlier_reasoning_is_kept_unless_an_argument_says_otherwise(make):
    messages = [{"role": "assistant", "content": "b", "reasoning_content": "why"}]
    assert "<think>why" in make().render(messages)
    assert "why" not in make().render(messages, template_kwargs={"clear_thinking": True})


@pytest.mark.parametrize("ending", ["<|end|>", "<|return|>", ""])
def test_a_conversation_goes_on_from_its_ids_on_a_later_day(make, monkeypatch, ending):
    chat, first, answer = make(), said("user", "one"), "<think>why</think> The "
    spelled = [id for letter in answer for id in chat.tokenizer.encode(letter, special=True)]
    kept = chat.encode(first) + spelled  # ids that encoding the answer's text would not give
    monkeypatch.setattr(template, "_strftime_now", lambda _: "a later day")
    stored = kept + chat.tokenizer.encode(ending, special=True)
    ids = make().extend(
        stored, first + said("assistant", answer), said("user", "2<s>"), think=False
    )
    following = "<|end|>\n<|turn|>user\n2<s><|end|>\n<|turn|>assistant\n<think></think>"
    assert ids[: len(kept)] == kept
    assert chat.tokenizer.decode(ids[len(kept) :]) == following
    assert "<s>" not in controls_in(chat, ids[len(kept) :])


def test_going_on_does_not_repeat_what_the_model_wrote_itself(make):
    chat = make(TEMPLATE.replace("<|end|>", "</result><|end|>"))
    transcript, result = [*said("user", "one"), called({"x": 1})], said("tool", "sun")
    whole = chat.encode(transcript + result)
    stored = chat.encode(transcript, template_kwargs={"add_generation_prompt": False})[:-1]
    assert chat.extend(stored, transcript, result) == whole


@pytest.mark.parametrize(
    ("source", "others"),
    [("{{ messages[0].content }}<|turn|><s>", ["<|turn|>"]), ("{{ messages }}", []), (None, [])],
)
def test_a_turn_ends_at_a_stop_or_at_the_token_after_a_users_text(make, source, others):
    chat = make(source)
    assert chat.turn_ends == chat.tokenizer.stop_ids | set(map(chat.tokenizer.token_id, others))


def test_the_template_is_found_wherever_it_is_published(make, tmp_path):
    hello, folder = said("user", "hello"), tmp_path / "model"
    chat = make([{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}])
    assert (chat.render(hello), chat.render(hello, tools=[tool("t")])) == ("a", "b")
    (folder / "chat_template.jinja").write_text("c")
    assert load(folder).render(hello) == "c"
    (tmp_path / "own.jinja").write_bytes("{% if true %}\r\né\r\n{% endif %}".encode("utf-8-sig"))
    assert load(folder, tmp_path / "own.jinja").render(hello) == "é\n"

    reference = trained()
    reference.add_special_tokens(["<s>"])
    extra = {"tokenizer.chat_template": "{{ bos_token }}d"}
    gguf = write_vocabulary(tmp_path / "m.gguf", reference, "gpt-2", {"bos_token_id": 700}, extra)
    assert load(gguf).render(hello) == "<s>d"


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_deepseek_gets_our_template_since_it_publishes_none(tmp_path, family):
    chat = load(write_tokenizer(tmp_path, trained(), {"model_type": family}, bos_token="^"))
    prompt = chat.render(said("system", "s", "user", "u"), think=True)
    assert prompt.replace("\uff5c", "|") == "^s<|User|>u<|Assistant|><think>"


def test_no_empty_text_is_written_beside_calls(make):
    body = "{{ '[' ~ m.content ~ ']' if m.content is string }}{{ m.tool_calls }}"
    prompt = make(EACH.replace("BODY", body)).render([called({})])
    assert "'f'" in prompt and "[]" not in prompt


def test_a_later_system_message_stays_in_its_place(make):
    hoisting = EACH.replace("messages", "messages | sort(attribute='role')")
    chat = make(hoisting.replace("BODY", "{{ m.content }}|"))
    assert chat.render(said("system", "a", "user", "b", "system", "c")) == "a|b\n\nc|"


def test_what_stands_before_each_answer_is_found(make):
    chat = make(EACH.replace("BODY", "[{{ m.content }}]"))
    pieces = chat.before_answers(said("user", "a", "assistant", "b", "user", "c", "assistant", "d"))
    assert list(map(chat.tokenizer.decode, pieces)) == ["[a][", "][c]["]


def test_a_templates_error_names_no_folder(make, tmp_path):
    make()
    (tmp_path / "own.jinja").write_text("{{ raise_exception('no') }}")
    with pytest.raises(WoodstarError, match=r"^the chat template own.jinja failed .*: no$"):
        load(tmp_path / "model", tmp_path / "own.jinja").encode(said("user", "hello"))


def test_a_wrong_template_file_is_refused_at_load(make, tmp_path):
    make()
    with pytest.raises(WoodstarError, match=r"own.jinja is missing"):
        load(tmp_path / "model", tmp_path / "own.jinja")
    (tmp_path / "own.jinja").write_text("\n{% if %}")
    with pytest.raises(WoodstarError, match=r"own.jinja is not valid Jinja at line 2"):
        load(tmp_path / "model", tmp_path / "own.jinja")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "model has no chat template: give one with --chat-template, or .* --raw"),
        ([{"name": [], "template": "x"}], "has no chat template"),
        ("{% if %}", "not valid Jinja"),
        ("{{ raise_exception('roles must\nalternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for i in range(9999) %}{{ 'x' * 99999 }}{% endfor %}", "longer than the limit"),
        ("{{ 'x' * 10 ** 12 }}", "longer than the limit"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{% set s = 'xx' %}" + "{% set s = s ~ s %}" * 24, "longer than the limit"),
        ("{% macro f(s) %}{{ f(s + s) if s|length < 2e7 }}{% endmacro %}{{ f('x') }}", "longer"),
    ],
)
def test_a_missing_or_failing_template_is_one_clear_line_when_used(make, source, cause):
    chat = make(source)
    assert chat.tokenizer.encode_prompt("raw text still works")
    with pytest.raises(WoodstarError, match=cause):
        chat.encode(said("user", "hello"))


@pytest.mark.parametrize(
    "source",
    [
        "{% for i in range(99) %}{% for j in range(99) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n=n-1) ~ f(n=n-1) if n }}{% endmacro %}{{ f(n=9) }}",
    ],
)
def test_a_template_that_runs_too_long_is_stopped(make, monkeypatch, source):
    monkeypatch.setattr(template, "thread_time", itertools.count(step=0.1).__next__)
    with pytest.raises(WoodstarError, match="longer than the limit of 10 seconds"):
        make(source).encode(said("user", "hello"))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one message"),
        (["hello"], "role must be"),
        ([{"role": "assistant", "reasoning_content": ["a"]}], "reasoning must be text"),
        (said("user<|end|>", "x"), "role must be"),
        (said("user", 5), "text or a list of parts"),
        (said("user", [{"type": "image_url"}]), "part of type 'image_url'"),
        (said("user", [{"type": "audio"}]), "part of type 'audio'"),
        ([{"role": "assistant", "tool_calls": "f"}], "list of objects"),
        ([{"role": "assistant", "tool_calls": [{}]}], "name its function"),
        ([{"role": "user", "name": object()}], "must be JSON data"),
        ([{"role": "user", "name": json.loads("[" * 200 + "]" * 200)}], "nested more than 100"),
    ],
)
def test_malformed_messages_are_refused(make, messages, cause):
    with pytest.raises(WoodstarError, match=cause):
        make().encode(messages)
