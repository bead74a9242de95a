"""The read queue by itself, in each of its forms."""

import os
import shutil
import threading
import time
from itertools import groupby
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pytest

from tests.pager.experts import Experts
from tests.pager.queues import (
    CANCEL,
    FORMS,
    POLL,
    PROMOTE,
    WAIT,
    Driven,
    choose,
    finish_reads,
    open_descriptors,
    standing_still,
    unreadable,
    unwritable,
)
from woodstar.pager.kernels import read_records
from woodstar.pager.kernels.read_records import (
    AHEAD,
    ARRIVED,
    CANCELLED,
    CAUSES,
    DEMAND,
    FAILED,
    LARGEST_PIECE,
    PREFETCH,
    READING,
    WARM,
)
from woodstar.traces import system
from woodstar.traces.columns import schema
from woodstar.traces.errors import WoodstarError
from woodstar.traces.events import Read, Stall
from woodstar.traces.system import OS_PAGE

pytestmark = pytest.mark.timeout(180)


@pytest.fixture
def model(tmp_path):
    model = Experts.write(tmp_path / "experts.bin", (9000, 300_000, 100))
    os.utime(model.path, (1e9, 1e9))
    return model


@pytest.fixture(params=FORMS)
def form(request):
    return request.param


@pytest.fixture
def reader(form, monkeypatch):
    return choose(form, monkeypatch)


@pytest.mark.parametrize("depth", [1, 3, None])
def test_random_calls_give_the_right_bytes_and_log_each_piece_once(model, form, reader, depth):
    random, issued = Random(depth or 0), 0
    with Driven(model, reader, depth=depth) as reads:
        assert reads.form == ("aio" if form == "aio" else "threads")
        loads = range(len(reads.sources))
        for _ in range(3000):
            load, choice = random.choice(loads), random.random()
            if reads.state(load) != READING:
                cut_short = bool(reads._loads["cut_short"][load])
                assert reads.state(load) == (CANCELLED if cut_short else ARRIVED)
                assert cut_short or reads.holds(load)
                issued += reads._loads["issued"][load]
                reads.wipe(load)
                reads.submit(load, random.choice(CAUSES), random.random() < 0.5)
            elif choice < 0.2:
                reads.do(PROMOTE, load)
            elif choice < 0.5:
                reads.do(CANCEL, load)
            elif choice < 0.6:
                reads.do(WAIT, load)
                assert reads.state(load) != READING
            elif choice < 0.7 and not reads._loads["cut_short"][load]:
                reads.require(load, parts := random.randint(1, 3))
                assert reads.holds(load, parts)
            if random.random() < 0.3:
                reads.do(POLL)
    assert READING not in map(reads.state, loads)
    assert reads.column(Read, "length").sum() == issued + reads._loads["issued"].sum()
    assert reads.column(Read, "depth").max() <= reads.depth
    assert set(reads.column(Read, "cause")) == {"demand", "ahead", "prefetch", "warm"}


def test_loads_are_read_by_priority_and_a_promoted_one_changes_hands(model, reader):
    with Driven(model, reader, depth=1) as reads:
        with standing_still(reads):
            for load, cause in enumerate([WARM, PREFETCH, PREFETCH, AHEAD, DEMAND, PREFETCH]):
                reads.submit(load, cause)
            reads._queue.step, reads._queue.request, reads._queue.phase = 7, 0, 0
            reads.do(PROMOTE, 2)
            reads.do(CANCEL, 5)
        finish_reads(reads)
    columns = (reads.column(Read, name) for name in ("expert", "cause", "step", "request"))
    assert [key for key, _ in groupby(zip(*columns, strict=True))] == [
        (4, "demand", 0, 1),
        (2, "demand", 7, 2),
        (3, "ahead", 0, 1),
        (1, "prefetch", 0, 1),
        (0, "warm", 0, 1),
    ]


@pytest.mark.parametrize("sure", [False, True])
def test_only_an_unsure_guess_goes_in_small_pieces_and_two_at_a_time(tmp_path, reader, sure):
    model = Experts.write(tmp_path / "experts.bin", [LARGEST_PIECE + 5000], experts=1)
    with Driven(model, reader) as reads:
        reads.submit(0, PREFETCH, sure)
        reads.require(0)
        assert reads.holds(0)
    lengths = reads.column(Read, "length")
    assert lengths.max() == LARGEST_PIECE if sure else lengths.max() <= 400_000
    started, ended = reads.column(Read, "started"), reads.column(Read, "time")
    flying = max(lengths[(started <= time) & (time < ended)].sum() for time in started)
    assert sure or flying <= 2 * lengths.max()


