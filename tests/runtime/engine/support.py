"""Engines on tiny models, and a cold run with no engine, pager or pool to hold them against."""

import asyncio
import functools
import random
from collections import deque
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import replace
from operator import attrgetter
from unittest import mock

import numpy as np
from scipy.special import log_softmax

from tests.support import tiny
from tests.support.bare import Bare
from woodstar.runtime import Engine, Sampling
from woodstar.runtime.checkpoint import open_checkpoint
from woodstar.runtime.drafting.drafter import Drafter
from woodstar.runtime.loading import load
from woodstar.runtime.models import describe
from woodstar.runtime.models.architecture import describe_with_head

HOST_BYTES = 48 << 20  # the resident size that engines in the tests' own process see
DEFAULTS = {"threads": 1}  # `test_device` replaces this and `assert_same`, and runs the same tests
MOSTLY_ZERO = {0: 14.0, 1: 12.0}  # a logit bias, under which random weights say what can be guessed


def sampling(max_tokens=6, **settings):
    return Sampling(max_tokens=max_tokens, **{"seed": 0, "ignore_eos": True} | settings)


def layout_of(model=None, precision="fast"):
    """With the rows of its prediction head, if it has one."""
    checkpoint = open_checkpoint(model or tiny.safetensors())
    return (describe_with_head(checkpoint) or describe(checkpoint)).state_layout(precision)


def kv_cache(pages, model=None, precision="fast"):
    """The `kv_cache` option for that many pages, beside one sequence's carried state."""
    layout = layout_of(model, precision)
    return (pages + 4 * layout.carried_pages) * layout.page_bytes


def assert_same(logits, expected, precision):
    assert logits.tobytes() == expected.tobytes()


class Probe:
    """Stands at the seams of an engine: it sees each plan and its logits, and changes neither."""

    def __init__(self, loaded):
        self.loaded, self.logits, self.chores = loaded, {}, deque()
        self._schedule, loaded.scheduler.schedule = loaded.scheduler.schedule, self.schedule
        self._commit, loaded.scheduler.commit = loaded.scheduler.commit, self.commit

    def schedule(self):
        while self.chores:
            self.chores.popleft()()
        return self._schedule()

    def commit(self, plan, output):
        for chunk, logits in zip(plan, output.logits, strict=True):
            # What follows a rejected draft is overwritten when that position is fed again.
            rows = logits[-1 - len(chunk.drafts) :]
            for length, row in enumerate(rows, chunk.start + len(chunk.keys)):
                self.logits[chunk.request, chunk.sample, length] = row.copy()
        self._commit(plan, output)


@asynccontextmanager
async def opened(model=None, **settings):
    """An engine with a `probe`. It must hold no page when it has closed.

    Drafts depend on timings, so they are off unless a test asks for them.
    """
    model, probes = model or tiny.safetensors(), []

    def probed(*arguments):
        probes.append(Probe(load(*arguments)))
        return probes[0].loaded

    with mock.patch("woodstar.runtime.engine.load", probed):
        engine = await Engine.open(model, **{"draft": "off"} | DEFAULTS | settings)
    engine.path, engine.probe = model, probes[0]
    try:
        yield engine
    finally:
        await engine.aclose()
    assert pool(engine).used_pages == pool(engine).resident_bytes == 0


class Eager:
    """In place of a governor: all that is offered is drafted, whatever it costs."""

    def choose(self, chances, token_s):
        return min(map(len, chances))

    def observe(self, count, seconds):
        pass


class Erratic(Drafter):
    """Guesses any number of tokens. Under `MOSTLY_ZERO`, about two in three are right."""

    def __init__(self, sequence):
        self.draw = random.Random(len(sequence))

    def chances(self, most):
        return [1.0] * min(most, self.draw.choice([0, 1, 3, 7, 7]))

    def propose(self, chunk, count):
        return self.draw.choices([0, 1, 77], [16, 3, 1], k=count)


def draft_eagerly(engine, *sources):
    """From these sources, or else from the engine's own."""
    drafting = engine.drafting
    drafting.governors = dict.fromkeys(drafting.governors, Eager())
    drafting.sources = list(sources) or drafting.sources


def pool(engine):
    return engine.probe.loaded.reuse.pool


async def between_steps(engine, work):
    """Run `work` on the compute thread."""
    done = Future()

    def chore():
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    engine.probe.chores.append(chore)
    await engine.flush()  # which wakes the thread
    return await asyncio.wrap_future(done)


async def check_pages(engine):
    """Every page is accounted for, by the tree, a running sequence, a save or a caller."""
    await between_steps(engine, engine.probe.loaded.scheduler.check)


async def logits_of(engine, generation):
    """For each sample that said something, the logits that its tokens were drawn from."""
    result, start, found = await generation.result(), len(generation.prompt), {}
    for choice in filter(attrgetter("token_ids"), result.choices):
        later = [(choice.index, start + n) for n in range(1, len(choice.token_ids))]
        rows = np.stack([engine.probe.logits[generation.id, *at] for at in [(0, start), *later]])
        chosen = log_softmax(rows, axis=1)[range(len(rows)), choice.token_ids]
        np.testing.assert_allclose(choice.logprobs, chosen, atol=1e-5)
        found[choice.index] = rows
    return found


def watch(engine, before=lambda batch: batch):
    """The list of batches that the model is given from now on."""
    batches, model = [], engine.probe.loaded.model

    def forward(batch):
        batches.append(batch)
        return type(model).forward(model, before(batch) or batch)

    model.forward, model.replay = forward, lambda batch: None  # which would go round `forward`
    return batches


def rows(batches):
    return sum(len(batch.ids) for batch in batches)


def at_layer(layer, action):
    """For `watch`: run `action` before that layer of each step, played or not."""

    def before(batch):
        def between_layers(reached):
            if reached == layer:
                action(batch)
            batch.between_layers(reached)

        return replace(batch, between_layers=between_layers, bell=None)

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
    for index, logits in (await logits_of(engine, generation)).items():
        fed, precision = [*ids, *result.choices[index].token_ids[:-1]], engine.options.precision
        cold = functools.partial(cold_logits, engine.path, fed, precision, embeddings)
        assert_same(logits, (await between_steps(engine, cold))[len(ids) - 1 :], precision)
    return result


async def run(engine, ids, settings=None, **extras):
    generation = engine.generate(ids, settings or sampling(), **extras)
    return await checked(engine, generation, ids, extras.get("embeddings"))


async def cached(engine, ids, settings=None, **extras):
    return (await run(engine, ids, settings, **extras)).usage.cached_tokens
