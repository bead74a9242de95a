import asyncio
import shutil

import numpy as np
import pytest

from tests.runtime.engine.support import (
    cached,
    check_pages,
    checked,
    cold_logits,
    kv_cache,
    opened,
    pool,
    rows,
    run,
    sampling,
    watch,
)
from tests.support import tiny
from tests.support.bare import prompt
from woodstar.kv.layout import PAGE, pages_for
from woodstar.runtime import Chat, Started, Token
from woodstar.runtime.events import Divergence

pytestmark = pytest.mark.anyio


async def test_a_prompt_that_was_rendered_differently_says_where_and_on_what_text():
    async with opened() as engine:
        await run(engine, list(b"0123456789<think>hm</think>answer"))
        result = await run(engine, list(b"0123456789answer, more"))
    assert result.usage.cached_tokens == 10
    assert result.divergence == Divergence(10, "<think>hm</t", "answer, more")


async def test_side_requests_leave_a_chats_state_alone():
    async with opened() as engine:
        await run(engine, prompt(100))
        for seed in range(1, 9):
            await run(engine, [256 + seed, *prompt(60, seed)])
        assert await cached(engine, [*prompt(100), 280]) == 100


async def test_reuse_can_be_turned_off(tmp_path):
    async with opened(reuse=False, cache_dir=tmp_path) as engine, Chat.open(engine) as chat:
        assert [await cached(engine, prompt(70), sampling(n=2)) for _ in range(2)] == [0, 0]
        for text in ("one", "two"):
            assert (await chat.send(text, sampling()).result()).usage.cached_tokens == 0
    assert not list(tmp_path.iterdir())


async def test_requests_that_arrive_together_compute_their_prefix_once():
    async with opened(chunk=64) as engine:
        batches = watch(engine)
        prompts = [[*prompt(150), 256 + number, 7] for number in range(5)]
        counts = await asyncio.gather(*(cached(engine, ids, sampling(1)) for ids in prompts))
    assert counts == [0, 150, 150, 150, 150]
    assert rows(batches) == 150 + 5 * 2


