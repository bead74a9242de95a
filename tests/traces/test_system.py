import errno
import fcntl
import mmap
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.pager.experts import Experts, resident_in
from woodstar.pager.pager import Pager
from woodstar.traces import system

MIB = 1 << 20


def test_a_region_takes_memory_only_where_touched_and_gives_it_back():
    region = system.Region(1 << 30)
    region.array[: 5 * MIB] = 1
    assert resident_in(region) == 5 * MIB
    assert system.peak_resident_bytes() > 5 * MIB
    region.release(1, 5 * MIB)
    assert resident_in(region) == system.OS_PAGE
    assert region.array[: system.OS_PAGE].all()
    assert not region.array[system.OS_PAGE : MIB].any()


@pytest.mark.parametrize("reader", ["direct", "mmap"])
def test_paging_takes_the_plain_path_where_linuxs_calls_are_missing(tmp_path, monkeypatch, reader):
    model, controls, advice = Experts.write(tmp_path / "experts.bin"), [], set()
    random, limits = np.random.default_rng(0), []
    with monkeypatch.context() as macos:
        macos.setattr(sys, "platform", "darwin")
        macos.setattr(system.abi, "LINUX", False)
        macos.setattr(system.posix.memory._libc, "madvise", lambda *call: advice.add(call[2]))
        macos.setattr(fcntl, "F_NOCACHE", 48, raising=False)
        macos.setattr(fcntl, "fcntl", lambda _, *call: controls.append(call) or 0)
        macos.setattr(resource, "getrlimit", lambda _: (256, 2**63 - 1))
        macos.setattr(resource, "setrlimit", lambda _, pair: limits.append(pair))
        macos.delattr(resource, "RUSAGE_THREAD", raising=False)
        for name in "O_DIRECT", "posix_fadvise", "sched_getaffinity":
            macos.delattr(os, name, raising=False)
        with Pager(model.extents, model.share(0), reader=reader) as pager:
            for share in 0.6, 0.2, 1:
                pager.resize(model.share(share))
                model.step(pager, routes := model.routes(random, 20), routes)
        system.drop_cached(0)
        assert system.thread_device_bytes() == 0
        assert system.usable_cores(tmp_path) >= 1
        assert system.available_memory(tmp_path) > 0 < system.peak_resident_bytes()
    assert controls.count((48, 1)) == (reader == "direct")
    assert limits == [(10240, 2**63 - 1)]
    assert advice <= {mmap.MADV_WILLNEED}
    assert pager._reads.form == "threads"


@pytest.mark.parametrize(
    ("refusal", "calls"),
    [(None, [51]), (errno.ENOTSUP, [51, "fsync"]), (errno.EIO, [51, "raised"])],
)
def test_macos_flushes_the_drives_cache_and_hides_no_failure(monkeypatch, refusal, calls):
    def control(_, command):
        made.append(command)
        if refusal:
            raise OSError(refusal, "refused")

    made = []
    with monkeypatch.context() as macos:
        macos.setattr(sys, "platform", "darwin")
        macos.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        macos.setattr(fcntl, "fcntl", control)
        macos.setattr(os, "fsync", lambda _: made.append("fsync"))
        try:
            system.sync(0)
        except OSError:
            made.append("raised")
    assert made == calls


@pytest.mark.skipif(not system.LINUX, reason="this is what every other test does here")
def test_the_read_queue_compiles_and_reads_without_linuxs_calls(tmp_path):
    program = f"""
from pathlib import Path
import numba
from woodstar.traces.system import abi
abi.LINUX, numba.config.CACHE_DIR = False, {str(tmp_path)!r}
import woodstar.pager.kernels.reads
from tests.pager.experts import Experts
from tests.pager.queues import Driven
from woodstar.traces.events import Read
for reader in "direct", "mmap":
    with Driven(Experts.write(Path({str(tmp_path)!r}, reader)), reader, read_limit=1e9) as reads:
        reads.submit(5)
        reads.require(5)
        assert reads.holds(5) and not reads.column(Read, "physical").any()
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "stat"),
    [
        ("0::/pod/job", "pod", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/pod/job",
            "memory/pod",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
        ("0::/seen/only/by/the/host", ".", "memory.max", "memory.current", "active_file"),
    ],
)
def test_available_memory_respects_the_limit_of_any_enclosing_cgroup(
    tmp_path, line, folder, limit, usage, stat
):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"1:cpu:/\n{line}\n")
    group = tmp_path / "sys/fs/cgroup" / folder
    (group / "job").mkdir(parents=True)
    (group / "job/memory.max").write_text("max\n")
    (group / "job/memory.stat").write_text("")
    (group / limit).write_text(f"{50 * MIB}\n")
    (group / usage).write_text(f"{30 * MIB}\n")
    (group / "memory.stat").write_text(f"anon 5\n{stat} {7 * MIB}\n")
    assert system.available_memory(tmp_path) == 27 * MIB


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/job", {"cpu.max": "350000 100000", "job/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("2:cpu,x:/", {"cpu,x/cpu.cfs_quota_us": "200", "cpu,x/cpu.cfs_period_us": "100"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_usable_cores_respect_a_containers_quota(tmp_path, monkeypatch, line, files, cores):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert system.usable_cores(tmp_path) == cores
