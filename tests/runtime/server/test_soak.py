"""Ten minutes of impatient clients on loopback, against the smallest budget that is accepted."""

import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.runtime.server.support import ANTHROPIC_TOOLS, CITY, TOOLS
from tests.support import command, tiny
from tests.support.server import Client, spawned, until

pytestmark = pytest.mark.real

CLIENTS, SECONDS, STAGES = 16, 600, 10
LEAK_BYTES = 8 << 20  # from the third minute to the last


def some_request(rng, transcript):
    words = "".join(rng.choices("abcdefgh 北\n", k=rng.choice([5, 50, 300])))
    if sum(len(message["content"].encode()) for message in transcript) > 900:
        transcript.clear()
    transcript += [{"role": "assistant", "content": "So."}] * bool(transcript)
    transcript.append({"role": "user", "content": words})
    chat = {"messages": transcript, "max_tokens": rng.randint(1, 60)}
    schema = {"type": "json_schema", "json_schema": {"schema": CITY}}
    path, body = rng.choice(
        [
            ("chat/completions", chat),
            ("chat/completions", chat | {"n": 4, "top_logprobs": 5}),
            ("chat/completions", chat | {"tools": TOOLS, "tool_choice": "required"}),
            ("chat/completions", chat | {"response_format": schema}),
            ("messages", chat | {"tools": ANTHROPIC_TOOLS}),
            ("responses", {"input": transcript, "max_output_tokens": 30}),
            ("completions", {"prompt": words * rng.choice([1, 10]), "max_tokens": 30}),
        ]
    )
    return f"/v1/{path}", body | {"stream": rng.random() < 0.6}


def pester(client, seed, deadline):
    rng, transcript, outcomes = random.Random(seed), [], Counter()
    while time.monotonic() < deadline:
        path, body = some_request(rng, transcript)
        if rng.random() < 0.3:
            with client.send(path, body | {"ignore_eos": True}):
                time.sleep(rng.choice([0, 0.01, 0.3, 2]) * rng.random())
            outcomes["left"] += 1
            continue
        response = client.http.post(path, json=body)
        outcomes[response.status_code] += 1
        if response.status_code == 400:
            assert "prompt is too long" in response.text
        elif body["stream"]:
            assert re.search(
                r"\[DONE\]|message_stop|response\.(completed|incomplete)", response.text
            )
        else:
            assert "usage" in json.loads(response.text)
    client.http.close()
    return outcomes


@pytest.mark.timeout(SECONDS + 900)
def test_no_failure_no_leak_and_the_budget_holds(tmp_path):
    flags = [tiny.safetensors(), "--threads", 1, "--context", 2048]
    flags += ["--cache-dir", tmp_path, "--cache-size", "50MiB"]
    refused = command.finish(command.start("serve", *flags, "--port", 0, "--ram", "1MiB"))
    budget = re.search(r"at least (\d+MiB)", refused.error)[1]
    # The budget's rounding alone would hold all of a tiny model, so both caches are capped.
    flags += ["--ram", budget, "--expert-cache", "300KiB", "--kv-cache", "2MiB"]

    with spawned(*flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        process, outcomes, resting = psutil.Process(server.process.pid), Counter(), []
        reference = server.chat("Hello", logprobs=True).choices
        for stage in range(STAGES):
            deadline = time.monotonic() + SECONDS / STAGES
            seeds = range(stage * CLIENTS, (stage + 1) * CLIENTS)
            clients = [pool.submit(pester, Client(server.url), seed, deadline) for seed in seeds]
            outcomes += sum((client.result() for client in clients), Counter())
            until(lambda: server.metrics()["woodstar_memory_bytes", "requests"] == 0)
            until(lambda: len(process.net_connections()) <= 3)  # the listener, and our own two
            resting.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
        metrics = server.metrics()
        assert server.chat("Hello", logprobs=True).choices == reference
        server.process.terminate()
        assert (server.process.wait(), server.process.stdout.read()) == (0, "")

    peak, most = (metrics["woodstar_memory_bytes", kind] for kind in ("peak", "budget"))
    print(f"{dict(outcomes)}, peak {peak / 2**20:.0f} MiB of {budget}, at rest {resting}")
    assert outcomes.keys() <= {200, 400, "left"} and min(outcomes[200], outcomes["left"]) > 100
    assert not [key for key in metrics if "responses" in key[0] and key[1].startswith("5")]
    assert ("woodstar_requests_total", "failed") not in metrics
    assert metrics["woodstar_requests_running",] == metrics["woodstar_requests_queued",] == 0
    assert peak <= most
    memory, files, threads = (
        last - early for early, last in zip(resting[2], resting[-1], strict=True)
    )
    assert memory < LEAK_BYTES and files <= 2 and threads <= 2
