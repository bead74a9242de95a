"""Carried state is reused from the nearest snapshot, and every result has a cold run's bits."""

import asyncio

import pytest

from tests.runtime.engine.support import (
    at_layer,
    between_steps,
    cached,
    check_pages,
    checked,
    kv_cache,
    layout_of,
    opened,
    pool,
    rows,
    run,
    sampling,
    watch,
)
from tests.support import tiny
from tests.support.bare import prompt
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, EOS_ID
from woodstar.runtime import Chat, Token, scheduler

pytestmark = pytest.mark.anyio

CARRIED = [family for family in tiny.FAMILIES if layout_of(tiny.safetensors(family)).carried]
IDS = prompt(150)


@pytest.fixture(autouse=True)
def _short_intervals(monkeypatch):
    monkeypatch.setattr(scheduler, "SNAPSHOT_INTERVAL", 40)


@pytest.fixture
def model():
    return tiny.safetensors("qwen3_5_moe_text")


@pytest.mark.parametrize("where", ["ram", "store"])
@pytest.mark.parametrize("family", CARRIED)
async def test_reuse_goes_back_to_the_nearest_snapshot(family, where, tmp_path):
    model, settings = tiny.safetensors(family), {"cache_dir": tmp_path} if where == "store" else {}

    async def check(engine):
        assert await cached(engine, [*IDS, *answer, 1]) == 169  # the end of a turn
        assert await cached(engine, [*IDS, *answer[:15], 280]) == 160  # an interval in an answer
        assert await cached(engine, [*IDS, 280]) == 150  # the end of a prompt
        assert await cached(engine, IDS) == 149  # the same prompt again
        assert await cached(engine, [*IDS[:120], 280]) == 120  # an interval in a prompt
        assert await cached(engine, [*IDS[:119], 280]) == 80
        assert await cached(engine, [*IDS[:119], 282]) == 119  # where an earlier prompt branched
        assert await cached(engine, [*IDS[:39], 280]) == 0
        await check_pages(engine)

    async with opened(model, **settings) as engine:
        batches = watch(engine)
        answer = (await run(engine, IDS, sampling(20, n=2))).choices[1].token_ids
        assert len(batches[0].ids) == len(IDS)  # so the experts were read once
        if where == "ram":
            await check(engine)
    if where == "store":
        async with opened(model, **settings) as engine:
            await check(engine)


async def test_prompts_that_arrive_together_share_what_they_have_in_common(model):
    async with opened(model) as engine:
        together = [[*IDS[:99], 257 + number] for number in range(3)]
        assert await asyncio.gather(*(cached(engine, each) for each in together)) == [0, 99, 99]


async def test_a_template_that_rewrites_the_start_of_an_answer_costs_only_that_answer(model):
    system, question, opening = [*IDS[:21], EOS_ID], [*IDS[21:50], EOS_ID], [284, 1, 2]
    async with opened(model) as engine:
        await run(engine, system + question + opening)
        assert await cached(engine, [*system, *question, 284, 3, EOS_ID, *opening]) == 51
        assert await cached(engine, [*system, 257, EOS_ID, *opening]) == 21


async def test_an_edited_turn_is_cheap_where_turns_end_in_no_stop_id(tmp_path):
    (template := tmp_path / "t").write_text(CHAT_TEMPLATE.replace("<|end|>", "<|observation|>"))
    history = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    async with opened(tiny.safetensors("gpt_oss"), chat_template=template) as engine:
        asked, edited = (engine.encode([*history, {"role": "user", "content": c}]) for c in "xy")
        await run(engine, asked)
        assert await cached(engine, edited) == len(engine.encode(history)) - 2


async def test_a_named_conversation_retries_and_undoes_from_its_own_snapshots(model, tmp_path):
    async def reused(generation):
        result = await checked(engine, generation, generation._request.keys)
        return result.usage.cached_tokens, result.usage.prompt_tokens

    async with opened(model) as engine, Chat.open(engine, tmp_path / "a.coli_kv") as chat:
        await reused(chat.send("one", sampling()))
        first = len(chat.ids) - 1
        await reused(chat.send("two", sampling()))
    async with opened(model) as engine, Chat.open(engine, tmp_path / "a.coli_kv") as chat:
        kept, asked = await reused(chat.retry(sampling(seed=1)))
        assert kept == asked - 1
    async with opened(model) as engine, Chat.open(engine, tmp_path / "a.coli_kv") as chat:
        await chat.undo()
        assert (await reused(chat.send("three", sampling())))[0] == first


async def test_a_cancel_between_the_layers_of_a_decoded_token_keeps_the_answer(model):
    async with opened(model) as engine:
        watch(engine, at_layer(2, lambda batch: 30 in batch.placement.positions and first.cancel()))
        first = engine.generate(IDS[:10], sampling(60))
        answer = (await checked(engine, first, IDS[:10])).choices[0]
        assert answer.finish_reason == "cancelled"
        assert await cached(engine, [*IDS[:10], *answer.token_ids, 1]) == 31


@pytest.mark.parametrize("family", CARRIED)
async def test_a_step_that_is_given_up_leaves_no_half_written_snapshot(family):
    async with opened(tiny.safetensors(family), chunk=100) as engine:
        batches = watch(
            engine, at_layer(2, lambda batch: 120 in batch.placement.positions and first.cancel())
        )
        first = engine.generate(IDS, sampling())
        assert not (await first.result()).choices[0].token_ids
        assert rows(batches) == len(IDS)
        await check_pages(engine)
        assert await cached(engine, IDS) == 100


async def test_with_no_room_inside_a_step_chunks_end_at_snapshots(model, tmp_path):
    async with opened(model, kv_cache=kv_cache(13, model), cache_dir=tmp_path) as engine:
        batches, ids = watch(engine), prompt(370)
        await run(engine, ids)
        assert len(batches[0].ids) < len(ids)
        for length in (360, 200, 40):
            assert await cached(engine, [*ids[:length], 280]) == length
        await check_pages(engine)


async def test_snapshots_that_make_way_for_another_request_go_to_the_store_first(model, tmp_path):
    async with opened(model, kv_cache=kv_cache(6, model), cache_dir=tmp_path) as engine:
        prompts = [[256 + number, *IDS[:20]] for number in range(2)]
        results = await asyncio.gather(*(run(engine, ids, sampling(100)) for ids in prompts))
        for ids, result in zip(prompts, results, strict=True):
            ids += result.choices[0].token_ids
            for length in (21, 40, 80):
                assert await cached(engine, [*ids[:length], 287], sampling(1)) == length


async def test_a_long_prompts_snapshots_keep_to_the_share_of_idle_state():
    model = tiny.safetensors("qwen3_5_moe_text", linear_key_head_dim=128, linear_value_head_dim=128)
    async with opened(model, chunk=40) as engine:
        engine._parts.reuse._idle_pages, held = 0, []
        watch(engine, lambda _: held.append(pool(engine).slots.used))
        await run(engine, prompt(1000))
    # Its own, one inside the step, the three that it keeps, and three that are idle.
    assert len(held) > 25 and max(held) == 8


async def test_a_generation_can_be_forked_again_and_again_in_the_smallest_pool(model):
    async with opened(model, kv_cache=kv_cache(9, model)) as engine:
        generation, forks = engine.generate(IDS[:5], sampling(200)), 0
        async for event in generation:
            if isinstance(event, Token):
                with generation.fork():
                    forks += await between_steps(engine, lambda: 1)
        assert (await checked(engine, generation, IDS[:5])).usage.completion_tokens == forks == 200
