import sys
import threading

import numpy as np
import psutil
import pytest

from tests.pager.experts import (
    Experts,
    check_entries,
    finish_reads,
    listen,
    resident_in,
    row,
    states,
)
from tests.pager.queues import standing_still, unwritable
from woodstar.pager import kernels, slots
from woodstar.pager.cache import Geometry
from woodstar.pager.kernels.table_records import ABSENT, READY
from woodstar.pager.pager import Pager
from woodstar.traces.errors import WoodstarError
from woodstar.traces.events import Read
from woodstar.traces.system import HUGE_PAGE, OS_PAGE, Region

READERS = ["direct"] if sys.platform == "win32" else ["direct", "mmap"]


@pytest.fixture
def model(tmp_path):
    return Experts.write(tmp_path / "experts.bin")


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("seed", range(3))
def test_every_byte_is_right_through_resizes_guesses_and_abandoned_steps(model, reader, seed):
    random = np.random.default_rng(seed)
    with Pager(model.extents, model.share(0), reader=reader, io_threads=1 + 2 * seed) as pager:
        for _ in range(60):
            rows = random.choice([1, 1, 3, 20])
            routes = model.routes(random, rows)
            predicted = routes if random.random() < 0.7 else model.routes(random, rows)
            if random.random() < 0.3:
                pager.resize(model.share(random.choice([0, 0.1, 0.3, 0.6, 1])))
            if random.random() < 0.2:
                waves = pager.fetch(2, routes[2])
                pager.lookahead(3, predicted[3])
                if random.random() < 0.5:
                    model.check(2, next(waves))
            else:
                model.step(pager, routes, predicted)
            assert pager.resident_bytes <= pager.capacity
            check_entries(pager)
        pager.resize(model.share(1))
        pager.resize(model.share(0))
        assert states(pager) <= {ABSENT, READY}, "a slot leaked"


@pytest.mark.parametrize("reader", READERS)
def test_capacity_bounds_resident_memory_and_shrinking_gives_it_back(tmp_path, reader):
    model = Experts.write(tmp_path / "experts.bin", (300_000, 500_000, 300_000, 700_000))
    random = np.random.default_rng(0)
    with Pager(model.extents, model.share(0), reader=reader) as pager:
        for share in 0, 0.7, 0.2, 1, 0.4:
            pager.resize(model.share(share))
            assert mapped_bytes(pager) <= pager.capacity
            routes = model.routes(random, 60)
            model.step(pager, routes, routes)
            assert 0.75 * pager.capacity <= mapped_bytes(pager) <= pager.capacity
    assert mapped_bytes(pager) == 0


def mapped_bytes(pager):
    return resident_in(*pager._slots._regions)


def test_a_capacity_below_the_smallest_is_refused_with_the_smallest(model):
    smallest = model.geometry.smallest_capacity
    with pytest.raises(WoodstarError, match=f"needs {smallest}"):
        Pager(model.extents, smallest - 1)


def test_many_expert_sizes_share_a_few_pools_with_little_waste():
    sizes = {layer: 1000 + 37 * layer for layer in range(40)}
    slots = Geometry(8, sizes).slot_sizes()
    assert len(set(slots.values())) == 4
    assert all(slots[layer] >= size for layer, size in sizes.items())
    assert sum(slots.values()) < 1.15 * sum(sizes.values())


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize("prefetch", [False, True])
def test_a_prefill_reads_each_expert_once_however_small_the_cache(model, share, prefetch):
    routes = model.routes(np.random.default_rng(0), 200)
    with Pager(model.extents, model.share(share), prefetch=prefetch) as pager:
        with listen(pager, Read) as reads:
            model.step(pager, routes, routes)
        places = [(read.offset, read.length) for read in reads]
        assert len(places) == len(set(places)) == 4 * 8 * 3


def test_hot_experts_survive_a_prefill(tmp_path):
    model = Experts.write(tmp_path / "experts.bin", [2000] * 6, experts=32)
    random = np.random.default_rng(0)
    hot = dict.fromkeys(model.extents, row(28, 29, 30, 31))
    with Pager(model.extents, model.share(0.25)) as pager:
        for _ in range(30):
            model.step(pager, hot)
        everything = {layer: random.integers(32, size=(300, 4), dtype=np.int32) for layer in hot}
        model.step(pager, everything, everything)
        assert pager.cached()[1:, 28:].all()


def test_cached_experts_come_first_and_reads_start_before_iteration(model):
    with Pager(model.extents, model.share(0.9), prefetch=False) as pager:
        model.consume(1, row(5), pager.fetch(1, row(5)))
        waves = pager.fetch(1, row(2, 5))
        finish_reads(pager)
        assert [[resident.expert for resident in wave] for wave in waves] == [[5, 2]]
        with standing_still(pager._reads):
            waves = pager.fetch(1, row(3, 5))
            assert [resident.expert for resident in next(waves)] == [5]
        assert [[resident.expert for resident in wave] for wave in waves] == [[3]]


