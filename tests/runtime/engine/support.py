"""Engines on tiny models, and a cold run with no engine, pager or pool to hold them against."""

import functools
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np

from tests.support import tiny
from tests.support.bare import Bare
from woodstar.runtime import Engine, Sampling
from woodstar.runtime.checkpoint import open_checkpoint
from woodstar.runtime.models import describe

HOST_BYTES = 48 << 20  # the resident size that engines in the tests' own process see
DEFAULTS = {"threads": 1}  # `test_device` replaces this and `assert_same`, and runs the same tests


def sampling(max_tokens=6, **settings):
    return Sampling(max_tokens=max_tokens, **{"seed": 0, "ignore_eos": True} | settings)


def layout_of(model=None, precision="fast"):
    return describe(open_checkpoint(model or tiny.safetensors())).state_layout(precision)


def kv_cache(pages, model=None, precision="fast"):
    """The `kv_cache` option for that many pages, beside one sequence's carried state."""
    layout = layout_of(model, precision)
    return (pages + 4 * layout.carried_pages) * layout.page_bytes


def assert_same(logits, expected, precision):
    assert logits.tobytes() == expected.tobytes()


@asynccontextmanager
async def opened(model=None, **settings):
    """An engine that must hold no page when it has closed."""
    model = model or tiny.safetensors()
    async with Engine.open(model, **DEFAULTS | settings) as engine:
        engine.path = model
        yield engine
    assert pool(engine).used_pages == 0


def pool(engine):
    return engine._parts.reuse.pool


async def between_steps(engine, work):
    return await engine._worker.run(work)


async def check_pages(engine):
    """Every page is accounted for, by the cache, a running sample or a caller's branch."""
    reuse, scheduler = engine._parts.reuse, engine._parts.scheduler

    def check():
        reuse.flusher()()
        reuse.cache.check([*scheduler.running.values(), *(b.state for b in reuse.branches)])

    await between_steps(engine, check)


def watch(engine, before=lambda batch: batch):
    """The list of batches that the model is given from now on."""
    batches, model = [], engine._parts.model

    def forward(batch):
        batches.append(batch)
        return type(model).forward(model, before(batch) or batch)

    model.forward = forward
    return batches


def rows(batches):
    return sum(len(batch.ids) for batch in batches)


def at_layer(layer, action):
    """For `watch`: run `action` before that layer of each step."""

    def before(batch):
        reached = iter(range(1000))

        def checkpoint():
            if next(reached) == layer:
                action(batch)
            batch.checkpoint()

        return replace(batch, checkpoint=checkpoint)

    return before


@functools.lru_cache(4)
def _bare(path, precision):
    return Bare(path, "cpu", precision, length=4096)


def cold_logits(path, ids, precision="fast", embeddings=None):
    bare = _bare(path, precision)
    return bare.step([(0, 0, ids)], embeddings=embeddings or {})


async def checked(engine, generation, ids, embeddings=None):
    """The result, once the logits behind each of its tokens have the bits of a cold run's."""
    result = await generation.result()
    for sample, choice in zip(generation._request.samples, result.choices, strict=True):
        if choice.token_ids:
            fed = [*ids, *choice.token_ids[:-1]]
            cold = functools.partial(
                cold_logits, engine.path, fed, engine.options.precision, embeddings
            )
            expected = (await between_steps(engine, cold))[len(ids) - 1 :]
            assert_same(np.stack(sample.logits), expected, engine.options.precision)
    return result


async def run(engine, ids, settings=None, **extras):
    generation = engine.generate(ids, settings or sampling(), **extras)
    return await checked(engine, generation, ids, extras.get("embeddings"))


async def cached(engine, ids, settings=None, **extras):
    return (await run(engine, ids, settings, **extras)).usage.cached_tokens
