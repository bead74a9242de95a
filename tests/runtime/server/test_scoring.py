import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import anyio
import numpy as np
import pytest
from scipy.special import log_softmax

from tests.runtime.server.support import CHAT, COMPLETIONS, HELLO, Gate, events, prompt_of, saying
from tests.support import tiny
from tests.support.bare import Bare
from tests.support.server import running, until
from woodstar.runtime.events import Score
from woodstar.runtime.server.scoring import Scorer, unpacked

AS_THE_HARNESS = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}


def question(seed):
    """Four prompts: 200 tokens in common, then 1 to 4 of their own."""
    start = [seed, *random.Random(seed).choices(range(256), k=199)]
    return [[*start, *[choice] * choice] for choice in range(1, 5)]


def score(server, prompt, **more):
    response = server.http.post(COMPLETIONS, json={"prompt": prompt, **AS_THE_HARNESS, **more})
    assert response.status_code == 200, response.text
    return response.json()


def logprobs(*answers):
    return [choice["logprobs"] for answer in answers for choice in answer["choices"]]


def computed(*answers):
    usages = [answer["usage"] for answer in answers]
    return sum(u["prompt_tokens"] - u["prompt_tokens_details"]["cached_tokens"] for u in usages)


@pytest.fixture(scope="module")
def cold():
    with running(tiny.safetensors(), {"reuse": False}) as server:
        yield server


def test_scores_are_the_models(server):
    ids = list(b"Score me")
    (scored,) = logprobs(score(server, ids, max_tokens=0))
    expected = log_softmax(Bare(tiny.safetensors(), "cpu").logits(ids)[:-1], axis=1)
    own, best = expected[np.arange(7), ids[1:]], expected.max(axis=1)
    assert scored["token_logprobs"][1:] == pytest.approx(own, abs=0.02)
    assert [max(top.values()) for top in scored["top_logprobs"][1:]] == pytest.approx(
        best, abs=0.02
    )
    assert (scored["tokens"], scored["text_offset"]) == (list("Score me"), list(range(8)))


@pytest.mark.parametrize("how", ["one request", "consecutive", "concurrent"])
def test_choices_compute_their_question_once_and_score_as_without_reuse(server, cold, how):
    prompts = question(len(how) + ord(how[3]))
    if how == "one request":
        answers = [score(server, prompts)]
    elif how == "consecutive":
        answers = [score(server, prompt) for prompt in prompts]
    else:
        with ThreadPoolExecutor(4) as pool, Gate(server) as gate:
            waiting = pool.map(partial(score, server), prompts)
            until(lambda: sum(r["state"] != "done" for r in server.requests()[:4]) == 4)
            gate.open()
            answers = list(waiting)
    alone = [score(cold, prompt) for prompt in prompts]
    assert logprobs(*answers) == logprobs(*alone)
    assert (computed(*answers), computed(*alone)) == (200 + 10 + 3, 4 * 200 + 10)
    assert cold.service.scorer.held_bytes == 0 < server.service.scorer.held_bytes


def test_a_choice_is_scored_when_the_client_of_its_prefix_leaves(server, cold):
    first, second, *_ = question(9)
    with ThreadPoolExecutor(1) as pool, Gate(server) as gate:
        with server.send(COMPLETIONS, {"prompt": first, **AS_THE_HARNESS}):
            gate.reached.wait()
            waiting = pool.submit(score, server, second)
            until(lambda: server.requests()[0]["prompt_tokens"] == len(second))
        gate.open()
        assert logprobs(waiting.result()) == logprobs(score(cold, second))


def test_a_stop_token_is_the_one_token_that_follows_an_echo(server):
    with saying(server, ""):
        (scored,) = logprobs(score(server, [1, 2, 3], max_tokens=2))
    assert scored["tokens"][3:] == ["<|end|>"]


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_a_stream_of_several_prompts_joins_to_the_whole_answer(server, max_tokens):
    prompts = ["naïve 北京", "x", "naïve 北"]
    more = {"n": 2, "seed": 1, "temperature": 1, "max_tokens": max_tokens, "ignore_eos": True}
    whole = score(server, prompts, **more)
    body = {"prompt": prompts, **AS_THE_HARNESS, **more, "stream": True}
    chunks = [frame["choices"][0] for frame in events(server.http.post(COMPLETIONS, json=body))]
    assert len(whole["choices"]) == 6 and whole["usage"]["completion_tokens"] == 6 * max_tokens
    for choice in whole["choices"]:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        assert choice["text"].startswith(prompts[choice["index"] // 2])
        assert own[-1]["finish_reason"] == choice["finish_reason"] == "length"
        for column, values in choice["logprobs"].items():
            assert [value for chunk in own for value in chunk["logprobs"][column]] == values


def test_more_prompts_than_run_at_once_are_answered_in_order(server):
    prompts = [f"{number} bottles" for number in range(70)]
    choices = score(server, prompts, logprobs=None, max_tokens=0)["choices"]
    assert [choice["text"] for choice in choices] == prompts


def test_the_cache_gives_right_scores_within_its_size_whatever_fails():
    rng, scorer, asked, done = random.Random(0), Scorer(20_000), [], []

    def truth(ids, top, start=1):
        values = (-sum(ids[: at + 1]) - at / 100 for at in range(start, len(ids)))
        return [Score(0, value, ((top, value),) * top) for value in values]

    async def one(ids, top):
        async def compute(some, start):
            for _ in range(rng.randrange(4)):
                await anyio.lowlevel.checkpoint()
            if rng.random() < 0.2:
                raise EOFError
            asked.append(len(some) - start)
            return truth(some, top, start)

        with suppress(EOFError):
            scores = await scorer.score(ids, top, compute)
            assert list(unpacked(scores)) == [(s.logprob, s.top) for s in truth(ids, top)]
            done.append(len(scores))
        assert scorer.held_bytes <= 20_000

    async def rounds():
        for _ in range(100):
            async with anyio.create_task_group() as group:
                for _ in range(6):
                    ids = rng.choices([1, 257, 2], [10, 1, 1], k=rng.randint(1, 12))
                    group.start_soon(one, ids, rng.randrange(2))

    anyio.run(rounds)
    assert len(done) > 400 and sum(asked) < 0.7 * sum(done)


def test_tokenize_and_detokenize_speak_both_dialects(server):
    post, tokenizer = server.http.post, server.service.engine.tokenizer
    text = "to 北京<|end|>"
    ids = tokenizer.encode(text, special=True)
    assert (
        post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()["tokens"]
        == ids
    )
    assert post("/tokenize", json={"content": text}).json()["count"] == len(ids)
    plain = post("/tokenize", json={"content": text, "parse_special": False}).json()["tokens"]
    assert len(plain) > len(ids)
    assert post("/detokenize", json={"tokens": ids}).json() == {"prompt": text, "content": text}
    chat = {"messages": HELLO, "max_tokens": 1}
    assert post("/tokenize", json=chat).json()["tokens"] == prompt_of(
        server, lambda: post(CHAT, json=chat)
    )
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|end|>"
    for tokens in [10**6], [-1], ["a"], "a":
        assert post("/detokenize", json={"tokens": tokens}).status_code == 400
