"""Placement changes speed, never the answer."""

import asyncio
import random

import pytest

from tests.runtime.engine.support import check_pages, checked, kv_cache, opened, sampling
from tests.support import tiny
from tests.support.bare import prompt
from woodstar.runtime import Options, plan_model

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", tiny.FAMILIES)
async def test_logits_have_the_same_bits_wherever_and_whenever_they_are_computed(family, seed):
    draw = random.Random(f"{family} {seed}")
    model = draw.choice([tiny.safetensors, tiny.quantised])(family)
    precision = draw.choice(["fast", "fast", "f32"])
    plan = plan_model(model, Options(precision=precision, threads=3))
    settings = {
        "precision": precision,
        "ram": draw.choice([plan.smallest_budget, None]),
        "expert_cache": draw.choice([plan.least_expert_cache, plan.most_expert_cache // 2, None]),
        "kv_cache": draw.choice([kv_cache(16, model, precision), None]),
        "reader": draw.choice(["mmap", "direct"]),
        "prefetch": draw.choice([True, False]),
        "io_threads": draw.choice([1, 4]),
        "threads": draw.choice([1, 2, 3]),
        "chunk": draw.choice([5, 32, 77, None]),
        "reuse": draw.choice([True, True, False]),
        "dense_cache": [1, None][seed],
    }
    common = prompt(100, seed)

    async def ask(engine, number, delay, shared, own, tokens, n):
        for _ in range(delay):
            await asyncio.sleep(0)
        ids = common[:shared] + prompt(own, 1000 + number)
        result = await checked(engine, engine.generate(ids, sampling(tokens, n=n)), ids)
        assert result.usage.completion_tokens == tokens * n

    ranges = ((0, 40), (0, 100), (1, 80), (1, 12), (1, 3))
    async with opened(model, **settings) as engine:
        await asyncio.gather(
            *(ask(engine, number, *(draw.randint(*r) for r in ranges)) for number in range(4))
        )
        await check_pages(engine)
        assert seed or engine.hooks.totals.overall().dense_bytes_read
