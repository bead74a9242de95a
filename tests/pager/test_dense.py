import os
from contextlib import contextmanager
from itertools import groupby, pairwise

import numpy as np
import pytest

from tests.pager.experts import Experts, listen, row
from tests.pager.queues import FORMS, choose, finish_reads, standing_still, unreadable
from woodstar.pager.dense import pagings
from woodstar.pager.formats.tensors import Extent
from woodstar.pager.pager import Pager
from woodstar.traces.errors import WoodstarError
from woodstar.traces.events import DENSE, Read, Span, Stall, Step
from woodstar.traces.system import OS_PAGE

pytestmark = pytest.mark.timeout(120)
LAYERS = 7


class Layers:
    """Dense tensors in a file that holds no expert. Layers 2 and 5 are resident."""

    def __init__(self, folder):
        self.experts = Experts.write(folder / "experts.bin", [9000] * LAYERS, first_layer=0)
        self.file = Experts.write(folder / "dense.bin", range(9000, 30000, 3000), 1, 0)
        os.utime(self.file.path, (1e9, 1e9))
        self.extents = {n: parts for n, (parts,) in self.file.extents.items() if n not in (2, 5)}

    @contextmanager
    def paged(self, **settings):
        experts = self.experts
        with Pager(experts.extents, experts.share(0.2), dense=self.extents, **settings) as pager:
            self.places = {
                extent: pager.ring.place(layer, extent)
                for layer, extents in self.extents.items()
                for extent in extents
            }
            yield pager

    def check(self, layer):
        for extent in self.extents.get(layer, ()):
            expected = self.file.data[extent.offset :][: extent.length]
            assert np.array_equal(self.places[extent], expected)

    def step(self, pager, layers=range(LAYERS + 1), span=None):
        pager.begin_step([span or Span(0, "decode", 1)])
        try:
            for layer in layers:
                pager.ring.turn_to(layer)
                self.check(layer)
                if layer < LAYERS:
                    self.experts.consume(layer, row(0, 1), pager.fetch(layer, row(0, 1)))
                self.check(layer)
        finally:
            pager.end_step()


@pytest.fixture
def model(tmp_path):
    return Layers(tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_a_layer_is_at_its_addresses_for_its_whole_turn_wherever_steps_stop(
    model, form, monkeypatch
):
    random, reader = np.random.default_rng(0), choose(form, monkeypatch)
    with model.paged(reader=reader) as pager:
        for _ in range(60):
            model.step(pager, range(random.integers(1, LAYERS + 2)))
        model.step(pager, random.integers(0, LAYERS + 1, 60).tolist())
    assert not any(place.any() for place in model.places.values())  # closed, and still mapped


def test_each_step_reads_each_layer_once_and_the_next_steps_first_are_read_ahead(model):
    with model.paged() as pager:
        model.step(pager, span=Span(1, "prefill", 1))
        finish_reads(pager._reads)
        before = dict(pager.hooks.totals.dense_by_layer)
        with listen(pager, Read, Stall, Step) as events:
            model.step(pager, span=Span(2, "decode", 1))
            finish_reads(pager._reads)
    totals, dense = pager.hooks.totals, [e for e in events if getattr(e, "expert", 0) == DENSE]
    assert not [event for event in dense if type(event) is Stall and event.layer < 2]
    for layer, extents in model.extents.items():
        read = totals.dense_by_layer[layer] - before[layer]
        assert 0 <= read - sum(extent.length for extent in extents) < 2 * OS_PAGE * len(extents)
    counts = totals.request(2, "decode")
    assert counts.dense_bytes_read == sum(e.length for e in dense if type(e) is Read)
    assert totals.overall().dense_bytes_read == sum(totals.dense_by_layer.values())
    assert totals.overall().expert_bytes_read == totals.by_expert["bytes_read"].sum()
    assert counts.disk_wait_s == pytest.approx(sum(e.seconds for e in events if type(e) is Stall))


def test_a_steps_disk_wait_is_its_stalls_for_experts_and_dense_layers(model):
    with model.paged(read_limit=2e6) as pager, listen(pager, Stall, Step) as events:
        model.step(pager)
    stalls, (step,) = ([e for e in events if type(e) is kind] for kind in (Stall, Step))
    assert step.disk_wait_s == pytest.approx(sum(stall.seconds for stall in stalls))
    assert {stall.expert == DENSE for stall in stalls} == {False, True}


def test_reads_ahead_go_after_needed_experts_and_before_guesses(model):
    with model.paged(io_threads=1) as pager, listen(pager, Read) as reads:
        with standing_still(pager._reads):
            pager.ring.turn_to(2)
            waves = pager.fetch(2, row(0))
            pager.lookahead(3, row(7))
        model.experts.consume(2, row(0), waves)
        finish_reads(pager._reads)
    order = [key for key, _ in groupby((read.cause, read.layer) for read in reads)]
    assert order == [("demand", 2), ("ahead", 3), ("ahead", 4), ("prefetch", 3)]


@pytest.mark.parametrize("layer", [0, 4, 6])
def test_a_read_error_fails_the_step_and_the_next_one_works(model, layer):
    with model.paged() as pager:
        with unreadable(pager._reads, model.file.path):
            for _ in range(2):
                with pytest.raises(WoodstarError, match=r"dense\.bin at byte \d+: Bad file"):
                    model.step(pager, [layer])
            finish_reads(pager._reads)
        model.step(pager)


@pytest.mark.parametrize("reader", ["direct", "mmap"])
def test_a_file_that_is_written_in_place_fails_the_step(model, reader):
    with model.paged(reader=reader) as pager:
        model.step(pager)
        finish_reads(pager._reads)
        with model.file.path.open("r+b") as file:
            file.write(model.file.data ^ 1)
        with pytest.raises(WoodstarError, match=r"dense\.bin was changed"):
            model.step(pager)


def test_each_paging_saves_what_its_ring_does_and_spreads_its_layers(model):
    sizes = [30] * 3 + np.random.default_rng(0).integers(10, 12, 58).tolist()
    extents = {n: [Extent(model.file.path, 0, size * OS_PAGE)] for n, size in enumerate(sizes)}
    os.truncate(model.file.path, 30 * OS_PAGE)
    choices = list(pagings(extents))
    assert choices[0] == ((), 0, 0) and len(choices[-1].layers) == len(sizes)
    for fewer, more in pairwise(choices):
        assert fewer.saved_bytes < more.saved_bytes and fewer.read_bytes < more.read_bytes
        dense = {layer: extents[layer] for layer in more.layers}
        with Pager({}, 0, dense=dense, io_threads=1) as pager:
            assert pager.ring.size == sum(sizes[n] for n in dense) * OS_PAGE - more.saved_bytes
        assert max(np.diff(more.layers)) <= 3 * len(sizes) / len(dense)
        assert min(dense) >= 3 or len(dense) > 58