def test_a_model_that_fits_is_warmed_and_never_consults_policy_or_lookahead(model, tmp_path):
    policy = tmp_path / "unused.py"
    policy.write_text("class Unused:\n  __init__ = lambda *_: None\n  observe = worth = None\n")
    random = np.random.default_rng(0)
    with Pager(model.extents, model.share(1), policy=f"{policy}:Unused") as pager:
        pager.warm()
        finish_reads(pager)
        model.step(pager, model.routes(random, 100))
        assert not pager.wants_lookahead()
        totals = pager.hooks.totals
        assert totals.request(0).expert_bytes_read == totals.request(0).expert_misses == 0
        assert totals.by_phase["idle"].reads == 4 * 8 * 3


def test_closing_leaves_no_thread_or_descriptor(model):
    def is_open():
        return any(file.path == str(model.path.resolve()) for file in psutil.Process().open_files())

    threads = set(threading.enumerate())
    with Pager(model.extents, model.share(1)) as pager:
        pager.warm()
        assert is_open()
    assert not is_open()
    assert set(threading.enumerate()) <= threads


def test_a_closed_pager_serves_no_expert(model):
    with Pager(model.extents, model.share(0.5)) as pager:
        model.step(pager, {1: row(0)})
    with pytest.raises(WoodstarError, match="no expert 0"):
        pager.fetch(1, row(0))


def test_compiled_code_is_given_gate_and_up_though_down_never_arrives(tmp_path):
    model, loader = Experts.write(tmp_path / "experts.bin", [9000]), kernels.load("loader")
    with Pager(model.extents, model.share(0), prefetch=False) as pager:
        down, record = pager._reads.starts(8)[2], pager._cache.table["waves"]
        with unwritable(pager._slots.address(8, 0) + down // OS_PAGE * OS_PAGE + OS_PAGE):
            record["leading"], waves = 2, pager.fetch(1, row(0))
            loader.take.ctypes(waves.address)
            assert (record["count"], record["failed"]) == (1, False)
            loader.complete.ctypes(waves.address)
            assert record["failed"]
        with pytest.raises(WoodstarError, match=r"experts\.bin at byte \d+"):
            pager.end_step()
        model.step(pager, {1: row(0)})


def test_the_end_of_a_step_says_why_a_policy_stopped_compiled_code(model, tmp_path):
    (path := tmp_path / "policy.py").write_text(
        "class Bad:\n"
        "    def __init__(self, layers, experts): pass\n"
        "    def observe(self, layer, routes): pass\n"
        "    def worth(self, keys): return [{}['a slip'] for _ in keys]\n"
    )
    with Pager(model.extents, model.share(0), policy=f"{path}:Bad", prefetch=False) as pager:
        waves = pager.fetch(1, row(0, 1))  # The policy is first asked when the second needs a slot.
        for _ in range(2):
            kernels.load("loader").take.ctypes(waves.address)
        with pytest.raises(WoodstarError, match="a slip"):
            pager.end_step()


def test_a_model_without_experts_needs_no_memory():
    with Pager({}, 0) as pager:
        pager.begin_step([])
        pager.end_step()
        assert pager.fits
        assert pager.resident_bytes == 0


def skip_unless_memory_can_be_claimed():
    if not Region(HUGE_PAGE).claim(0, HUGE_PAGE):
        pytest.skip("needs Linux 5.14")


def test_a_cache_claims_its_memory_while_idle_or_beside_its_first_reads(tmp_path, monkeypatch):
    skip_unless_memory_can_be_claimed()
    monkeypatch.setattr(slots, "UNCLAIMED_BYTES", 3 << 20)
    model, random = Experts.write(tmp_path / "big.bin", [1 << 18] * 2), np.random.default_rng(0)
    for waits in True, False:
        with Pager(model.extents, model.share(0.75)) as pager:
            pager.warm()
            if waits:
                pager._slots._claimer.join()
                assert pager.resident_bytes == pytest.approx(
                    model.share(0.75) - (3 << 20), rel=0.01
                )
                assert mapped_bytes(pager) == pytest.approx(pager.resident_bytes, abs=HUGE_PAGE)
            routes = model.routes(random)
            for share in 0.5, 0.75, 0.25:
                pager.resize(model.share(share))
                model.step(pager, routes)
                assert pager.resident_bytes <= model.share(share)


def test_an_emptied_cache_holds_its_memory_and_spoils_no_expert(tmp_path, monkeypatch):
    skip_unless_memory_can_be_claimed()
    monkeypatch.setattr(slots, "UNCLAIMED_BYTES", 0)
    model, random = Experts.write(tmp_path / "big.bin", [1 << 18] * 2), np.random.default_rng(0)
    with Pager(model.extents, model.share(0.75)) as pager:
        routes = model.routes(random, rows=4)
        model.step(pager, routes)
        pager.empty()
        ((layer, expert),) = np.argwhere(pager.cached()).tolist()
        assert mapped_bytes(pager) == pytest.approx(model.share(0.75), abs=HUGE_PAGE)
        model.step(pager, {layer: np.array([[expert]], np.int32)})
        model.step(pager, routes)