async def test_samples_cost_one_prefill_and_hold_the_prompts_pages_once():
    length, samples, tokens = 2000, 16, 40
    async with opened() as engine:
        peaks = []
        batches = watch(engine, lambda _: peaks.append(pool(engine).used_pages))
        result = await engine.generate(prompt(length), sampling(tokens, n=samples)).result()
        assert rows(batches) == length + samples * (tokens - 1)
        assert {len(batch.ids) for batch in batches[-(tokens - 1) :]} == {samples}
        assert max(peaks) <= pages_for(length) + samples * (tokens // PAGE + 2)
        assert len({choice.token_ids[0] for choice in result.choices}) > 8
        fewer = await run(engine, prompt(length), sampling(tokens, n=2))
    assert fewer.choices == result.choices[:2]


async def test_a_live_state_forks_even_with_reuse_off():
    ids = prompt(50)
    async with opened(reuse=False) as engine:
        with await engine.prefill(ids) as prefix:
            for more, reused in (([1, 2], 50), ([], 49)):
                fork = engine.generate(more, sampling(), after=prefix)
                assert (await checked(engine, fork, ids + more)).usage.cached_tokens == reused
        running, said = engine.generate(ids, sampling(200)), []
        while len(said) < 5:
            said += [event.id] if isinstance(event := await anext(running), Token) else []
        with running.fork() as prefix:
            fork = engine.generate([9], sampling(), after=prefix)
            assert (await checked(engine, fork, [*ids, *said, 9])).usage.cached_tokens >= 54
        await checked(engine, running, ids)
        assert pool(engine).used_pages == 0


async def test_state_after_an_embedding_is_never_reused_or_saved_for_its_ids(tmp_path):
    ids = prompt(90)
    one, other = ({40: v, 41: -v} for v in np.random.default_rng(0).normal(size=(2, 64)))
    async with opened(cache_dir=tmp_path) as engine:
        for embeddings, reused in ((one, 0), (one, 40), (other, 40)):
            assert await cached(engine, ids, sampling(n=2), embeddings=embeddings) == reused
        with await engine.prefill(ids, embeddings=one) as prefix:
            fork = engine.generate([5, 6], sampling(), after=prefix, embeddings={1: other[40]})
            result = await checked(engine, fork, [*ids, 5, 6], one | {91: other[40]})
            assert result.usage.cached_tokens == 90
    async with opened(cache_dir=tmp_path) as engine:
        assert await cached(engine, ids) == 40
        assert await cached(engine, ids, embeddings=one) == 40
    assert (cold_logits(engine.path, ids) != cold_logits(engine.path, ids, embeddings=one)).any()


async def test_hashed_embeddings_are_reused_for_the_same_content_alone(tmp_path):
    one, other = ({40: v} for v in np.random.default_rng(0).normal(size=(2, 64)))
    penalised = sampling(repetition_penalty=1.2)
    for embeddings, reused in ((one, 0), (one, 89), (other, 40)):
        async with opened(cache_dir=tmp_path) as engine:
            extras = {"embeddings": embeddings, "hash_embeddings": True}
            assert await cached(engine, prompt(90), penalised, **extras) == reused


@pytest.mark.parametrize("persist", [False, True])
async def test_under_pressure_requests_wait_and_none_fails(persist, tmp_path):
    async with opened(kv_cache=kv_cache(6), persist=persist, cache_dir=tmp_path) as engine:
        batches = watch(engine)
        unread = engine.generate(prompt(60, 9), sampling(100))
        with await engine.prefill(prompt(90, 8)) as held:
            prompts = [[256 + seed, *prompt(40, seed)] for seed in range(5)]
            await asyncio.gather(*(run(engine, ids, sampling(60, n=2)) for ids in prompts))
            await checked(engine, engine.generate([1], sampling(), after=held), [*held.keys, 1])
        await checked(engine, unread, prompt(60, 9))
        await check_pages(engine)
    once_each = 159 + 96 + 5 * (41 + 2 * 59)
    assert rows(batches) == once_each if persist else rows(batches) > once_each


async def test_idle_state_goes_to_disk_and_is_written_once(tmp_path):
    async with opened(kv_cache=kv_cache(6), cache_dir=tmp_path) as engine:
        for ids in ([*prompt(140), 257], [*prompt(140), 258], [256, *prompt(150, seed=1)]):
            await run(engine, ids, sampling(1))
        await engine.flush()
        written = engine.hooks.totals.overall().kv_bytes_written / engine.plan.position_bytes
        generation = engine.generate([*prompt(140), 258, 1], sampling())
        started = await anext(generation)
        await checked(engine, generation, [*prompt(140), 258, 1])
    assert isinstance(started, Started) and started.cached_tokens == 141
    assert started.loaded_tokens >= 141 - PAGE
    assert 293 <= written < 293 * 1.1


async def test_saved_state_follows_the_weights_and_the_precision_but_not_the_path(tmp_path):
    moved = shutil.copytree(tiny.safetensors(), tmp_path / "moved")
    before = sorted(moved.iterdir())
    for model, precision, reused in (
        (tiny.safetensors(), "fast", 0),
        (tiny.safetensors(seed=1), "fast", 0),
        (tiny.safetensors(), "f32", 0),
        (moved, "fast", 49),
    ):
        async with opened(model, precision=precision, cache_dir=tmp_path / "store") as engine:
            assert await cached(engine, prompt(50)) == reused
    assert sorted(moved.iterdir()) == before
    files = [path for path in (tmp_path / "store").rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}


async def test_a_damaged_store_costs_a_prefill_and_never_the_answer(tmp_path):
    async with opened(cache_dir=tmp_path) as engine:
        await run(engine, prompt(100), sampling(1))
    largest = max((p for p in tmp_path.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    async with opened(cache_dir=tmp_path) as engine:
        result = await run(engine, prompt(100))
    assert 0 < result.usage.cached_tokens < 60 and result.warnings


async def test_a_failed_save_is_reported_and_fails_no_request(tmp_path, caplog):
    (tmp_path / "file").touch()
    async with opened(cache_dir=tmp_path / "file" / "store") as engine:
        first = await run(engine, prompt(50))
        await engine.flush()
        second = await run(engine, prompt(50))
    assert "could not save" in (first.warnings + second.warnings)[0]
    assert "could not save" in caplog.text
