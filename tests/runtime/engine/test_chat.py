import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.engine.support import checked, opened, rows, run, sampling, watch
from tests.support import tiny, tiny_tokenizer
from tests.support.bare import prompt
from tests.support.places import OUTSIDE_DATA
from woodstar.kv.conversation.companion import Companion
from woodstar.kv.format.files import unseal
from woodstar.runtime import Chat, ContextFull, Token
from woodstar.traces.errors import WoodstarError

pytestmark = pytest.mark.anyio

COLIBRI = OUTSIDE_DATA / "colibri"
needs_colibri = pytest.mark.skipif(not COLIBRI.exists(), reason="no file written by Colibri here")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my chat.coli_kv"


async def say(engine, generation):
    return await checked(engine, generation, generation.prompt)


async def talk(path, *texts, model=None, options=None, **settings):
    """One process's worth of turns."""
    async with (
        opened(model, **options or {}) as engine,
        Chat.open(engine, path, **settings) as chat,
    ):
        return chat, [await say(engine, chat.send(text, sampling())) for text in texts]


def said(chat):
    return [message["content"] for message in chat.messages if message["role"] != "assistant"]


async def test_a_chat_feeds_each_position_once_whatever_its_template_would_do(tmp_path):
    template = tmp_path / "counts turns.jinja"
    template.write_text("{{ messages | length }}" + tiny_tokenizer.CHAT_TEMPLATE)
    async with opened(chat_template=template) as engine, Chat.open(engine) as chat:
        batches = watch(engine)
        for text in ("one", "two", "three"):
            await say(engine, chat.send(text, sampling()))
    assert rows(batches) == len(chat.ids) - 1
    assert (said(chat), chat.turns) == (["one", "two", "three"], 3)


async def test_a_named_chat_resumes_with_no_prefill_on_any_later_day(path, tmp_path):
    for day in ("Monday", "Friday"):
        (tmp_path / day).write_text(day + tiny_tokenizer.CHAT_TEMPLATE)
    monday, friday = ({"chat_template": tmp_path / day} for day in ("Monday", "Friday"))
    unbroken, _ = await talk(None, "one", "two", options=monday, system="be brief")
    first, (saved,) = await talk(path, "one", options=monday, system="be brief")
    second, (resumed,) = await talk(path, "two", options=friday, system="be long")
    assert (first.notices, second.ids) == ([], unbroken.ids)
    assert resumed.usage.cached_tokens == len(first.ids) - 1
    assert saved.io.kv_bytes_written > resumed.io.kv_bytes_written > 0
    assert "resumed" in second.notices[0] and "system prompt" in second.notices[1]
    assert second.messages == unbroken.messages


async def test_a_new_chat_is_new(tmp_path):
    await talk(None, "one", options={"cache_dir": tmp_path})
    chat, _ = await talk(None, "two", options={"cache_dir": tmp_path})
    assert said(chat) == ["two"]


async def test_undo_retry_and_edit_pay_only_for_what_changed(path):
    async with opened() as engine, Chat.open(engine, path, system="be brief") as chat:
        await say(engine, chat.send("one", sampling()))
        after_one = list(chat.ids)
        first = await say(engine, chat.send("two", sampling()))
        again = await say(engine, chat.retry(sampling(seed=1)))
        assert again.usage.cached_tokens == first.usage.prompt_tokens - 1
        assert again.text != first.text and chat.messages[-1]["content"] == again.text
        edited = await say(engine, chat.retry(sampling(), text="2"))
        assert edited.usage.cached_tokens == len(after_one) + 2  # the end of a turn, and the role
        assert said(chat) == ["be brief", "one", "2"]
        await chat.undo()
        assert chat.ids == after_one
    async with opened() as engine, Chat.open(engine, path) as chat:
        assert (chat.ids, said(chat)) == (after_one, ["be brief", "one"])
        await chat.undo()
        with pytest.raises(WoodstarError, match="no turn"):
            await chat.undo()
        await say(engine, chat.send("anew", sampling()))
        assert said(chat) == ["be brief", "anew"]


