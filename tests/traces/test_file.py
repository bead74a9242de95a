import contextlib
import errno
import io
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import zstandard

from tests.traces.recording import IDS, SETTINGS, record, turn
from woodstar.pager.replay import replay
from woodstar.pager.routings import read_routing
from woodstar.tools.reports import export, page, tables
from woodstar.tools.reports.predictor import advice_for
from woodstar.tools.reports.summary import Summary
from woodstar.traces import file as module
from woodstar.traces.columns import to_columns
from woodstar.traces.errors import WoodstarError
from woodstar.traces.events import (
    RECORDED,
    TABLE_ROWS,
    Call,
    Draft,
    EmbeddingRead,
    Hashed,
    KvReuse,
    Reroute,
    Stall,
    Upload,
)
from woodstar.traces.file import Trace, TraceWriter
from woodstar.traces.hooks import Hooks


@pytest.fixture
def path(tmp_path):
    record(tmp_path / "run é.trace")
    return tmp_path / "run é.trace"


def plain(batch):
    return {kind: {n: v.tolist() for n, v in table.items()} for kind, table in batch.items()}


def frames(path):
    with path.open("rb") as file:
        return list(module._frames(file))


def test_every_kind_of_event_and_the_settings_come_back_as_written(tmp_path):
    rows, hashed = (
        EmbeddingRead(0, 0, "decode", 64, 4096, 0.5, time=1e6),
        Hashed(-1, 9, 0, time=1e6),
    )
    more = [rows, hashed, Upload(0, 0, "decode", 1, 2, 8192, 4096, 0.25, time=1e6)]
    more.append(Call(0, 0, "decode", 1, "10.0.0.2", 4096, 5120, 1e6, 0.25, 0.5, time=1e6))
    more.append(Stall(0, 0, "decode", 0, TABLE_ROWS, 0.25, time=1e6))
    more.append(Draft(0, "decode", 3, 2, time=1e6))
    more.append(Reroute(0, "decode", 16, 3, time=1e6))
    record(tmp_path / "trace", turns=1, ids=True, more=more)
    trace = Trace(tmp_path / "trace")
    (batch,) = filter(None, trace.batches())
    assert batch.keys() == set(RECORDED)
    assert plain(batch) == plain(to_columns([*turn(0, 1e6), *more]))
    assert (trace.settings, trace.complete) == (SETTINGS, True)


@pytest.mark.parametrize("asked", [False, True])
def test_token_ids_are_kept_only_when_asked(tmp_path, asked):
    record(tmp_path / "trace", ids=asked)
    assert (np.array(IDS, "<i4").tobytes() in b"".join(frames(tmp_path / "trace"))) == asked


def test_integers_at_the_edges_of_each_width_come_back(tmp_path):
    for tokens in (2**bits - less for bits in (7, 15, 31, 52) for less in (0, 1)):
        record(tmp_path / "trace", turns=1, more=[KvReuse(-1, tokens, time=1e6)])
        (batch,) = filter(None, Trace(tmp_path / "trace").batches())
        assert batch[KvReuse]["tokens"].tolist() == [1, tokens]
        assert batch[KvReuse]["request"].tolist() == [0, -1]


