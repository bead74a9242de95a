import asyncio
import errno
import json
import shutil
import threading
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.pager.queues import unreadable
from tests.runtime.engine.support import (
    at_layer,
    between_steps,
    check_pages,
    checked,
    cold_logits,
    opened,
    rows,
    run,
    sampling,
    watch,
)
from tests.support import tiny, tiny_tokenizer
from tests.support.bare import prompt
from woodstar.runtime import (
    Chat,
    ContextFull,
    Engine,
    Finished,
    Prefilled,
    Result,
    Sampling,
    Started,
    Token,
)
from woodstar.runtime.compute import PROGRESS_INTERVAL_S, Stop
from woodstar.runtime.models.compiled import Replay
from woodstar.runtime.scheduling.messages import BACKLOG
from woodstar.traces import events
from woodstar.traces.errors import WoodstarError

pytestmark = pytest.mark.anyio


class Script:
    """A constraint that spells out its ids."""

    def __init__(self, *ids):
        self.ids = list(ids)

    def mask(self):
        return np.arange(self.ids[0] + 1) == self.ids[0]

    def advance(self, token):
        assert token == self.ids.pop(0)


def saying(text, *more):
    return lambda: Script(*text.encode(), *more)


async def test_events_come_in_order_and_add_up_to_the_result():
    async with opened(chunk=16) as engine:
        seen = [event async for event in engine.generate(prompt(40), sampling(5))]
    seen = [e for e in seen if not isinstance(e, Prefilled) or e.done in (16, 32, 40)]  # estimates
    assert list(map(type, seen)) == [Started, *[Prefilled] * 3, *[Token] * 5, Finished, Result]
    assert [event.done for event in seen[1:4]] == [16, 32, 40]
    (choice,) = seen[-1].choices
    assert choice.token_ids == [token.id for token in seen[4:9]]
    assert choice.text == "".join(token.text for token in seen[4:9])
    assert choice.text == engine.tokenizer.decode(choice.token_ids)
    usage = {"prompt_tokens": 40, "cached_tokens": 0, "completion_tokens": 5}
    assert json.loads(json.dumps(asdict(seen[-1])))["usage"] == usage


async def test_an_answer_ends_at_a_stop_token_or_string_and_characters_stay_whole():
    eos = tiny_tokenizer.EOS_ID
    async with opened() as engine:

        async def answer(constraint, **settings):
            generation = engine.generate("hi", Sampling(**settings), constraint=constraint)
            pieces = [event.text async for event in generation if isinstance(event, Token)]
            (choice,) = (await generation.result()).choices
            return pieces, choice.finish_reason, choice.stop

        assert await answer(saying("é!", eos)) == (["", "é", "!", ""], "stop", None)
        assert await answer(saying("a<b<c"), stop="<c") == (["a", "", "<b", "", ""], "stop", "<c")
        assert await answer(saying("a<"), stop="<c", max_tokens=2) == (["a", "<"], "length", None)
        past_eos = await answer(saying("", eos, 65), ignore_eos=True, max_tokens=2)
        assert past_eos == (["<|end|>", "A"], "length", None)


