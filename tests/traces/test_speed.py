"""The model of time, against a pipeline that is simulated layer by layer."""

from dataclasses import replace

import numpy as np
import pytest

from woodstar.traces.speed import Costs
from woodstar.traces.totals import Counts

TOKENS, LAYERS, TOP_K, EXPERT = 50, 24, 8, 2e6
LAYER_S, MISS_S, GUESSED = 0.001, 30e-6, 0.6


def simulated(miss_rate, disk_rate):
    """Some of a layer's misses are guessed a layer early, and the disk reads one at a time."""
    random, now, disk_free, routed, counts = np.random.default_rng(0), 0.0, 0.0, 0.0, Counts(TOKENS)
    for misses in random.binomial(TOP_K, miss_rate, TOKENS * LAYERS).tolist():
        guessed = random.binomial(misses, GUESSED)
        for known, count in (routed, guessed), (now, misses - guessed):
            disk_free = max(disk_free, known) + count * EXPERT / disk_rate if count else disk_free
        routed, wait = now, max(disk_free - now - misses * MISS_S, 0)
        now += misses * MISS_S + wait + LAYER_S
        counts.compute_s += LAYER_S
        counts.paging_s += misses * MISS_S
        counts.disk_wait_s += wait
        counts.expert_bytes_read += misses * int(EXPERT)
    return counts


@pytest.mark.parametrize("other", [(0, 7e9), (0.2, 7e9), (0.9, 7e9), (0.5, 1e9), (0.5, 14e9)])
def test_one_run_predicts_another_to_within_a_fifth(other):
    costs, real = Costs.measured(simulated(0.5, 7e9), [EXPERT] * LAYERS, 7e9), simulated(*other)
    predicted = replace(costs, disk_rate=other[1]).tokens_per_second(real.needed_bytes / TOKENS)
    assert predicted == pytest.approx(TOKENS / real.seconds, rel=0.2)


def test_measured_costs_give_back_their_run_and_never_gain_from_more_reads_or_a_slower_disk():
    random = np.random.default_rng(0)
    for _ in range(500):
        compute_s, paging_s, wait_s, rest_s = random.random(4) ** 4 * [
            1,
            *random.integers(2, size=3),
        ]
        times = {"compute_s": compute_s, "paging_s": paging_s, "disk_wait_s": wait_s}
        counts = Counts(7, expert_bytes_read=7000, rest_s=rest_s, **times)
        costs = Costs.measured(counts, [100] * 9, random.choice([0, 1e2, 1e4, 1e6]))
        speeds = [costs.tokens_per_second(read) for read in (0, 500, 1000, 4000)]
        assert speeds[2] == pytest.approx(7 / counts.seconds)
        assert (np.diff(speeds) <= 1e-9 * speeds[0]).all()
        assert (
            replace(costs, disk_rate=costs.disk_rate / 2).tokens_per_second(1000)
            <= speeds[2] * 1.000001
        )


def test_a_shape_alone_gives_a_speed():
    shape = {"touched_bytes": 3 * 10**9, "layers": 40, "expert_bytes": 3e6, "disk_rate": 1e9}
    few, many = (Costs.assumed(**shape, threads=n, memory_rate=80e9) for n in (1, 64))
    assert (few.compute_s, many.compute_s) == pytest.approx(
        (0.151, 0.051)
    )  # The memory limits the many.
    assert 0.45 < many.tokens_per_second(2e9) < 0.5


def test_waiting_for_rows_of_tables_does_not_pass_for_a_slow_disk():
    plain = simulated(0.01, 7e9)
    waiting = plain + Counts(disk_wait_s=plain.seconds, embedding_wait_s=plain.seconds)
    without, costs = (Costs.measured(each, [EXPERT] * LAYERS) for each in (plain, waiting))
    assert costs.disk_rate == pytest.approx(without.disk_rate)
    speed = costs.tokens_per_second(plain.needed_bytes / plain.tokens)
    assert speed == pytest.approx(plain.tokens / waiting.seconds)