def test_reads_flow_while_nobody_polls_and_a_full_log_loses_none(tmp_path, reader):
    model = Experts.write(tmp_path / "experts.bin", [10], experts=read_records.LOG_ENTRIES // 2)
    with Driven(model, reader) as reads:
        for load in range(len(reads.sources)):
            reads.submit(load, WARM)
        reads.do(POLL)
        finish_reads(reads)
    assert np.bincount(reads.column(Read, "expert")).tolist() == [3] * len(reads.sources)


def test_events_have_their_columns_and_the_clock_of_python(model, reader):
    with Driven(model, reader, read_limit=20e6) as reads:
        began = time.perf_counter()
        reads.submit(8)
        reads.require(8)
        ended = time.perf_counter()
        batch = reads.drain()
        assert {kind: set(table) for kind, table in batch.items()} == {
            kind: set(schema(kind)) for kind in (Read, Stall)
        }
        read, stall = batch[Read], batch[Stall]
        assert (began < read["submitted"]).all() and (read["time"] < ended).all()
        assert read["time"].max() - began >= read["length"].sum() / 20e6
        assert set(read["file"]) == {str(model.path)} and set(read["layer"]) == {2}
        assert stall["seconds"].tolist() == [reads._queue.waited] and stall["request"] == 3


def test_the_rate_follows_needed_reads_and_leaves_out_idle_time_and_guesses(model, reader):
    with Driven(model, reader, depth=1) as reads:
        first_guess = reads.rate
        reads.submit(7, PREFETCH)
        reads.do(WAIT, 7)
        assert reads.rate == first_guess
        reads._queue.lately_bytes = reads._queue.lately_seconds = 0
        time.sleep(0.02)
        reads.drain()
        reads.submit(8)
        reads.require(8)
        read = reads.drain()[Read]
        # It is a weighted mean of the pieces' own rates, whatever those were.
        rates = read["length"] / (read["time"] - read["started"])
        assert 0.999 * rates.min() <= reads.rate <= 1.001 * rates.max()


def test_the_first_parts_can_be_used_while_the_last_is_still_to_come(model, reader):
    with Driven(model, reader, depth=1, read_limit=3e6) as reads:
        reads.submit(8)
        reads.require(8, 2)
        assert reads.holds(8, 2)
    assert reads.column(Stall, "seconds").sum() > 0
    assert reads._loads["whole"][8] >= 2


def test_mirrors_share_the_reads(model, reader, tmp_path):
    (mirror := tmp_path / "mirror").mkdir()
    copy = shutil.copy(model.path, mirror)
    limit = 50e6 if reader == "mmap" else None  # or one thread may have done all of them
    with Driven(model, reader, [mirror], 1, limit) as reads:
        while set(reads.column(Read, "file")) != {str(model.path), copy}:
            for load in range(24):
                reads.submit(load)
            for load in range(24):
                reads.require(load)
                assert reads.holds(load)


def test_a_read_error_names_its_place_and_the_load_can_be_tried_again(model, form, reader):
    offset = model.extents[1][3][0].offset // OS_PAGE * OS_PAGE
    place = f"at byte {offset}: Bad file" if form != "mmap" else "use the direct reader"
    with Driven(model, reader, depth=1) as reads:
        with unreadable(reads, model.path):
            reads.submit(3)
            with pytest.raises(WoodstarError, match=rf"experts\.bin.* {place}"):
                reads.require(3)
        assert reads.state(3) == FAILED
        reads.check()
        reads.submit(3)
        reads.require(3)
        assert reads.holds(3)


@pytest.mark.parametrize("form", ["threads"])
def test_a_short_read_is_continued_where_it_stopped(model, reader, monkeypatch):
    # Through the page cache, the OS copies up to the page that it cannot write, and stops there.
    monkeypatch.setattr(system, "open_direct", lambda path: os.open(path, os.O_RDONLY))
    offset = (model.extents[2][0][0].offset // OS_PAGE + 5) * OS_PAGE
    with Driven(model, reader) as reads, unwritable(reads.slot(8) + 5 * OS_PAGE):
        reads.submit(8)
        with pytest.raises(WoodstarError, match=f"at byte {offset}: Bad address"):
            reads.require(8)


@pytest.mark.parametrize("form", ["aio", "threads"])
def test_a_read_that_makes_no_progress_is_an_error(model, reader):
    with Driven(model, reader) as reads:
        reads._parts["offset"][0] = system.round_up(len(model.data))
        reads.submit(0)
        with pytest.raises(WoodstarError, match="came back short"):
            reads.require(0)


def test_a_file_system_without_direct_io_is_read_by_threads(model, monkeypatch):
    monkeypatch.setattr(system, "open_direct", lambda path: os.open(path, os.O_RDONLY))
    with Driven(model) as reads:
        reads.submit(23)
        reads.require(23)
        assert reads.form == "threads" and reads.holds(23)


def test_aio_is_chosen_by_the_kind_of_file_system(tmp_path):
    choose("aio", patch := pytest.MonkeyPatch())
    patch.undo()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    for folder in tmp_path, Path("/dev/shm"):
        kind = next(mounts[above] for above in (folder, *folder.parents) if above in mounts)
        if form := {"ext4": "aio", "xfs": "aio", "tmpfs": "threads"}.get(kind):
            with (
                TemporaryDirectory(dir=folder) as own,
                Driven(Experts.write(Path(own, "e"))) as reads,
            ):
                assert reads.form == form


@pytest.mark.parametrize("change", ["cut", "overwrite"])
def test_no_part_of_a_changed_file_arrives(model, reader, change):
    with Driven(model, reader) as reads:
        with model.path.open("r+b") as file:
            file.truncate(100) if change == "cut" else file.write(model.data ^ 1)
        reads.submit(9)
        with pytest.raises(WoodstarError, match="changed while in use"):
            reads.require(9, 1)


def test_closing_ends_every_read_and_leaves_no_thread_or_descriptor(model, reader):
    with Driven(model, reader) as reads:
        reads.do(POLL)  # Whatever the first use of the compiler opens is open now.
    before = threading.active_count(), open_descriptors()
    with Driven(model, reader, depth=2) as reads:
        for load in range(24):
            reads.submit(load, WARM)
        reads.do(POLL)
    assert READING not in map(reads.state, range(24))
    assert (threading.active_count(), open_descriptors()) == before
    reads.submit(0)
    with pytest.raises(WoodstarError, match="closed"):
        reads.require(0)
    reads.close()
