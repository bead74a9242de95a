"""Eviction looks into a few layers, and must find what ranking every expert would."""

import numpy as np
import pytest

from woodstar.pager.cache import ExpertCache, Geometry
from woodstar.pager.kernels.table_records import ABSENT, HELD, READY

LAYERS, EXPERTS, TOP_K = 11, 24, 3
GEOMETRY = Geometry(EXPERTS, {layer: 10 + 30 * (layer % 3 == 0) for layer in range(1, LAYERS)})


class Definitions:
    """What evicting each expert costs under each policy, worked out from all routing so far."""

    def __init__(self):
        self.tokens, self.layer = [], 0  # Each token is [layers, experts]: whether it chose that.
        self.last_use, self.fast, self.slow = np.zeros((3, LAYERS, EXPERTS))
        self.slow += TOP_K / EXPERTS

    def observe(self, layer, experts):
        if layer == 1:
            self.tokens.append(np.zeros((LAYERS, EXPERTS)))
        self.layer, use = layer, self.tokens[-1][layer]
        use[experts] = 1
        self.last_use[layer, experts] = len(self.tokens) * LAYERS + layer
        self.fast[layer] += 0.3 * (use - self.fast[layer])
        self.slow[layer] += max(0.03, 1 / (len(self.tokens) + 2)) * (use - self.slow[layer])

    def lru(self):
        return self.last_use

    def lfu(self):
        return sum(self.tokens)

    def default(self):
        visits = np.concatenate(self.tokens[-256:])
        now = len(visits) - LAYERS + self.layer + 1
        chance, latest = 0.4 * self.fast + 0.6 * self.slow, visits[now - 8 : now]
        ends = range(now - LAYERS, LAYERS, -LAYERS)
        likeness = {end: (visits[end - 8 : end] * latest).sum() / latest.sum() for end in ends}
        for end in sorted(likeness, key=likeness.get, reverse=True)[:8]:
            chance += likeness[end] ** 3 * np.roll(visits[end : end + LAYERS], end, axis=0)
        waits = (np.arange(LAYERS) - self.layer - 1) % LAYERS + 1
        return chance / (waits[:, None] + LAYERS / 2)


@pytest.mark.parametrize("policy", ["default", "lru", "lfu"])
def test_each_victim_is_the_cheapest_ready_expert_of_its_pool(policy):
    random, definitions = np.random.default_rng(0), Definitions()
    cache, victims = ExpertCache(GEOMETRY, policy), 0
    cache.resize(GEOMETRY.full_capacity // 4)
    vocabulary = random.random((40, LAYERS, EXPERTS)) * np.linspace(1, 2, EXPERTS)
    for step in range(280):  # That is more than the default policy remembers.
        scores = random.choice(vocabulary) + 0.3 * random.random((LAYERS, EXPERTS))
        for layer in GEOMETRY.sizes:
            routes = scores[layer].argsort()[None, :TOP_K].astype(np.int32)
            cache.observe(layer, routes)
            definitions.observe(layer, routes[0])
            keys = (layer * EXPERTS + routes[0]).tolist()
            costs = getattr(definitions, policy)().ravel() if step % 9 == 0 else None
            for key in keys:
                before = cache.entries["state"].copy()
                assert cache.change(key, HELD)
                gone = (before != ABSENT) & (cache.entries["state"] == ABSENT)
                if gone.any() and costs is not None:
                    ready = (before == READY) & (cache.pool_of == cache.pool_of[key])
                    assert ready[gone].tolist() == [True]
                    assert costs[gone][0] == pytest.approx(costs[ready].min(), rel=1e-5)
                    victims += 1
            for key in keys:
                cache.change(key, READY)
    assert victims > 300


@pytest.mark.parametrize("worth", ["np.inf", "-np.inf", "np.nan"])
def test_a_policy_of_ones_own_cannot_keep_experts_by_an_endless_worth(tmp_path, worth):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\nclass Mine:\n __init__ = observe = lambda *_: None\n"
        f" worth = lambda _, keys: np.full(len(keys), {worth})"
    )
    cache = ExpertCache(GEOMETRY, f"{tmp_path / 'mine.py'}:Mine")
    cache.resize(GEOMETRY.smallest_capacity)
    assert all(cache.change(EXPERTS + expert, READY) for expert in range(3))