def test_a_killed_run_leaves_a_readable_trace(tmp_path):
    script = """
import os, pathlib, signal, sys, time
from woodstar.traces.events import KvReuse
from woodstar.traces.file import TraceWriter
from woodstar.traces.hooks import Hooks
hooks, path = Hooks(), pathlib.Path(sys.argv[1])
TraceWriter(path, hooks)
size = path.stat().st_size
hooks.emit(KvReuse(0, 7))
while path.stat().st_size == size:
    time.sleep(0.01)
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.call([sys.executable, "-c", script, tmp_path / "trace"]) == -signal.SIGKILL
    summary = Summary(tmp_path / "trace")
    assert summary.totals.overall().kv_tokens_reused == 7
    assert not summary.trace.complete


@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_damage_anywhere_leaves_a_true_prefix(path, damage):
    data, whole = path.read_bytes(), [plain(batch) for batch in Trace(path).batches()]
    lengths = set()
    for place in range(0, len(data), 23):
        flipped = bytes([data[place] ^ 0x10]) + data[place + 1 :]
        path.write_bytes(data[:place] + (flipped if damage == "flip" else b""))
        trace = Trace(path)
        with contextlib.suppress(WoodstarError):  # the header itself is gone
            found = [plain(batch) for batch in trace.batches()]
            assert found == whole[: len(found)]
            assert trace.complete == (found == whole)
            lengths.add(len(found))
    assert lengths >= {0, 1, 2}


def scrambled(value, random):
    """`value` with one part of it replaced by nonsense."""
    if isinstance(value, dict | list) and value and random.random() < 0.85:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        key = keys[random.integers(len(keys))]
        value[key] = scrambled(value[key], random)
        return value
    nonsense = [None, -1, 0, 3, 10**30, 10**400, 1e400, "", "O", "<f8", "(2,)i4", "V0", [], {}, [1]]
    return nonsense[random.integers(len(nonsense))]


def test_nonsense_under_a_valid_checksum_is_read_or_refused_in_one_line(path):
    originals, random, refused = frames(path), np.random.default_rng(0), 0
    for _ in range(200):
        changed, index = list(originals), random.integers(len(originals))
        header, _, body = changed[index].partition(b"\n")
        if body and random.random() < 0.4:
            body = bytearray(body)
            body[random.integers(len(body))] = random.integers(256)
        else:
            header = json.dumps(scrambled(json.loads(header), random)).encode()
        changed[index] = header + b"\n" + body
        path.write_bytes(b"".join(map(zstandard.compress, changed)))
        try:
            summary = Summary(path)
            json.dumps(summary.as_json(), allow_nan=False)
            tables.phase_rows(summary), tables.setting_rows(summary.trace.settings)
            export.write_perfetto(Trace(path), RECORDED, io.StringIO())
            routing = read_routing(path)
            replay(routing, routing.capacities)
            json.dumps(asdict(advice_for(summary)[0]), allow_nan=False)
        except WoodstarError as error:
            refused += 1
            assert "\n" not in str(error)
    assert 50 < refused < 200


def test_a_frame_that_swells_past_the_limit_ends_the_trace(path, monkeypatch):
    monkeypatch.setattr(module, "MAX_FRAME_BYTES", 1 << 20)
    path.write_bytes(zstandard.compress(frames(path)[0]) + zstandard.compress(bytes(4 << 20)))
    trace = Trace(path)
    assert (list(trace.batches()), trace.complete) == ([], False)


def test_a_frame_whose_json_is_past_the_limit_is_refused(path):
    swollen = b'{"settings": {"x": [' + b"[]," * module.MAX_JSON_BYTES + b"0]}}\n"
    path.write_bytes(zstandard.compress(frames(path)[0]) + zstandard.compress(swollen))
    with pytest.raises(WoodstarError, match="malformed"):
        Summary(path)


def test_a_summary_of_ten_times_the_events_takes_no_more_memory(path):
    header, batch = frames(path)[0], to_columns(turn(0, 1e6) * 100)
    with TraceWriter(path, Hooks()) as writer:
        writer._write_batch(batch)
    frame = zstandard.compress(frames(path)[1])

    def peak(count):
        path.write_bytes(zstandard.compress(header) + frame * count)
        tracemalloc.start()
        try:
            assert Summary(path).events == count * 100 * len(turn(0, 0))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # whatever is imported on first use
    assert peak(3) * 1.5 > peak(30)


def test_a_trace_of_the_first_release_opens_whole():
    """The release wrote both files, from a paged run of a tiny model."""
    path = Path(__file__).with_name("released") / "run.trace"
    then, now = json.loads(path.with_name("summary.json").read_text()), Summary(path).as_json()

    def check(then, now):
        if isinstance(then, dict | list):
            for key in then if isinstance(then, dict) else range(len(then)):
                check(then[key], now[key])
        else:
            assert now == pytest.approx(then)

    check(then, json.loads(json.dumps(now)))
    routing = read_routing(path)
    assert replay(routing, routing.capacities).misses == then["expert_misses"] > 0
    assert "Leaving out --expert-cache" in page.render(path)


def test_a_later_version_is_refused_by_number(path):
    path.write_bytes(zstandard.compress(frames(path)[0].replace(b'"version": 2', b'"version": 3')))
    with pytest.raises(WoodstarError, match="version 3"):
        Summary(path)


def test_only_a_trace_is_ever_overwritten(path):
    record(path, turns=1)
    assert Summary(path).requests == [0]
    path.write_text("my notes")
    with pytest.raises(WoodstarError, match="not a trace"):
        record(path)
    assert path.read_text() == "my notes"


def test_a_full_disk_is_reported_at_the_end_and_stops_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    hooks = Hooks()
    writer = TraceWriter(tmp_path / "trace", hooks)
    monkeypatch.setattr(os, "write", full)
    hooks.emit(KvReuse(0, 7))
    assert hooks.totals.overall().kv_tokens_reused == 7
    with pytest.raises(WoodstarError, match="No space left"):
        writer.close()
