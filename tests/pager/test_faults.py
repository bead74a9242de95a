import errno
import os

import numpy as np
import pytest

from tests.pager.experts import Experts, row
from woodstar.pager.pager import Pager
from woodstar.traces.errors import WoodstarError

pytestmark = pytest.mark.timeout(120)
READERS = ["direct", "mmap"]


@pytest.fixture
def model(tmp_path):
    model = Experts.write(tmp_path / "experts.bin")
    os.utime(model.path, (1e9, 1e9))
    return model


def prefill(model, pager):
    routes = model.routes(np.random.default_rng(0), 50)
    model.step(pager, routes, routes)


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_read_error_fails_the_step_and_the_next_one_works(model, monkeypatch, share):
    preadv, bad = os.preadv, model.extents[2][0][1].offset

    def failing(descriptor, buffers, offset):
        if offset <= bad < offset + len(buffers[0]):
            raise OSError(errno.EIO, "Input/output error")
        return preadv(descriptor, buffers, offset)

    with Pager(model.extents, model.share(share), reader="direct") as pager:
        with monkeypatch.context() as patch:
            patch.setattr(os, "preadv", failing)
            with pytest.raises(WoodstarError, match=r"experts\.bin at byte \d+: Input/output"):
                prefill(model, pager)
        for load in list(pager._loads.values()):
            pager._disk.wait(load)
        prefill(model, pager)


@pytest.mark.parametrize("calls", [0, 1])
def test_a_policy_that_raises_during_a_resize_leaves_the_cache_sound(model, monkeypatch, calls):
    with Pager(model.extents, model.share(0.9)) as pager:
        prefill(model, pager)
        answers = iter(range(calls))
        with monkeypatch.context() as patch:
            patch.setattr(pager._cache.policy, "worth", lambda keys: keys + next(answers))
            with pytest.raises(StopIteration):
                pager.resize(model.share(0.3))
        prefill(model, pager)
        pager.resize(model.share(0.3))
        prefill(model, pager)


def test_short_reads_are_continued(model, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(
        os, "preadv", lambda *call: min(preadv(*call), os.sysconf("SC_PAGESIZE") + 5)
    )
    with Pager(model.extents, model.share(0.3), reader="direct") as pager:
        prefill(model, pager)


def test_a_read_that_makes_no_progress_is_an_error(model, monkeypatch):
    monkeypatch.setattr(os, "preadv", lambda *_: 0)
    with (
        Pager(model.extents, model.share(0.3)) as pager,
        pytest.raises(WoodstarError, match="short"),
    ):
        prefill(model, pager)


def test_a_file_system_without_direct_io_is_read_the_plain_way(model, monkeypatch):
    real_open = os.open

    def refusing(path, flags):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags)

    monkeypatch.setattr(os, "open", refusing)
    with Pager(model.extents, model.share(0.3), reader="direct") as pager:
        prefill(model, pager)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("change", ["cut", "overwrite"])
def test_a_file_changed_in_place_is_an_error_and_never_other_weights(model, reader, change):
    with Pager(model.extents, model.share(0.3), reader=reader) as pager:
        prefill(model, pager)
        with model.path.open("r+b") as file:
            file.truncate(100) if change == "cut" else file.write(model.data ^ 1)
        for _ in range(2):
            with pytest.raises(WoodstarError, match="changed while in use"):
                prefill(model, pager)


def test_a_mapped_file_changed_in_mid_step_voids_the_step(model):
    with Pager(model.extents, model.share(0.5), reader="mmap") as pager:
        pager.begin_step([])
        model.consume(1, row(0), pager.fetch(1, row(0)))
        with model.path.open("r+b") as file:
            file.write(model.data ^ 1)
        with pytest.raises(WoodstarError, match="changed while in use"):
            pager.end_step()


@pytest.mark.parametrize("reader", READERS)
def test_a_file_replaced_by_renaming_keeps_giving_the_old_weights(model, reader, tmp_path):
    with Pager(model.extents, model.share(0), reader=reader) as pager:
        (tmp_path / "new").write_bytes(model.data ^ 1)
        (tmp_path / "new").replace(model.path)
        prefill(model, pager)


def test_a_cut_or_missing_file_is_refused_at_once(model):
    os.truncate(model.path, len(model.data) - 1)
    with pytest.raises(WoodstarError, match="cut short"):
        Pager(model.extents, model.share(1))
    model.path.unlink()
    with pytest.raises(WoodstarError, match="No such file"):
        Pager(model.extents, model.share(1))


@pytest.mark.parametrize("expert", [-1, 8])
def test_an_expert_that_does_not_exist_is_refused_before_anything_is_indexed(model, expert):
    with Pager(model.extents, model.share(0.3)) as pager:
        with pytest.raises(WoodstarError, match=f"no expert {expert}"):
            pager.fetch(2, row(0, expert))
        prefill(model, pager)


@pytest.mark.parametrize(
    "option", [{"reader": "x"}, {"policy": "x"}, {"io_threads": 0}, {"read_limit": 0}]
)
def test_bad_options_are_refused(model, option):
    with pytest.raises(WoodstarError):
        Pager(model.extents, model.share(1), **option)