async def test_a_file_keeps_no_route_of_an_answer_that_was_taken_back(path):
    def routed_tokens():
        return len(unseal(Path(f"{path}.meta").read_bytes(), Companion).routes) / engine.plan.layers

    async with opened(expert_cache="200KiB") as engine, Chat.open(engine, path) as chat:
        for text in ("one", "two"):
            await chat.send(text, sampling(5)).result()
        assert routed_tokens() == 8  # an answer's last token is never fed
        await chat.retry(sampling(3), text="2").result()
        assert routed_tokens() == 2
        await chat.undo()
        assert routed_tokens() == 0


async def test_an_undo_spares_an_earlier_turn_that_had_no_answer(path):
    async with opened() as engine, Chat.open(engine, path) as chat:
        await chat.send("a document", sampling(0)).result()
        await chat.send("a question", sampling()).result()
        await chat.undo()
    resumed, _ = await talk(path)
    assert (resumed.turns, resumed.messages, resumed.ids) == (1, chat.messages, chat.ids)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
async def test_a_rebuild_needs_no_new_turn(path, family):
    first, _ = await talk(path, "one", model=tiny.safetensors(family))
    tuned = tiny.safetensors(family, seed=1)
    async with opened(tuned) as engine, Chat.open(engine, path, rebuild=True) as chat:
        await chat.prefill().result()
    assert (chat.ids, chat.messages) == (first.ids, first.messages)
    _, (result,) = await talk(path, "two", model=tuned)
    assert result.usage.cached_tokens == len(first.ids)


async def test_a_cancelled_answer_is_kept_and_a_cancelled_question_is_not(path):
    async with opened() as engine, Chat.open(engine, path) as chat:
        async with chat.send("one", sampling(None)) as answer:
            while not isinstance(await anext(answer), Token):
                pass
            with pytest.raises(WoodstarError, match="still running"):
                chat.send("too soon")
        kept = list(chat.ids)
        await chat.retry(sampling(), text="never mind").aclose()
    resumed, _ = await talk(path)
    assert (said(resumed), resumed.ids) == (["one"], kept)


async def test_a_full_context_changes_nothing_until_old_turns_are_dropped(path):
    async with opened(context=64) as engine, Chat.open(engine, path, system="sys") as chat:
        for text in ("1" * 20, "2" * 5):
            await say(engine, chat.send(text, sampling()))
        with pytest.raises(ContextFull):
            chat.send("3" * 15)
        kept = chat.messages[-1]
        await chat.drop_oldest(1)
        await say(engine, chat.send("3" * 15, sampling()))
    resumed, _ = await talk(path)
    assert (said(resumed), resumed.messages[2]) == (["sys", "2" * 5, "3" * 15], kept)
    assert resumed.ids == chat.ids


async def test_text_far_past_the_context_is_refused_before_its_ids_take_memory():
    text = "many words " * 200_000
    async with opened(context=256) as engine, Chat.open(engine) as chat:
        await chat.send("one", sampling()).result()
        prefix = await engine.prefill("one")
        for ask in (
            lambda: engine.generate(text),
            lambda: engine.generate(text, after=prefix),
            lambda: engine.generate([{"role": "user", "content": text}]),
            lambda: chat.send(text),
            lambda: chat.send_raw(text),
            lambda: chat.retry(text=text),
        ):
            tracemalloc.start()
            try:
                with pytest.raises(ContextFull, match=r"about \d{7} tokens, .* context is 256"):
                    ask()
                assert tracemalloc.get_traced_memory()[1] < 2 * len(text)
            finally:
                tracemalloc.stop()


async def test_other_weights_leave_the_file_untouched_until_it_is_rebuilt(path):
    first, _ = await talk(path, "one")
    before, tuned = path.read_bytes(), tiny.safetensors(seed=1)
    with pytest.raises(WoodstarError, match="other weights"):
        await talk(path, "two", model=tuned)
    with pytest.raises(WoodstarError, match="context is 8"):
        await talk(path, "two", options={"context": 8})
    assert path.read_bytes() == before
    rebuilt, (result,) = await talk(path, "two", model=tuned, rebuild=True)
    assert (result.usage.cached_tokens, rebuilt.ids[: len(first.ids)]) == (0, first.ids)
    _, (result,) = await talk(path, "three", model=tuned)
    assert result.usage.cached_tokens == len(rebuilt.ids) - 1