async def test_the_checkpoints_sampling_defaults_apply_unless_overridden(tmp_path):
    model = shutil.copytree(tiny.safetensors(), tmp_path / "model")
    (model / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    async with opened(model) as engine:
        default, greedy, free = [
            (await run(engine, prompt(9), sampling(12, **settings))).choices[0].token_ids
            for settings in ({}, {"temperature": 0}, {"top_k": 0})
        ]
    assert default == greedy != free


async def test_an_answer_is_as_long_as_fits_and_a_prompt_is_never_cut():
    async with opened(context=48) as engine:
        for limit in (None, 1000):
            result = await run(engine, prompt(40), sampling(limit))
            assert (result.usage.completion_tokens, result.choices[0].finish_reason) == (
                8,
                "length",
            )
        with pytest.raises(ContextFull, match=r"50 tokens.* 48"):
            engine.generate(prompt(50))


async def test_bad_input_is_refused_before_it_is_queued():
    async with opened() as engine:
        for cause, arguments in (
            ("empty", {"prompt": []}),
            ("288", {"prompt": [1, 288]}),
            ("-1", {"prompt": [-1]}),
            ("1.5", {"prompt": [1.5]}),
            ("999", {"prompt": [1], "sampling": Sampling(logit_bias={999: 1})}),
            ("outside the prompt", {"prompt": [1], "embeddings": {1: np.zeros(64)}}),
            ("outside the prompt", {"prompt": [1], "embeddings": {0.5: np.zeros(64)}}),
            ("64 finite", {"prompt": [1], "embeddings": {0: np.zeros(63)}}),
            ("64 finite", {"prompt": [1], "embeddings": {0: np.full(64, np.nan)}}),
            ("64 finite", {"prompt": [1], "embeddings": {0: "words"}}),
        ):
            with pytest.raises(WoodstarError, match=cause):
                engine.generate(**arguments)
        assert engine.queued == 0
        assert engine.encode(iter([1, 2, 3])) == [1, 2, 3]
        async with opened() as other:
            with await other.prefill([1]) as prefix, pytest.raises(WoodstarError, match="another"):
                engine.generate([1], after=prefix)
    with pytest.raises(WoodstarError, match="closed"):
        engine.generate([1])
    with pytest.raises(WoodstarError, match="no option named 'thraeds'; did you mean 'threads'"):
        async with Engine.open(tiny.safetensors(), thraeds=1):
            pass


async def test_a_reader_who_lags_pauses_only_their_own_request():
    async with opened() as engine:
        slow = engine.generate(prompt(5), sampling(3 * BACKLOG))
        await run(engine, prompt(5, seed=1), sampling(2 * BACKLOG))
        assert max(at for id, _, at in engine.probe.logits if id == slow.id) <= 5 + BACKLOG
        assert (await checked(engine, slow, prompt(5))).usage.completion_tokens == 3 * BACKLOG


@pytest.mark.parametrize("family", ["granitemoe", "kimi_linear"])
async def test_a_cancel_is_seen_between_layers_and_finished_chunks_survive(family):
    async with opened(tiny.safetensors(family), chunk=50) as engine:

        def cancel(batch):
            if 120 in batch.placement.positions:
                long.cancel()

        watch(engine, at_layer(1, cancel))
        neighbour = engine.generate(prompt(50, seed=1), sampling(20))
        long = engine.generate(prompt(300), sampling())
        assert (await long.result()).choices[0].finish_reason == "cancelled"
        await checked(engine, neighbour, prompt(50, seed=1))
        watch(engine)
        assert (await run(engine, prompt(300))).usage.cached_tokens == 100
        await check_pages(engine)


async def test_a_played_step_returns_to_python_only_for_a_cancel_or_a_stop(monkeypatch):
    async with opened(draft="off") as engine:
        monkeypatch.setattr("woodstar.runtime.backends.cpu.tape.UNHEEDING_S", 3600)
        heard = []

        def listening(batch):
            position = batch.placement.positions.item(0)

            def between_layers(layer):
                heard.append(position)
                batch.between_layers(layer)

            if position == 15:
                interrupt()
            return replace(batch, between_layers=between_layers)

        watch(engine, listening)
        for seed in 0, 1:
            heard.clear()
            generation = engine.generate(prompt(10, seed), sampling(20))
            interrupt = partial(engine._client.thread.post, Stop()) if seed else generation.cancel
            assert (await generation.result()).choices[0].finish_reason == "cancelled"
            assert [position for position in heard if position > 12] == [15]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("family", ["granitemoe", "qwen4_exp_text"])
async def test_a_replayed_step_may_be_cancelled_or_fail(family, fails, monkeypatch):
    monkeypatch.setattr("woodstar.runtime.scheduling.streak.LONGEST_S", 3600)
    suits, ids = Replay.suits, prompt(10)

    def interrupting(replay):
        if replay.positions[0] == 20 and not generation.mailbox.ended:
            if fails:
                replay.ids[0] = 10**6
            else:
                generation.cancel()
        return suits(replay)

    async with opened(tiny.safetensors(family)) as engine:
        monkeypatch.setattr(Replay, "suits", interrupting)
        generation = engine.generate(ids, sampling(20))
        if fails:
            with pytest.raises(IndexError, match="outside its table"):
                await generation.result()
        else:
            assert (await generation.result()).choices[0].finish_reason == "cancelled"
        await checked(engine, engine.generate(ids, sampling(20)), ids)


async def test_a_client_that_keeps_timing_out_within_a_chunk_gets_further_each_time():
    async with opened() as engine:
        cached = []
        for _ in range(4):
            generation = engine.generate(prompt(1000), sampling(1))
            batches = watch(engine, at_layer(1, lambda _: time_out()))

            def time_out(batches=batches, generation=generation):
                if rows(batches) > 300:
                    generation.cancel()

            result = await generation.result()
            cached.append(result.usage.cached_tokens)
    assert cached == [0, 0, 250, 250 + 4 * 64]


async def test_a_long_chunk_reports_progress_while_it_runs():
    heard = threading.Event()
    async with opened() as engine:

        def slow(batch):
            batch = at_layer(1, lambda _: time.sleep(PROGRESS_INTERVAL_S))(batch)
            return at_layer(2, lambda _: heard.wait())(batch)

        watch(engine, slow)
        done = []
        async for event in engine.generate(prompt(300), sampling(1)):
            if isinstance(event, Prefilled):
                done.append(event.done)
                if event.done:
                    heard.set()
    assert 100 in done and done == sorted(done) and done[-1] == 300


async def test_a_request_cancelled_in_the_queue_never_runs():
    async with opened() as engine:
        batches = watch(engine)
        generation = engine.generate(prompt(9))
        assert engine.queued == 1
        await generation.aclose()
        assert (engine.queued, engine.running, batches) == (0, 0, [])


async def test_leaving_the_loop_or_cancelling_the_task_cancels_the_request():
    async with opened() as engine:
        async for event in engine.generate(prompt(9), sampling(None)):
            if isinstance(event, Token):
                break
        kept = engine.generate(prompt(9), sampling(None))
        task = asyncio.create_task(kept.result())
        await asyncio.sleep(0)
        task.cancel()
        await run(engine, prompt(3), sampling(2))
        assert engine.running == 0
        assert (await kept.result()).choices[0].finish_reason == "cancelled"


async def test_a_failed_request_leaves_the_engine_serving():
    def fail(batch):
        if 40 in batch.placement.positions:
            raise WoodstarError("cannot read")

    async with opened(chunk=32) as engine:
        watch(engine, at_layer(2, fail))
        with pytest.raises(WoodstarError, match="cannot read"):
            await engine.generate(prompt(60)).result()
        watch(engine)
        broken = engine.generate(prompt(60), sampling(n=2), constraint=saying("ab"))
        assert (await run(engine, prompt(60))).usage.cached_tokens == 32
        with pytest.raises(IndexError):
            await broken.result()
        await check_pages(engine)


@pytest.mark.parametrize("failing", ["read", "resize"])
async def test_a_fault_of_the_disk_fails_one_request_and_loses_no_state(failing):
    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    async with opened(expert_cache="200KiB", chunk=200) as engine:
        await run(engine, prompt(50), sampling(1))
        with pytest.MonkeyPatch.context() as patch, ExitStack() as faults:
            if failing == "read":
                reads = engine.probe.loaded.pager._reads
                faults.enter_context(unreadable(reads, reads._files[0].path))
            else:
                patch.setattr(engine.probe.loaded.memory, "prepare", fail)  # when idle too
            with pytest.raises((WoodstarError, OSError), match=r"Input/output|byte \d+: Bad"):
                await engine.generate(prompt(300), sampling()).result()
            await engine.flush()
        assert (await run(engine, prompt(300))).usage.cached_tokens >= 50
        await check_pages(engine)


async def test_a_users_policy_runs_in_compiled_steps_and_its_fault_is_named(tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Mine:\n"
        "    def __init__(self, *_): self.steps = 0\n"
        "    def observe(self, layer, routes):\n"
        "        self.steps += layer == 0\n"
        "        if self.steps == 10: raise LookupError('the tenth')\n"
        "    def worth(self, keys): return keys\n"
    )
    model, answer = tiny.safetensors(), sampling(max_tokens=20)
    async with opened(model) as engine:
        expected = await engine.generate(prompt(30), answer).result()
    async with opened(model, expert_cache="200KiB", policy=f"{tmp_path}/mine.py:Mine") as engine:
        with pytest.raises(WoodstarError, match=r"Mine raised LookupError\('the tenth"):
            await engine.generate(prompt(30), answer).result()
        assert (await engine.generate(prompt(30), answer).result()).text == expected.text != ""


async def test_a_model_replaced_while_in_use_never_mixes_its_weights_or_its_state(tmp_path):
    model = shutil.copytree(tiny.safetensors(), tmp_path / "model")
    other = shutil.copy(tiny.safetensors(seed=1) / "model.safetensors", tmp_path / "other")
    async with opened(model, expert_cache="200KiB", cache_dir=tmp_path / "store") as engine:
        engine.path = tiny.safetensors()
        other.replace(model / "model.safetensors")
        await run(engine, prompt(50))
        async with Chat.open(engine, tmp_path / "chat.coli_kv") as chat:
            await chat.send("one", sampling()).result()
    async with opened(model, cache_dir=tmp_path / "store") as engine:
        assert (await run(engine, prompt(50))).usage.cached_tokens == 0
        with pytest.raises(WoodstarError, match="left untouched"):
            await Chat.open(engine, tmp_path / "chat.coli_kv")


async def test_closing_cancels_what_runs_and_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(KeyError):  # as itself, and not in a group
        async with opened() as engine:
            generation = engine.generate(prompt(9), sampling(None))
            await anext(generation)
            raise KeyError
    assert (await generation.result()).choices[0].finish_reason == "cancelled"
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


async def test_teacher_forced_logits_come_in_blocks_and_leave_state_to_reuse():
    ids = prompt(150)
    async with opened(chunk=64) as engine:
        await run(engine, ids[:100])
        blocks = [block async for block in engine.logits(ids)]
        assert (await run(engine, [*ids, 1])).usage.cached_tokens == 150
    assert list(map(len, blocks)) == [64, 64, 22]
    assert np.concatenate(blocks).tobytes() == cold_logits(engine.path, ids).tobytes()


@pytest.mark.parametrize("family", ["granitemoe", "kimi_linear"])
async def test_a_prompts_scores_are_a_cold_runs_and_what_precedes_them_is_reused(family):
    ids = prompt(150)
    async with opened(tiny.safetensors(family), chunk=64) as engine:
        expected = log_softmax(
            await between_steps(engine, lambda: cold_logits(engine.path, ids)), 1
        )
        for first, reused in ((1, 0), (129, 128), (150, 149)):
            result = await run(engine, ids, sampling(2, top_logprobs=2), score_from=first)
            assert result.usage.cached_tokens == reused
            assert [score.id for score in result.prompt_scores] == ids[first:]
            for row, score in zip(expected[first - 1 :], result.prompt_scores, strict=False):
                assert score.logprob == pytest.approx(row[score.id], abs=1e-5)
                assert [id for id, _ in score.top] == list(np.argsort(-row)[:2])
        with pytest.raises(WoodstarError, match="from 1 to 150"):
            engine.generate(ids, score_from=0)


async def test_a_sample_ends_when_its_own_condition_says_so():
    def at_second_b():
        said = []
        return lambda text: said.append(text) or said.count("b") == 2

    async with opened() as engine:
        settings = {"constraint": saying("ababab"), "stop_when": at_second_b}
        result = await engine.generate("hi", Sampling(n=2), **settings).result()
    assert [(each.text, each.finish_reason) for each in result.choices] == [("abab", "stop")] * 2


async def test_the_torch_backend_gives_the_same_greedy_answer():
    pytest.importorskip("torch")
    answers = []
    for backend in ("cpu", "torch"):
        async with opened(backend=backend, precision="f32", chunk=16) as engine:
            result = await engine.generate(prompt(40), sampling(temperature=0, n=2)).result()
            answers += [choice.token_ids for choice in result.choices]
    assert answers == answers[:1] * 4


async def test_emptying_the_expert_cache_makes_the_next_request_read_again():
    async with opened(prefetch=False, reuse=False) as engine:
        first, warm = [(await run(engine, prompt(40))).io.expert_misses for _ in range(2)]
        await engine.empty_expert_cache()
        assert warm == 0 < first - 1 <= (await run(engine, prompt(40))).io.expert_misses


async def test_every_read_belongs_to_a_request_and_hooks_and_the_trace_hear_of_it(tmp_path):
    heard = []
    async with opened(expert_cache="200KiB", prefetch=False, trace=tmp_path / "t") as engine:
        engine.hooks.subscribe(heard.append, events.RequestStart, events.RequestEnd, events.Read)
        batches = watch(engine)
        results = await asyncio.gather(*(run(engine, prompt(20, seed)) for seed in range(3)))
    reads = [event for event in heard if isinstance(event, events.Read)]
    assert sum(r.io.expert_bytes_read for r in results) == sum(e.length for e in reads) > 0
    assert len(heard) - len(reads) == 6
    assert engine.hooks.totals.overall().tokens == rows(batches) == 3 * 25
    assert (tmp_path / "t").stat().st_size > 1000
