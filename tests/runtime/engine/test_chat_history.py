"""Rebuilding, dropping and undoing keep all that was said, in the model's own format."""

import json
import random
import shutil
from pathlib import Path

import pytest

from tests.runtime.engine.support import opened, sampling
from tests.support import tiny, tiny_tokenizer
from tests.support.families import inkling
from tests.support.sounds import sound
from woodstar.kv.conversation.companion import UNRECORDED, Turn
from woodstar.runtime import Chat
from woodstar.runtime.audio.frames import Frame
from woodstar.runtime.chat.rendering import Renderer
from woodstar.runtime.chat.transcript import Transcript
from woodstar.runtime.checkpoint import open_checkpoint
from woodstar.runtime.text import ChatFormat, Tokenizer
from woodstar.runtime.text.template import Template
from woodstar.traces.errors import WoodstarError

pytestmark = pytest.mark.anyio

PLAIN = tiny_tokenizer.CHAT_TEMPLATE
OTHER = (
    "{% for m in messages %}[gMASK]{{ m.role }}:{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}[gMASK]assistant:{% endif %}"
)
THINKING = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.role == 'assistant' %}({{ m.reasoning_content }}){% endif %}{{ m.content }}<|end|>"
    "{% endfor %}<|assistant|>{{ '<think>' if enable_thinking else '()' }}"
)
# Like gpt-oss's: the model stops with one token, and history closes its turn with another.
RECLOSING = PLAIN.replace("<|end|>", "<|tool|>")
TEMPLATES = {
    "plain": PLAIN,
    "other": OTHER,
    "other names": OTHER.replace("m.role", "m.role | replace('user', 'human')"),
    "no control tokens": OTHER.replace("[gMASK]", "### "),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.coli_kv"


@pytest.fixture
def moved(tmp_path):
    """Other weights, and a vocabulary in which only the control tokens have other ids."""
    folder = shutil.copytree(tiny.safetensors(seed=1), tmp_path / "moved")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    for token, id in zip(added, [token["id"] for token in reversed(added)], strict=True):
        token["id"] = tokenizer["model"]["vocab"][token["content"]] = id
    added.reverse()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def renderer(template=PLAIN, model=None, **settings):
    tokenizer = Tokenizer.load(open_checkpoint(model or tiny.safetensors()))
    return Renderer(ChatFormat(tokenizer, {"default": Template(template, "it")}), **settings)


def talk(writer, *pairs, onto=None, raw=False):
    """The transcript of a model that gives those answers, and stops after each."""
    transcript, tokenizer = onto or Transcript.new("sys"), writer.chat_format.tokenizer
    for question, answer in pairs:
        if raw:
            asked = writer.ask_raw(transcript, tokenizer.encode(question, special=True))
        else:
            asked = writer.ask(transcript, question)
        transcript = asked.with_answer(answer, tokenizer.encode(answer + "<|end|>", special=True))
    return transcript


def spelled(writer, transcript):
    return writer.chat_format.tokenizer.decode(transcript.ids)


def unmarked(transcript):
    """As version 0.1 saved it."""
    messages = zip(transcript.messages, transcript.turns, strict=True)
    return Transcript(transcript.ids, [Turn(message, turn.start) for message, turn in messages])


@pytest.mark.parametrize("seed", range(6))
def test_a_rebuilt_or_shortened_chat_goes_on_as_a_cold_render_would(moved, seed):
    draw = random.Random(seed)
    words = ["the", " é", "<|user|>", "\n", "in", "<|end|>", " 7"]
    pairs = [("".join(draw.choices(words, k=3)), draw.choice(["", "so", "a\nb"])) for _ in range(5)]
    saved = talk(renderer(), *pairs)
    assert renderer().rebuilt(saved) is saved
    for new in renderer(OTHER), renderer(model=moved), renderer(OTHER, moved):
        rebuilt = new.rebuilt(saved)
        shorter = new.without_oldest(rebuilt, dropped := draw.randint(1, 5))
        assert rebuilt.messages == saved.messages
        assert shorter.messages == saved.messages[:1] + saved.messages[1 + 2 * dropped :]
        for transcript in rebuilt, shorter, rebuilt.before(draw.choice([3, 5])):
            asked = new.ask(transcript, "next")
            assert asked.ids == new.chat_format.encode(asked.messages)


def test_the_same_template_keeps_each_turns_thinking_switch():
    saved = talk(renderer(THINKING, think=False), ("a", "A"))
    saved = talk(renderer(THINKING, think=True), ("b", "hm</think>B"), onto=saved)
    later = renderer(THINKING)
    assert later.rebuilt(saved) is saved
    assert spelled(later, later.without_oldest(saved, 1)) == (
        "<|system|>sys<|end|><|user|>b<|end|><|assistant|><think>hm</think>B<|end|>"
    )


@pytest.mark.parametrize(
    "reply",
    [
        "hm</think>B",
        "<think>\nhm\n</think>\n\nB",
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>B",
    ],
)
def test_reasoning_takes_the_form_of_the_new_template(reply):
    saved, new = talk(renderer(), ("a", "A"), ("b", reply), ("c", "C")), renderer(THINKING)
    rebuilt = new.rebuilt(saved)
    rest = "<|user|>b<|end|><|assistant|>(hm)B<|end|><|user|>c<|end|><|assistant|>()C"
    assert (
        spelled(new, rebuilt)
        == "<|system|>sys<|end|><|user|>a<|end|><|assistant|>()A<|end|>" + rest
    )
    assert spelled(new, new.without_oldest(rebuilt, 1)) == "<|system|>sys<|end|>" + rest
    assert rebuilt.messages == saved.messages


def test_raw_turns_stay_raw(moved):
    saved = talk(renderer(), ("<|tool|>1", "2"), ("3", "4"), raw=True)
    mixed = talk(renderer(), ("b", "B"), onto=saved)
    for transcript in saved, unmarked(saved):
        assert renderer(OTHER).rebuilt(transcript) is transcript
        assert spelled(renderer(), renderer().without_oldest(transcript, 1)) == "34<|end|>"
    for transcript, new in (mixed, renderer(OTHER, moved)), (unmarked(mixed), renderer(OTHER)):
        text = spelled(new, new.rebuilt(transcript))
        assert text.startswith("<|tool|>12") and "34<|end|>" in text and text.count("user") == 1
        assert text.endswith("[gMASK]user:b<|end|>\n[gMASK]assistant:B")


def test_a_raw_turn_that_becomes_the_first_follows_the_system_prompt():
    writer = renderer()
    saved = talk(writer, ("1", "2"), onto=talk(writer, ("a", "A")), raw=True)
    assert spelled(writer, writer.without_oldest(saved, 1)) == "<|system|>sys<|end|>12<|end|>"


def test_an_undone_turn_leaves_no_second_end_of_turn():
    writer = renderer(RECLOSING)
    undone = talk(writer, ("a", "A"), ("b", "B")).before(3)
    asked = writer.ask(undone, "c")
    assert asked.ids == writer.chat_format.encode(asked.messages)


def test_turns_that_another_program_added_are_never_edited_away():
    writer = renderer()
    ours, theirs = talk(writer, ("a", "A")), talk(writer, ("a", "A"), ("x", "X"))
    added = Turn({"role": UNRECORDED, "content": ""}, len(ours.ids))
    adopted = Transcript.saved(theirs.ids, [*ours.turns, added])
    assert (adopted.editable, adopted.messages) == ([], ours.messages)
    longer = talk(writer, ("b", "B"), ("c", "C"), onto=adopted)
    assert writer.without_oldest(longer, 1).ids == talk(writer, ("c", "C"), onto=theirs).ids
    assert writer.rebuilt(longer) is longer
    with pytest.raises(WoodstarError, match="no transcript"):
        renderer(OTHER).rebuilt(longer)


@pytest.mark.parametrize("edit", ["drop", "rebuild", "retell"])
def test_rendering_is_linear_in_turns(monkeypatch, edit):
    def messages_rendered(turns):
        saved, counts = talk(renderer(), *[("a", "A")] * turns), []
        with monkeypatch.context() as patch:
            render = Template.render

            def counting(template, variables):
                counts.append(len(variables["messages"]))
                return render(template, variables)

            patch.setattr(Template, "render", counting)
            writer = renderer(OTHER if edit == "retell" else PLAIN)
            writer.without_oldest(saved, 1) if edit == "drop" else writer.rebuilt(saved)
        return sum(counts)

    assert 0 < messages_rendered(40) <= 4.2 * messages_rendered(10)


async def converse(path, *texts, **settings):
    async with opened() as engine, Chat.open(engine, path, **settings) as chat:
        for text in texts:
            await chat.send(text, sampling()).result()
    return chat


@pytest.mark.parametrize("change", ["vocabulary", "template"])
async def test_a_rebuild_saves_the_conversation_in_the_new_form(path, moved, tmp_path, change):
    first = await converse(path, "one", "two", system="sys")
    (template := tmp_path / "other.jinja").write_text(OTHER)
    new = {"model": moved} if change == "vocabulary" else {"chat_template": template}
    async with opened(**new) as engine:
        async with Chat.open(engine, path, rebuild=True) as chat:
            await chat.prefill().result()
        async with Chat.open(engine, path) as chat:
            assert len(chat.notices) == 1 and chat.messages == first.messages
            usage = (await chat.send("three", sampling(0)).result()).usage
        expected = engine.chat_format.render(chat.messages[:-1])
        assert engine.tokenizer.decode(chat.ids) == expected
        assert engine.tokenizer.token_id("<|end|>") in chat.ids[: usage.cached_tokens]


@pytest.mark.parametrize("saved", TEMPLATES)
def test_only_its_own_template_continues_a_conversation(saved):
    for turns in 1, 2:
        transcript = talk(renderer(TEMPLATES[saved]), *[("a", "A")] * turns)
        going_on = [name for name, t in TEMPLATES.items() if renderer(t).continues(transcript)]
        assert going_on == [saved]


def test_a_new_date_or_thinking_switch_is_no_other_template():
    dated = "{{ today }}{% if messages[0].role == 'user' %}Help.<|end|>{% endif %}" + THINKING
    saved = talk(renderer(dated, think=True, template_kwargs={"today": "Monday"}), ("a", "A"))
    later = renderer(dated, think=False, template_kwargs={"today": "Friday"})
    assert later.continues(saved) and later.continues(later.rebuilt(saved))


@pytest.mark.parametrize("companion", [True, False])
async def test_another_template_adds_no_turn_without_a_rebuild(path, tmp_path, companion):
    await converse(path, "one", "two")
    if not companion:
        Path(f"{path}.meta").unlink()
    (template := tmp_path / "other.jinja").write_text(OTHER)
    before = path.read_bytes()
    async with opened(chat_template=template) as engine, Chat.open(engine, path) as chat:
        edits = [chat.retry, lambda: chat.drop_oldest(1)] if companion else []
        for edit in lambda: chat.send("three"), *edits:
            with pytest.raises(WoodstarError, match=r"another chat template.* --rebuild"):
                await edit()
        assert path.read_bytes() == before
        await chat.send_raw("<|user|>three", sampling()).result()


async def test_history_with_no_transcript_outlives_every_edit(path, tmp_path):
    held = (await converse(path, "one", "two", system="sys")).ids[:-1]  # The last has no row.
    Path(f"{path}.meta").unlink()
    async with opened() as engine, Chat.open(engine, path) as chat:
        await chat.drop_oldest(0)
        for edit in chat.undo, lambda: chat.drop_oldest(1), chat.retry:
            with pytest.raises(WoodstarError, match="no transcript"):
                await edit()
        for text in "three", "four", "five":
            await chat.send(text, sampling()).result()
        whole = chat.ids
        await chat.drop_oldest(0)
        assert chat.ids == whole
        await chat.drop_oldest(1)
        rest = engine.tokenizer.decode(chat.ids[len(held) :])
        assert rest.startswith("<|end|><|user|>four")
        await chat.undo()
        await chat.retry(sampling(), text="4").result()
        assert (chat.ids[: len(held)], chat.messages[0]["content"]) == (held, "4")
        await chat.drop_oldest(9)
    assert (await converse(path)).ids == (await converse(path, rebuild=True)).ids == held

    before = path.read_bytes(), Path(f"{path}.meta").read_bytes()
    (template := tmp_path / "other.jinja").write_text(OTHER)
    async with opened(chat_template=template) as engine:
        with pytest.raises(WoodstarError, match=r"left untouched: .* no transcript"):
            async with Chat.open(engine, path, rebuild=True):
                pass
    assert (path.read_bytes(), Path(f"{path}.meta").read_bytes()) == before


async def test_rows_that_colibri_appended_outlive_an_undo(path):
    meta = Path(f"{path}.meta")
    async with opened(tiny.safetensors("deepseek_v3")) as engine:
        async with Chat.open(engine, path) as chat:
            await chat.send("ours", sampling()).result()
            ours = meta.read_bytes()
            await chat.send("theirs", sampling()).result()
        meta.write_bytes(ours)  # Colibri appends rows, and leaves the companion as it was.
        held = chat.ids[:-1]
        async with Chat.open(engine, path) as chat:
            with pytest.raises(WoodstarError, match="no transcript"):
                await chat.undo()
            result = await chat.send("next", sampling()).result()
            await chat.drop_oldest(9)
        async with Chat.open(engine, path, rebuild=True) as chat:
            assert (chat.ids, result.usage.cached_tokens) == (held, len(held))


@pytest.mark.parametrize("edit", [Chat.undo, lambda chat: chat.drop_oldest(1)])
async def test_the_system_prompt_outlives_the_only_turn(path, edit):
    async with opened() as engine, Chat.open(engine, path, system="sys") as chat:
        await chat.send("one", sampling()).result()
        await edit(chat)
        with pytest.raises(WoodstarError, match="has no turns"):
            chat.prefill()
    assert (await converse(path, system="new")).messages == [{"role": "system", "content": "new"}]
    assert (await converse(path, "two")).ids == (await converse(None, "two", system="sys")).ids


async def test_a_retry_follows_the_thinking_switch_and_an_edit_of_a_raw_turn_is_raw(tmp_path):
    (template := tmp_path / "thinking.jinja").write_text(THINKING)
    async with opened(chat_template=template) as engine, Chat.open(engine) as chat:
        await chat.send("a", sampling(0)).result()
        chat.think = True
        await chat.retry(sampling(0)).result()
        await chat.send_raw("b", sampling(0)).result()
        await chat.retry(sampling(0), text="c").result()
        assert engine.tokenizer.decode(chat.ids) == "<|user|>a<|end|><|assistant|><think>c"


async def test_a_chat_closes_after_a_turn_that_the_engine_refused(path):
    with pytest.raises(WoodstarError, match="closed"):
        async with opened() as engine, Chat.open(engine, path) as chat:
            await engine.aclose()
            chat.send("one", sampling())


@pytest.mark.parametrize("freed", [True, False])
async def test_leaving_tries_a_failed_save_again(path, request, caplog, freed):
    def full(*_):
        raise OSError(28, "No space left on device")

    await converse(path, "one")
    disk = pytest.MonkeyPatch()
    request.addfinalizer(disk.undo)
    async with opened() as engine, Chat.open(engine, path) as chat:
        disk.setattr("os.fsync", full)
        await chat.send("two", sampling()).result()
        with pytest.raises(WoodstarError, match="No space left"):
            await chat.save()
        if freed:
            disk.undo()
    disk.undo()
    assert ("is lost" in caplog.text) == chat.unsaved == (not freed)
    assert (await converse(path)).turns == 1 + freed


async def test_audio_is_rebuilt_into_another_template(path, tmp_path):
    model, template = tiny.safetensors("inkling_mm_model"), tmp_path / "audio.jinja"
    template.write_text(inkling.CHAT_TEMPLATE)
    async with opened(model, chat_template=template) as engine, Chat.open(engine, path) as chat:
        for seed in 1, 2:
            clip = await engine.read_audio((sound(1, seed=seed), 16_000))
            await chat.send("Who?", sampling(0), audio=[clip]).result()
    template.write_text("[gMASK]" + inkling.CHAT_TEMPLATE)
    async with opened(model, chat_template=template) as engine:
        async with Chat.open(engine, path, rebuild=True) as chat:
            await chat.send("And?", sampling(0)).result()
        assert chat.ids == engine.encode(chat.messages[:-1]) and "anew" in chat.notices[-1]
        assert sum(isinstance(key, Frame) for key in chat.ids) == 40