async def test_a_rebuild_for_another_vocabulary_renders_the_transcript_again(path, tmp_path):
    other = shutil.copytree(tiny.safetensors(seed=1), tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token: 255 - id for token, id in vocabulary.items() if id < 256}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    first, _ = await talk(path, "one", "two", system="sys")
    async with opened(other) as engine, Chat.open(engine, path, rebuild=True) as chat:
        await chat.undo()
        await say(engine, chat.send("three", sampling()))
        expected = engine.chat_format.render(chat.messages[:-1])
        assert engine.tokenizer.decode(chat.ids[:-6]) == expected
    resumed, _ = await talk(path, model=other)
    assert resumed.messages[:3] == first.messages[:3] and said(resumed) == ["sys", "one", "three"]


async def test_raw_ids_go_on_from_a_file_and_an_unrelated_prompt_never_wipes_it(path):
    async def send(ids):
        async with opened() as engine, Chat.open(engine, path) as chat:
            result = await say(engine, chat.send_raw(ids, sampling(4)))
        return chat.ids, result.usage.cached_tokens

    first, _ = await send(prompt(40))
    whole, reused = await send([*first, 1, 2])
    assert (whole[:-4], reused) == ([*first, 1, 2], 43)
    unrelated, reused = await send([9, 9, 9])
    assert (unrelated[:-4], reused) == ([*whole, 9, 9, 9], 49)


async def test_a_save_that_fails_is_reported_and_the_turn_stands(path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    async with opened() as engine, Chat.open(engine, path) as chat:
        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", full)
            result = await say(engine, chat.send("one", sampling()))
        assert "No space left" in result.warnings[0]
        assert not (await say(engine, chat.send("two", sampling()))).warnings
    resumed, _ = await talk(path)
    assert said(resumed) == ["one", "two"]


@needs_colibri
@pytest.mark.parametrize("trusted", [False, True])
async def test_colibris_rows_are_used_only_on_trust_and_by_nobody_else(path, tmp_path, trusted):
    expected = json.loads((COLIBRI / "expected.json").read_text())
    held, feed = expected["file_token_ids"], expected["feed_token_ids"]
    shutil.copyfile(COLIBRI / "conversation.coli_kv", path)
    options = {"precision": "f32", "cache_dir": tmp_path / "store", "trust_rows": trusted}
    async with opened(COLIBRI / "model", **options) as engine:
        async with Chat.open(engine, path) as chat:
            result = await chat.send_raw(feed, sampling(16, temperature=0)).result()
        assert result.choices[0].token_ids == expected["next_greedy_token_ids"]
        assert result.usage.cached_tokens == len(held) * trusted
        assert any("not bit-exact" in notice for notice in chat.notices) == trusted
        await engine.flush()
        assert ((await run(engine, held + feed)).usage.cached_tokens == 0) == trusted


@needs_colibri
async def test_our_file_for_the_same_ids_matches_colibris(path):
    held = json.loads((COLIBRI / "expected.json").read_text())["file_token_ids"]
    async with (
        opened(COLIBRI / "model", precision="f32") as engine,
        Chat.open(engine, path) as chat,
    ):
        await chat.send_raw(held, sampling(1)).result()
    ours, theirs = path.read_bytes(), (COLIBRI / "conversation.coli_kv").read_bytes()
    assert (ours[:40], len(ours)) == (theirs[:40], len(theirs))
    mine, other = (
        np.frombuffer(data[40:], "<f4").reshape(len(held), -1) for data in (ours, theirs)
    )
    assert mine[:, 0].tobytes() == other[:, 0].tobytes()
    np.testing.assert_allclose(mine[:, 1:], other[:, 1:], atol=1e-3)
