"""The same clip is reused wherever state waits, and another with the same ids never is."""

import asyncio
import shutil

import pytest

from tests.runtime.engine.support import between_steps, logits_of, opened, sampling
from tests.support import tiny
from tests.support.bare import Bare
from tests.support.families.inkling import AUDIO_TOKEN, CHAT_TEMPLATE
from tests.support.sounds import sound
from woodstar.kv import catalog
from woodstar.kv.keys import token_of
from woodstar.runtime import Chat
from woodstar.runtime.audio.frames import Frame
from woodstar.runtime.audio.parts import text_of
from woodstar.traces.errors import WoodstarError

pytestmark = pytest.mark.anyio

MODEL = tiny.safetensors("inkling_mm_model")
ONE, OTHER = (sound(2, seed=1), 16_000), (sound(2, seed=2)[::-1], 16_000)  # 40 frames each


@pytest.fixture
def listening(tmp_path):
    (template := tmp_path / "audio.jinja").write_text(CHAT_TEMPLATE)
    return lambda model=MODEL, **settings: opened(model, chat_template=template, **settings)


async def asking(engine, *sounds, text="Who?"):
    parts = [await engine.read_audio(each) for each in sounds]
    return engine.encode([{"role": "user", "content": [*parts, {"type": "text", "text": text}]}])


async def cached(engine, generation, frames=40):
    """`cached_tokens`, once the logits have the bits of a cold run's with that many frames."""
    result = await generation.result()
    keys = [*generation.prompt, *result.choices[0].token_ids[:-1]]
    codes = {row: key.codes for row, key in enumerate(keys) if isinstance(key, Frame)}
    assert len(codes) == frames

    def cold():
        return Bare(MODEL, "cpu", "fast").step([(0, 0, list(map(token_of, keys)))], frames=codes)

    expected = (await between_steps(engine, cold))[result.usage.prompt_tokens - 1 :]
    assert (await logits_of(engine, generation))[0].tobytes() == expected.tobytes()
    return result.usage.cached_tokens


async def test_only_the_same_clip_is_reused_from_ram_and_from_the_store(listening, tmp_path):
    async with listening(cache_dir=tmp_path / "store", chunk=17) as engine:
        one, other = await asking(engine, ONE), await asking(engine, OTHER)
        assert list(map(token_of, one)) == list(map(token_of, other))
        assert await cached(engine, engine.generate(one, sampling())) == 0
        again = await asking(engine, ONE)
        assert await cached(engine, engine.generate(again, sampling())) == len(one) - 1
        assert await cached(engine, engine.generate(other, sampling())) == 0
        silent = list(map(token_of, one))
        assert await cached(engine, engine.generate(silent, sampling()), 0) == 1
    async with listening(cache_dir=tmp_path / "store") as engine:
        assert await cached(engine, engine.generate(one, sampling())) == len(one) - 1
        third = await asking(engine, (sound(2, seed=3) / 100, 16_000))
        assert await cached(engine, engine.generate(third, sampling())) <= 1


async def test_clips_that_arrive_together_or_are_forked_stay_apart(listening):
    async with listening() as engine:
        prompts = [await asking(engine, *pair) for pair in ((ONE, OTHER), (ONE, ONE), (OTHER, ONE))]
        found = await asyncio.gather(
            *(cached(engine, engine.generate(each, sampling()), 80) for each in prompts)
        )
        assert found == [0, 41, 0]
        with await engine.prefill(prompts[0][:30]) as prefix:
            fork = engine.generate(prompts[2][30:], sampling(), after=prefix)
            assert await cached(engine, fork, 80) == 30


async def test_a_named_conversation_keeps_its_audio(listening, tmp_path):
    path = tmp_path / "talk.coli_kv"
    async with listening() as engine, Chat.open(engine, path) as chat:
        one, other = await engine.read_audio(ONE), await engine.read_audio(OTHER)
        assert await cached(engine, chat.send("Who?", sampling(), audio=[one])) == 0
        fed = len(chat.ids) - 1
    async with listening() as engine, Chat.open(engine, path) as chat:
        assert len(chat.notices) == 1 and text_of(chat.messages[0]) == "[audio] Who?"
        assert await cached(engine, chat.send("", sampling(), audio=[other]), 80) == fed
        assert await cached(engine, chat.retry(sampling(), text="And this?"), 80) >= fed
        assert await cached(engine, chat.send_raw("and", sampling()), 80) > fed + 40
    async with listening() as engine, Chat.open(engine, path, rebuild=True) as chat:
        assert await cached(engine, chat.send("Again?", sampling()), 80) == 0
        await chat.drop_oldest(1)
        await cached(engine, chat.send("Only the second?", sampling()), 40)


async def test_a_conversation_with_audio_is_not_rebuilt_without_it(listening, tmp_path):
    path = tmp_path / "talk.coli_kv"
    async with listening() as engine, Chat.open(engine, path) as chat:
        await chat.send("Who?", sampling(), audio=[await engine.read_audio(ONE)]).result()
    saved = shutil.copy(path, tmp_path / "copy")
    async with listening(tiny.safetensors()) as engine:
        with pytest.raises(WoodstarError, match="has no audio tower"):
            async with Chat.open(engine, path, rebuild=True):
                pass
    assert path.read_bytes() == saved.read_bytes()


async def test_an_export_that_lacks_its_audio_goes_on_only_when_asked(listening, tmp_path):
    store, path = tmp_path / "store", tmp_path / "talk.coli_kv"
    async with listening(cache_dir=store) as engine:
        await engine.generate(await asking(engine, ONE), sampling()).saved()
        with catalog.find(catalog.list_store(store)[0].id, store) as source:
            catalog.export(source, path, compress=False)
        with pytest.raises(WoodstarError, match="audio or embeddings that it does not hold"):
            await Chat.open(engine, path)
        async with Chat.open(engine, path, rebuild=True) as chat:
            assert "goes on without them" in chat.notices[-1]


async def test_audio_that_cannot_be_fed_is_refused(listening):
    async with listening() as engine:
        keys, part = await asking(engine, ONE, text="<|observation|>"), await engine.read_audio(ONE)
        assert list(map(token_of, keys)).count(AUDIO_TOKEN) == 40
        with pytest.raises(WoodstarError, match="outside the vocabulary"):
            engine.generate(list(map(int, keys)))
        for wrong in ({"path": "a.wav"}, {"codes": "AAAA"}, {"codes": "/" * 320}, {"codes": 5}):
            with pytest.raises(WoodstarError, match="must come from read_audio"):
                engine.generate([{"role": "user", "content": [{"type": "audio"} | wrong]}])
        async with Chat.open(engine) as chat:
            with pytest.raises(WoodstarError, match="takes audio through send"):
                chat.send_raw(keys)
    async with listening(tiny.safetensors("inkling_mm_model", audio_config=None)) as engine:
        with pytest.raises(WoodstarError, match="tiny-inkling_mm_model has no audio tower"):
            await engine.read_audio(ONE)
        with pytest.raises(WoodstarError, match="has no audio tower"):
            engine.generate(keys)
        with pytest.raises(WoodstarError, match="part of type 'audio'"):
            engine.generate([{"role": "user", "content": [part]}])


async def test_a_template_with_no_place_for_audio_is_refused(tmp_path):
    (template := tmp_path / "deaf.jinja").write_text(CHAT_TEMPLATE.replace("<|observation|>", ""))
    async with opened(MODEL, chat_template=template) as engine:
        with pytest.raises(WoodstarError, match="left 0 places"):
            await asking(engine, ONE)
