import numpy as np
import pytest

from tests.pager.experts import Experts
from woodstar.pager.pager import Pager


@pytest.fixture
def model(tmp_path):
    return Experts.write(tmp_path / "experts.bin")


@pytest.mark.parametrize("reader", ["direct", "mmap"])
@pytest.mark.parametrize("seed", range(4))
def test_every_byte_is_right_through_resizes_guesses_and_abandoned_steps(model, reader, seed):
    random = np.random.default_rng(seed)
    with Pager(model.extents, model.share(0), reader=reader, io_threads=1 + seed) as pager:
        for _ in range(150):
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
        pager.resize(model.share(0))
        assert not pager._cache.held or pager._loads.keys() >= pager._cache.held
