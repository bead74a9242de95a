from itertools import pairwise

import numpy as np
import pytest

from tests.runtime.backends.helpers import cpu, normal
from woodstar.runtime.backends.extensions.recurrent import DeltaRule
from woodstar.runtime.backends.torch.backend import TorchBackend

ROWS = 23
WHOLE, PIECES = (0, ROWS), (0, 1, 2, 4, 15, 16, ROWS)
RULES = {
    "a decay a head": ((2, 6, 40, 83), False, {}),
    "tiled heads": ((2, 6, 32, 16), False, {"tiled": True}),
    "a decay a channel": ((3, 3, 128, 128), True, {}),
    "a floor": ((3, 3, 21, 64), True, {"floor": -5.0}),
}


def convolved(backend, cuts, width, taps, silu):
    rng = np.random.default_rng(0)
    wider, weights = (backend.array(normal(rng, n, width + 3)) for n in (ROWS, taps))
    history = normal(rng, (taps - 1) * width)
    for start, stop in pairwise(cuts):
        x = wider[start:stop, 2 : 2 + width]
        backend.extension("recurrent").convolve(x, weights[:, :width], history, silu=silu)
    return np.concatenate((backend.numpy(wider).ravel(), history))


def recurred(backend, cuts, sizes, by_channel, options):
    rng, (_, heads, height, width) = np.random.default_rng(0), sizes
    decays = heads * height if by_channel else heads
    rate, bias = np.exp(normal(rng, heads) - 1), normal(rng, decays)
    rule = DeltaRule(*sizes, backend.array(rate), backend.array(bias), **options)
    given = normal(rng, ROWS, rule.inputs), 3 * normal(rng, ROWS, decays), normal(rng, ROWS, heads)
    given[0][5], given[1][7, :2] = 0, (300, -300)
    inputs = [backend.array(values) for values in given]
    state, out = normal(rng, rule.state_size), backend.empty(ROWS, heads, width)
    for start, stop in pairwise(cuts):
        rows = (x[start:stop] for x in inputs)
        backend.extension("recurrent").delta_rule(*rows, rule, state, out[start:stop])
    return np.concatenate((backend.numpy(out).ravel(), state))


def check(run, *case):
    whole = run(cpu(), WHOLE, *case)
    np.testing.assert_allclose(whole, run(TorchBackend("f32"), PIECES, *case), atol=1e-5, rtol=0)
    assert np.array_equal(whole, run(cpu(threads=1), PIECES, *case))


@pytest.mark.parametrize("case", [(1100, 4, True), (37, 2, False), (64, 1, True)])
def test_a_convolution_matches_torch_and_has_the_same_bits_however_it_is_cut(case):
    check(convolved, *case)


@pytest.mark.parametrize("name", RULES)
def test_the_delta_rule_matches_torch_and_has_the_same_bits_however_it_is_cut(name):
    check(recurred, *RULES[name])


def test_state_of_the_wrong_size_is_refused():
    operations, x = cpu().extension("recurrent"), np.ones((2, 24), np.float32)
    with pytest.raises(ValueError, match="shapes differ"):
        operations.convolve(x, x, x[0, :-1], silu=False)
    rule = DeltaRule(1, 1, 8, 8, x[0, :1], x[0, :1])
    with pytest.raises(ValueError, match="shapes differ"):
        operations.delta_rule(x, x[:, :1], x[:, :1], rule, x[0], x[:, None, :8])
