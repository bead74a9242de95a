"""On the cpu backend a sequence's logits do not depend on how, or beside what, it was fed."""

import numpy as np
import pytest

from tests.support import tiny
from tests.support.bare import Bare, prompt
from woodstar.runtime.models.step import TILE

LENGTHS = (TILE + 50, 90, 35)


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(found.view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize(
    ("make", "precision", "seeds"),
    [
        (tiny.quantised, "fast", (0, 1, 2, 3)),
        (tiny.quantised, "f32", (0, 3)),
        (tiny.safetensors, "fast", (1, 2)),
    ],
)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_and_rows_are_bit_identical_under_any_schedule(family, make, precision, seeds):
    path, prompts = make(family), [prompt(length, seed) for seed, length in enumerate(LENGTHS)]
    alone = Bare(path, "cpu", precision, sequences=3)
    expected = [alone.step([(sequence, 0, ids)]) for sequence, ids in enumerate(prompts)]
    assert np.isfinite(expected[0]).all()

    for seed in seeds:
        rng, fed = np.random.default_rng(seed), [0] * len(prompts)
        bare = Bare(path, "cpu", precision, threads=1 + seed % 2, sequences=3)
        bare.pager.looks_ahead = seed > 1
        while live := [s for s, ids in enumerate(prompts) if fed[s] < len(ids)]:
            pieces, targets = [], []
            for s in rng.permutation(live)[: rng.integers(1, 4)].tolist():
                stop = fed[s] + rng.choice([1, 1, 1, 2, 3, 5, 17, 32, 33, 70 * seed + 1])
                pieces.append((s, fed[s], prompts[s][fed[s] : stop]))
                targets.extend(expected[s][fed[s] : stop])
                fed[s] = stop
            wanted = np.flatnonzero(rng.random(len(targets)) < rng.choice([0.1, 0.5, 1]))
            assert_same_bits(bare.step(pieces, wanted), np.array(targets)[wanted])
        for plane in bare.model.layout.planes:
            assert_same_bits(bare.stored(plane, LENGTHS[0]), alone.stored(plane, LENGTHS[0]))
        for carried, state in bare.carried[0].items():
            assert_same_bits(state, alone.carried[0][carried])
