"""Hooks and traces around a real engine."""

import textwrap

import anyio
import pytest

from tests.support import tiny
from tests.support.places import examples
from woodstar.pager.reads import span_of
from woodstar.pager.replay import replay
from woodstar.pager.routings import read_routing
from woodstar.runtime import Engine, Sampling
from woodstar.runtime.chat.chat import Chat
from woodstar.tools.reports import page
from woodstar.tools.reports.summary import Summary
from woodstar.traces.errors import WoodstarError
from woodstar.traces.events import WITHHELD, Evict, Read, Route
from woodstar.traces.file import Trace


def test_the_documented_subscriber_sees_every_read():
    example = examples("docs/profiling.md", "python", "## Hooks")[0]
    scope = {"model": tiny.gguf("granitemoe")}
    body = example.replace('ram="1GiB"', "threads=1") + "return hooks, reads"  # pytest is large
    exec("async def example():\n" + textwrap.indent(body, "    "), scope)
    hooks, reads = anyio.run(scope["example"])
    assert sum(read.length for read in reads) == hooks.totals.overall().expert_bytes_read > 0


def test_a_trace_of_a_batch_agrees_with_its_results_and_its_replay(tmp_path):
    async def run():
        options = {"expert_cache": "400KiB", "prefetch": False, "trace": tmp_path / "trace"}
        async with Engine.open(tiny.gguf("granitemoe"), threads=1, **options) as engine:
            sampling = Sampling(max_tokens=12, temperature=0, ignore_eos=True)
            batch = [engine.generate([first, 5, 6], sampling) for first in range(3)]
            return [await generation.result() for generation in batch]

    results = anyio.run(run)
    summary, routing = Summary(tmp_path / "trace"), read_routing(tmp_path / "trace")
    counts = summary.totals.overall()
    assert counts.evictions > 0
    assert counts.expert_bytes_read == sum(result.io.expert_bytes_read for result in results)
    assert counts.expert_misses == replay(routing, routing.capacities).misses


def test_a_resumed_chat_rehearses_its_answers_routes_and_replay_follows(tmp_path):
    async def turn():
        options = {"expert_cache": "400KiB", "prefetch": False, "trace": tmp_path / "trace"}
        async with (
            Engine.open(tiny.gguf("granitemoe"), threads=1, **options) as engine,
            Chat.open(engine, tmp_path / "chat.coli_kv") as chat,
        ):
            sampling = Sampling(max_tokens=6, temperature=0, ignore_eos=True)
            result = await chat.send_raw([4, 5, 6], sampling).result()
        return read_routing(tmp_path / "trace"), result.io.expert_misses

    (first, _), (second, misses) = anyio.run(turn), anyio.run(turn)
    answered = [(visit.layer, visit.routes.tolist()) for visit in first.visits if visit.decode_rows]
    assert [(visit.layer, visit.routes.tolist()) for visit in second.rehearsed] == answered != []
    assert replay(second, second.capacities).misses == misses


@pytest.mark.parametrize("asked", [False, True])
def test_experts_that_follow_from_token_ids_are_in_a_trace_only_if_ids_are(tmp_path, asked):
    path = tmp_path / "trace"

    async def run():
        options = {"expert_cache": "600KiB", "prefetch": False, "trace": path, "trace_ids": asked}
        async with Engine.open(tiny.safetensors("deepseek_v4"), threads=1, **options) as engine:
            sampling = Sampling(max_tokens=12, temperature=0, ignore_eos=True)
            await engine.generate([4, 5, 6], sampling).result()
        return engine.hooks.totals, engine.architecture.id_routed

    live, hashed = anyio.run(run)
    named = {True: set(), False: set()}  # by whether the layer is hashed
    for batch in Trace(path).batches():
        for kind, table in batch.items():
            for name in table.keys() & {"experts", "hits", "misses", "expert", "file", "offset"}:
                layers = table["layer"].repeat(table.get(f"{name}_count", 1))
                for layer, value in zip(layers, table[name], strict=True):
                    if value != {"file": "", "offset": 0}.get(name, WITHHELD):
                        named[layer in hashed].add((kind, name))
    assert {(Route, "experts"), (Route, "hits"), (Read, "offset"), (Evict, "expert")} < named[False]
    assert bool(named[True]) == asked
    totals = Summary(path).totals
    for name in live.by_expert:
        assert totals.by_layer(name).tolist() == live.by_layer(name).tolist()
    assert ("--trace-ids" in page.render(path)) != asked
    if not asked:
        with pytest.raises(WoodstarError, match="record with --trace-ids"):
            read_routing(path)


@pytest.mark.parametrize("tied", [False, True])
def test_embedding_rows_that_are_read_are_in_the_trace(tmp_path, monkeypatch, tied):
    monkeypatch.setattr("woodstar.runtime.models.decoder.CACHE_BYTES", 0)

    async def run():
        model = tiny.safetensors(tie_word_embeddings=tied)
        async with Engine.open(model, threads=1, trace=tmp_path / "trace") as engine:
            sampling = Sampling(max_tokens=6, logit_bias={9: 100})
            await engine.generate([4, 5, 4], sampling).result()
        found = engine.checkpoint.tensors["model.embed_tokens.weight"]
        return [span_of([found.rows(id, id + 1).extent]) * (not tied) for id in (4, 5, 9)]

    sizes, summary = anyio.run(run), Summary(tmp_path / "trace")
    phases, overall = summary.totals.by_phase, summary.totals.overall()
    waited_s = summary.wait_by_layer.sum() + overall.embedding_wait_s
    assert waited_s == pytest.approx(overall.disk_wait_s)
    assert phases["prefill"].embedding_bytes_read == sizes[0] + sizes[1]
    assert phases["decode"].embedding_bytes_read == sizes[2]  # and from then on, the cache has it
