"""The choice of cores and memory nodes, on made-up machines."""

import os
import sys
import threading
from pathlib import Path

import pytest

from woodstar.traces import system

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's sysfs and affinity")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(cpus, siblings=None, capacity=None, nodes=(), atoms=None):
        files = {f"system/node/node{node}/cpulist": text for node, text in enumerate(nodes)}
        files |= {"cpu_atom/cpus": atoms} if atoms else {}
        for cpu in cpus:
            for name, text in (
                ("topology/thread_siblings_list", siblings),
                ("cpu_capacity", capacity),
            ):
                files |= {f"system/cpu/cpu{cpu}/{name}": text(cpu)} if text else {}
        for name, text in files.items():
            (path := tmp_path / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
        return tmp_path

    return make


def test_intels_efficiency_cores_are_used_only_when_asked_for(machine):
    root = machine(range(32), lambda n: n if n > 15 else f"{n & -2}-{n | 1}", atoms="16-31")
    assert system.usable_cores(root) == 8
    assert system.cpus_for_threads(8, root) == [set(range(16))] * 8
    assert system.cpus_for_threads(24, root) == [set()] * 24


@pytest.mark.parametrize(
    "capacities, cores",
    [([400] * 4 + [870] * 3 + [1024], 4), ([400] * 6 + [1024] * 2, 8), ([1024] * 5, 5)],
)
def test_little_cores_are_left_out_unless_the_big_ones_are_few(machine, capacities, cores):
    root = machine(range(len(capacities)), capacity=capacities.__getitem__)
    assert system.usable_cores(root) == cores


def test_affinity_to_siblings_or_efficiency_cores_is_respected(machine):
    assert system.usable_cores(machine([0, 1, 8, 9], lambda n: f"{n % 8},{n % 8 + 8}")) == 2
    root = machine([16, 17, 18], atoms="16-31")
    assert (system.usable_cores(root), system.cpus_for_threads(3, root)) == (3, [set()] * 3)


def test_threads_that_outnumber_a_node_are_spread_with_their_memory(machine):
    nodes = "0-31,64-95", "32-63,96-127", ""  # The last has memory and no cores.
    root = machine(range(128), lambda n: f"{n % 64},{n % 64 + 64}", nodes=nodes)
    first, second = ({*range(n, n + 32), *range(n + 64, n + 96)} for n in (0, 32))
    assert system.usable_cores(root) == 64
    for threads in 40, 64, 128:
        half = threads // 2
        assert system.cpus_for_threads(threads, root) == [first] * half + [second] * half
        assert system.nodes_for_threads(threads, root) == [0, 1]
    assert system.cpus_for_threads(32, root) == [set()] * 32
    assert system.nodes_for_threads(32, root) == []


def test_a_process_that_is_bound_to_one_node_stays_as_it_is(machine):
    root = machine(range(8), nodes=("0-7", "8-15"))
    assert (system.nodes_for_threads(12, root), system.cpus_for_threads(1, root)) == ([], [set()])


def test_only_the_calling_thread_is_placed():
    before, seen = os.sched_getaffinity(0), {}

    def place():
        system.keep_thread_to({min(before)})
        system.interleave_memory([0])
        maps = Path("/proc/thread-self/numa_maps")
        seen.update(cpus=os.sched_getaffinity(0), maps=maps.read_text() if maps.exists() else "")

    (thread := threading.Thread(target=place)).start()
    thread.join()
    assert seen["cpus"] == {min(before)} and os.sched_getaffinity(0) == before
    if "interleave" not in seen["maps"]:
        pytest.skip("this system has no NUMA, or does not let a process set its policy")
    assert " interleave:0 " in seen["maps"]
    assert "interleave" not in Path("/proc/thread-self/numa_maps").read_text()
