import os

import numpy as np
import psutil
import pytest

from tests.pager.experts import Experts, listen, row
from woodstar.pager import event_log
from woodstar.pager.pager import Pager
from woodstar.traces import system
from woodstar.traces.events import Evict, Route, Span, Step


def device_bytes():
    return psutil.Process().io_counters().read_bytes


def second_time(run):
    """What the process read during `run`, and its result. The first time also reads code."""
    run()
    before, result = device_bytes(), run()
    return device_bytes() - before, result


@pytest.fixture
def cold(tmp_path):
    """Experts on a real disk, and not in the page cache."""
    if not system.LINUX:
        pytest.skip("only Linux counts a process's reads")
    model = Experts.write(tmp_path / "experts.bin", (200_000, 300_000, 200_000))
    with model.path.open("rb") as file:
        os.fsync(file.fileno())
        system.drop_cached(file.fileno())
        before = device_bytes()
        file.read(1)
        if device_bytes() == before:
            pytest.skip("the temporary folder is not on a disk")
        file.read()
        system.drop_cached(file.fileno())
    return model


def test_counted_bytes_agree_with_the_os_under_the_direct_reader(cold):
    def run():
        random = np.random.default_rng(0)
        with Pager(cold.extents, cold.share(0.3), reader="direct") as pager:
            for rows in 40, *[1] * 12:
                cold.step(pager, cold.routes(random, rows), cold.routes(random, rows))
        return pager.hooks.totals.overall()

    read, counts = second_time(run)
    assert counts.expert_bytes_read == pytest.approx(read, rel=0.01)
    assert counts.physical_bytes_read == pytest.approx(counts.expert_bytes_read, rel=0.01)


def test_dense_bytes_are_counted_apart_and_agree_with_the_os(cold):
    experts, dense = {1: cold.extents[1]}, dict(enumerate(cold.extents[2]))

    def run():
        with Pager(experts, cold.share(0.1), dense=dense) as pager:
            for layer in [*dense] * 3:
                pager.ring.turn_to(layer)
                cold.step(pager, {1: row(layer)})
        return pager.hooks.totals.overall()

    read, counts = second_time(run)
    assert counts.weight_bytes_read == pytest.approx(read, rel=0.01)
    assert counts.physical_bytes_read == pytest.approx(counts.weight_bytes_read, rel=0.01)
    assert 24 * 900_000 < counts.dense_bytes_read < 26 * 900_000


def test_requested_and_physical_bytes_are_apart_under_mmap(cold):
    routes = cold.routes(np.random.default_rng(0), 300)
    with Pager(cold.extents, cold.share(0), reader="mmap") as pager:
        for request in range(2):
            cold.step(pager, routes, spans=[Span(request, "prefill", 300)])
    first, second = pager.hooks.totals.request(0), pager.hooks.totals.request(1)
    assert first.physical_bytes_read == pytest.approx(len(cold.data), rel=0.05)
    assert second.physical_bytes_read < second.expert_bytes_read / 10


def test_what_a_batch_shares_is_counted_once_for_the_first_request_that_needs_it(tmp_path):
    model = Experts.write(tmp_path / "experts.bin", [9000])
    with Pager(model.extents, model.share(0.9)) as pager:
        model.step(pager, {1: row(5, 6)}, spans=[Span(1, "decode", 1)])
        routes = np.array([[0, 1], [1, 5], [1, 2]], np.int32)
        model.step(pager, {1: routes}, spans=[Span(7, "decode", 1), Span(8, "prefill", 2)])
    totals = pager.hooks.totals
    seven, eight = totals.request(7, "decode"), totals.request(8, "prefill")
    assert (seven.tokens, seven.expert_hits, seven.expert_misses, seven.reads) == (1, 0, 2, 6)
    assert (eight.tokens, eight.expert_hits, eight.expert_misses, eight.reads) == (2, 1, 1, 3)
    assert eight.compute_s == pytest.approx(2 * seven.compute_s)
    assert totals.by_expert["routed"][1].tolist() == [1, 3, 1, 0, 0, 2, 1]
    assert totals.by_layer("bytes_read").tolist() == [0, totals.overall().expert_bytes_read]


def test_routes_for_some_rows_go_to_those_rows_requests(tmp_path):
    model = Experts.write(tmp_path / "experts.bin", [9000])
    with Pager(model.extents, model.share(0.9)) as pager, listen(pager, Route) as events:
        pager.begin_step([Span(1, "prefill", 5), Span(2, "prefill", 3), Span(3, "decode", 1)])
        routes = np.array([[0, 1], [2, 3]], np.int32)
        model.consume(1, routes, pager.fetch(1, routes, np.array([4, 8], np.int32)))
    assert {e.request: e.experts for e in events} == {1: [0, 1], 2: [], 3: [2, 3]}


def test_every_miss_past_the_capacity_evicts(tmp_path):
    model = Experts.write(tmp_path / "experts.bin", [9000])
    with Pager(model.extents, model.share(0.25)) as pager, listen(pager, Evict, Step) as events:
        model.step(pager, {1: row(0, 1, 2, 3, 4)})
    assert [type(event) for event in events] == [Evict, Evict, Evict, Step]


def test_no_event_is_lost_when_the_logs_are_too_small_for_a_step(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "EVENTS", 2)
    monkeypatch.setattr(event_log, "NUMBERS", 16)
    model, random = Experts.write(tmp_path / "experts.bin"), np.random.default_rng(0)
    steps = [model.routes(random, rows) for rows in (1, 3, 1, 50, 1, 1, 200, 3)]
    with Pager(model.extents, model.share(0.3), prefetch=False) as pager:
        with listen(pager, Route) as events:
            for routes in steps:
                spans = [Span(request, "decode", 1) for request in range(len(routes[1]))]
                model.step(pager, routes, spans=spans)
        counts = pager.hooks.totals.overall()
        assert counts.expert_misses - counts.evictions == pager.cached().sum()
    rows = [own for routes in steps for chosen in routes.values() for own in chosen.tolist()]
    assert [event.experts for event in events] == rows
