"""Corners of the reference that whole models do not reach: ties, padding and large inputs."""

import numpy as np
import torch

from tests.support import tiny
from tests.support.bare import Bare, ints, prompt
from woodstar.kv.layout import PAGE, Plane, StateLayout
from woodstar.runtime.backends.base import Placement, Router, Stored
from woodstar.runtime.backends.torch import backend as reference

BACKEND = reference.TorchBackend("f32")


def test_tied_experts_and_groups_go_to_the_lowest_index():
    matrix = BACKEND.matrix(Stored("F32", (8, 4), np.zeros(128, np.uint8)))
    bias = torch.tensor([0.0, 0, 0, 0, 0, 1, 0, 0])
    router = Router(matrix, 3, "sigmoid", True, 3.0, bias, groups=4, top_groups=2)
    routes = BACKEND.route(torch.ones(1, 4), router)
    assert routes.experts.tolist() == [[5, 0, 1]]
    assert routes.weights.tolist() == [[1, 1, 1]]


def test_selection_ascends_pads_and_breaks_ties_low():
    plane = Plane(0, "index", 1, 1)
    layout = StateLayout((plane,), (), "float32", 1)
    placement = Placement(ints(range(5)), ints([0] * 5), ints([[0]]))
    cache = BACKEND.cache(layout, np.zeros((1, PAGE), np.float32), placement)
    BACKEND.store(cache, plane, torch.tensor([-1.0, -2, 3, -4, 5]).view(5, 1, 1))
    selected = BACKEND.select(cache, torch.ones(5, 1, 1), torch.ones(5, 1), plane, 3)
    assert selected.tolist() == [[0, -1, -1], [0, 1, -1], [0, 1, 2], [0, 1, 2], [0, 2, 4]]


def test_working_on_a_few_rows_at_a_time_changes_nothing(monkeypatch):
    bare, ids = Bare(tiny.gguf("glm_moe_dsa")), prompt(40)
    expected = bare.logits(ids)
    monkeypatch.setattr(reference, "_WORKING_FLOATS", 1000)
    np.testing.assert_allclose(bare.logits(ids), expected, atol=2e-4)
