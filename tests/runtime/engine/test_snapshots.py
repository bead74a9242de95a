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
    rows,
    run,
    sampling,
    watch,
)
from tests.support import tiny
from tests.support.bare import prompt
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, EOS_ID
from woodstar.runtime import Chat, Token

pytestmark = pytest.mark.anyio

CARRIED = [family for family in tiny.FAMILIES if layout_of(tiny.safetensors(family)).carried]
IDS = prompt(150)


@pytest.fixture
def model():
    return tiny.safetensors("qwen3_5_moe_text")


@pytest.mark.parametrize("where", ["ram", "store"])
@pytest.mark.parametrize("family", CARRIED)
async def test_reuse_goes_back_to_the_nearest_snapshot(family, where, tmp_path):
    model, settings = tiny.safetensors(family), {"cache_dir": tmp_path} if where == "store" else {}

    ids = prompt(2040)

    async def check(engine):
        assert await cached(engine, [*ids, *answer, 1], sampling(1)) == 2059  # the end of a turn
        for more, reused in (
            ([*ids, *answer[:15], 280], 2048),  # an interval in an answer
            ([*ids, 280], 2040),  # the end of a prompt
            (ids, 2039),  # the same prompt again
            ([*ids[:1024], 280], 1024),  # an interval in a prompt
            ([*ids[:39], 280], 0),
            ([*ids[:39], 282], 39),  # where an earlier prompt branched
        ):
            assert await cached(engine, more, sampling(1)) == reused
        await check_pages(engine)

    async with opened(model, **settings) as engine:
        answer = (await run(engine, ids, sampling(20, n=2))).choices[1].token_ids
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
        result = await checked(engine, generation, generation.prompt)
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
        watch(engine, at_layer(0, lambda batch: 30 in batch.placement.positions and first.cancel()))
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


async def test_a_generation_can_be_forked_again_and_again_in_the_smallest_pool(model):
    async with opened(model, kv_cache=kv_cache(9, model)) as engine:
        generation, forks = engine.generate(IDS[:5], sampling(200)), 0
        async for event in generation:
            if isinstance(event, Token):
                with generation.fork():
                    forks += await between_steps(engine, lambda: 1)
        assert (await checked(engine, generation, IDS[:5])).usage.completion_tokens == forks == 200
