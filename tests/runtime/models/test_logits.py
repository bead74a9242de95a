"""Logits against transformers for each family and option, and proof that the comparison bites."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.support import tiny
from tests.support.bare import Bare, prompt, reference_logits
from woodstar.runtime.backends.torch.backend import TorchBackend

TOLERANCE = 2e-4  # on logits whose standard deviation is above 1
IDS = prompt(70)  # three pages, and more than every window, block and top-k
OPTIONS = [(family, each) for family, spec in tiny.SPECS.items() for each in ({}, *spec.options)]
WRONG = [(family, each) for family, spec in tiny.SPECS.items() for each in spec.wrong]
BIASED = ("deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa")


def label(value):
    return "+".join(value) or "plain" if isinstance(value, dict) else None


def error(folder, reference=None, backend="torch"):
    logits = Bare(folder, backend).logits(IDS, chunk=33)
    return np.abs(logits - reference_logits(reference or folder, IDS)).max()


def with_config(folder, place, config):
    copy = shutil.copytree(folder, place / "model")
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.parametrize(("family", "options"), OPTIONS, ids=label)
def test_logits_match_transformers(family, options, backend):
    assert error(tiny.safetensors(family, **options), backend=backend) < TOLERANCE


@pytest.mark.parametrize("family", [family for family, spec in tiny.SPECS.items() if spec.optional])
def test_absent_settings_take_the_defaults_of_transformers(family, tmp_path):
    spec = tiny.SPECS[family]
    optional = {"rms_norm_eps", "rope_theta", "rope_scaling", "hidden_act", "tie_word_embeddings"}
    optional.update(spec.optional)
    shapes = {"tie_word_embeddings": False} | spec.defaulted
    config = {k: v for k, v in tiny.config(family, **shapes).items() if k not in optional}
    assert error(with_config(tiny.safetensors(family, **shapes), tmp_path, config)) < TOLERANCE


@pytest.mark.parametrize(("family", "wrong"), WRONG, ids=label)
def test_a_wrong_setting_fails_the_comparison(family, wrong, tmp_path):
    right = tiny.safetensors(family)
    assert error(with_config(right, tmp_path, tiny.config(family, **wrong)), right) > 50 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "wrong"),
    [
        ("granitemoe", {"scoring": "sigmoid"}),
        ("deepseek_v2", {"scoring": "sigmoid"}),
        ("deepseek_v2", {"group_score_terms": 2}),
        ("deepseek_v3", {"group_score_terms": 1}),
        ("deepseek_v4", {"scoring": "sigmoid"}),
        ("deepseek_v4", {"bias": None}),
        *((family, {"scoring": "softmax"}) for family in BIASED),
        *((family, {"bias": None}) for family in BIASED),
    ],
    ids=label,
)
def test_a_wrong_router_fails_the_comparison(family, wrong, monkeypatch):
    route = TorchBackend.route

    def altered(backend, x, router, given=None):
        return route(backend, x, replace(router, **wrong), given)

    monkeypatch.setattr(TorchBackend, "route", altered)
    assert error(tiny.safetensors(family)) > 50 * TOLERANCE


@pytest.mark.parametrize("family", [family for family, spec in tiny.SPECS.items() if spec.rotary])
def test_wrongly_paired_rotation_fails_the_comparison(family, monkeypatch):
    rope = TorchBackend.rope

    def flipped(backend, x, turns, *, interleaved, out=None):
        rope(backend, x, turns, interleaved=not interleaved, out=out)

    monkeypatch.setattr(TorchBackend, "rope", flipped)
    assert error(tiny.safetensors(family)) > 50 * TOLERANCE
