"""Drafts change the number of steps, and nothing that a caller sees."""

import asyncio
from dataclasses import replace

import pytest

from tests.runtime.engine.support import (
    MOSTLY_ZERO,
    Erratic,
    cached,
    check_pages,
    draft_eagerly,
    kv_cache,
    opened,
    run,
    sampling,
    watch,
)
from tests.support import tiny
from tests.support.bare import prompt
from woodstar.runtime import Token
from woodstar.runtime.drafting.forced import Forced
from woodstar.runtime.scheduling import planner
from woodstar.traces.file import Trace
from woodstar.traces.totals import Totals

pytestmark = pytest.mark.anyio

IDS = prompt(20)
GUESSABLE = sampling(60, logit_bias=MOSTLY_ZERO)
SCHEMA = {
    "type": "object",
    "properties": {"temperature": {"type": "boolean"}, "description": {"enum": ["a", "b"]}},
    "required": ["temperature", "description"],
    "additionalProperties": False,
}


async def heard(generation):
    tokens = [event async for event in generation if isinstance(event, Token)]
    return sorted(tokens, key=lambda token: token.index), (await generation.result()).choices


async def test_every_kind_of_request_gets_the_same_tokens_text_and_logprobs():
    async with opened() as plain, opened(draft="auto") as drafting:
        draft_eagerly(drafting, Erratic)
        for engine in (plain, drafting):
            text = (await engine.generate(IDS, replace(GUESSABLE, seed=3)).result()).text
        stop_token = {min(plain.tokenizer.stop_ids): 13.0}
        for seed, changes in enumerate(
            [
                {"temperature": 0},
                {"top_logprobs": 5, "top_p": 0.95, "temperature": 1.3},
                {"frequency_penalty": 0.1, "repetition_penalty": 1.1, "penalty_window": 9},
                {"stop": [text[len(text) // 2 :][:12]]},
                {"ignore_eos": False, "logit_bias": MOSTLY_ZERO | stop_token},
                {"n": 3},
                *({"max_tokens": most} for most in range(10)),
            ]
        ):
            settings = replace(GUESSABLE, seed=seed, **changes)
            expected = await heard(plain.generate(IDS, settings))
            assert await heard(drafting.generate(IDS, settings)) == expected
            assert (expected[1][0].finish_reason == "stop") == (seed in (3, 4))
        counts = drafting.hooks.totals.by_phase["decode"]
        assert 100 < counts.accepted_tokens < counts.drafted_tokens
        assert counts.tokens == plain.hooks.totals.by_phase["decode"].tokens


async def test_what_a_grammar_forces_is_drafted():
    messages, settings = [{"role": "user", "content": "Hi"}], sampling(200, ignore_eos=False)
    async with opened() as plain, opened(draft="auto") as drafting:
        draft_eagerly(drafting, Forced)
        without, result = [
            await each.generate(messages, settings, schema=SCHEMA).result()
            for each in (plain, drafting)
        ]
    assert result.choices == without.choices
    assert result.drafts.accepted_tokens >= len("temperaturedescription") // 2


async def test_a_constraint_that_fails_to_draft_ends_only_its_own_request():
    class Faulty(list):
        mask, advance = staticmethod(lambda: None), list.append

        def forced(self):
            return [] if len(self) < 5 else {}["a slip"]

    async with opened(draft="auto") as engine:
        engine.drafting.sources[:] = [Forced]
        with pytest.raises(KeyError, match="a slip"):
            await engine.generate(IDS[:3], sampling(20), constraint=Faulty).result()
        await run(engine, IDS, sampling())


async def test_a_repeating_answer_takes_few_steps_and_is_counted_in_the_trace(tmp_path):
    async with opened(draft="auto", trace=tmp_path / "trace") as engine:
        draft_eagerly(engine)
        batches = watch(engine)
        result = await run(engine, IDS, replace(GUESSABLE, temperature=0))
    assert len(batches) < 15
    assert result.drafts.accepted_tokens == 60 - len(batches)
    totals = Totals()
    for batch in Trace(tmp_path / "trace").batches():
        totals.add(batch)
    counts = totals.overall()
    assert (counts.drafted_tokens, counts.accepted_tokens) == (
        result.drafts.drafted_tokens,
        result.drafts.accepted_tokens,
    )


async def test_the_governor_drafts_unaided():
    async with opened(draft="auto") as engine:
        result = await run(engine, IDS, replace(GUESSABLE, temperature=0))
    assert result.drafts.accepted_tokens


async def test_drafts_pass_over_no_snapshot(monkeypatch):
    monkeypatch.setattr(planner, "SNAPSHOT_INTERVAL", 25)
    async with opened(tiny.safetensors("qwen3_5_moe_text"), draft="auto") as engine:
        draft_eagerly(engine)
        said = (await run(engine, IDS, replace(GUESSABLE, temperature=0))).choices[0].token_ids
        assert await cached(engine, [*IDS, *said[:33], 9]) == 50


async def test_drafts_fill_the_context_and_a_tight_pool_and_take_no_page_from_others():
    async with opened(draft="auto", kv_cache=kv_cache(5)) as engine:
        draft_eagerly(engine, Erratic)
        settings = replace(GUESSABLE, max_tokens=None)
        results = await asyncio.gather(*(run(engine, prompt(20, n), settings) for n in range(3)))
        await check_pages(engine)
    assert {r.usage.completion_tokens for r in results} == {engine.plan.context - 20}


async def test_a_failure_to_accept_fails_that_request_and_spoils_no_state():
    async with opened(tiny.safetensors("qwen3_5_moe_text"), draft="auto") as engine:
        draft_eagerly(engine, Erratic)
        model = engine.probe.loaded.model

        def accept_and_fail(*arguments):
            type(model).accept(model, *arguments)
            if arguments[-1]:
                raise MemoryError

        model.accept = accept_and_fail
        with pytest.raises(MemoryError):
            await run(engine, IDS, GUESSABLE)
        del model.accept
        await run(engine, [*IDS, *[0] * 30], GUESSABLE)
