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
IDS = prompt(70)  # three pages, and three times index_topk
PLAIN_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}

OPTIONS = [
    *((family, {}) for family in tiny.FAMILIES),
    ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}),
    ("granitemoe", {"num_key_value_heads": 4, "num_experts_per_tok": 1, "head_dim": 24}),
    ("granitemoe", {"num_key_value_heads": 1, "rope_scaling": PLAIN_YARN}),
    ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": None, "attention_bias": True}),
    ("deepseek_v2", {"mlp_bias": True, "first_k_dense_replace": 2, "tie_word_embeddings": True}),
    ("deepseek_v2", {"rope_scaling": tiny.YARN | {"mscale": 1.0, "beta_fast": 4, "beta_slow": 2}}),
    ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "attention_bias": True}),
    ("deepseek_v3", {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_scaling": None}),
    ("deepseek_v3", {"rope_scaling": PLAIN_YARN | {"attention_factor": 1.4, "truncate": False}}),
    ("deepseek_v3", {"rope_scaling": tiny.YARN | {"beta_fast": 1.0, "beta_slow": 1.0}}),
    ("deepseek_v3", {"first_k_dense_replace": 0, "rms_norm_eps": 0.05}),
    ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense", "sparse"], "rope_interleave": False}),
    ("glm4_moe_lite", {"rope_parameters": {"rope_type": "default", "rope_theta": 90.0}}),
    ("deepseek_v32", {"index_topk": 128, "attention_bias": True}),
    ("glm_moe_dsa", {"indexer_types": None}),
    ("glm_moe_dsa", {"indexer_types": None, "index_topk_pattern": "FSSF"}),
    ("glm_moe_dsa", {"indexer_types": None, "index_topk_freq": 3, "index_skip_topk_offset": 2}),
]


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


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_absent_settings_take_the_defaults_of_transformers(family, tmp_path):
    optional = {"rms_norm_eps", "rope_theta", "rope_scaling", "hidden_act", "tie_word_embeddings"}
    optional |= {"n_group", "topk_group", "topk_method", "scoring_func", "norm_topk_prob"}
    optional |= {"routed_scaling_factor", "n_shared_experts", "first_k_dense_replace"}
    optional |= {"attention_multiplier", "embedding_multiplier", "residual_multiplier"}
    dense = {"deepseek_v2": 0, "glm4_moe_lite": 1}.get(family, 3)
    shapes = {"num_hidden_layers": 4, "n_routed_experts": 16, "tie_word_embeddings": False}
    shapes["first_k_dense_replace"] = dense
    config = {k: v for k, v in tiny.config(family, **shapes).items() if k not in optional}
    assert error(with_config(tiny.safetensors(family, **shapes), tmp_path, config)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "wrong"),
    [
        ("granitemoe", {"rope_theta": 510.0}),
        ("granitemoe", {"num_experts_per_tok": 4}),
        ("granitemoe", {"attention_multiplier": 0.25}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v2", {"rope_scaling": None}),
        ("deepseek_v2", {"rope_scaling": tiny.YARN | {"beta_fast": 8}}),
        ("deepseek_v2", {"rope_scaling": tiny.YARN | {"mscale": 1.0}}),
        ("deepseek_v3", {"rope_scaling": tiny.YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"topk_group": 3}),
        ("glm4_moe_lite", {"norm_topk_prob": False}),
        ("glm4_moe_lite", {"routed_scaling_factor": 1.4}),
        ("deepseek_v32", {"index_topk": 25}),
        ("deepseek_v32", {"model_type": "glm_moe_dsa"}),  # only the indexer's pairing differs
        ("glm_moe_dsa", {"index_topk": 4096}),
        ("glm_moe_dsa", {"indexer_types": ["full", "shared", "shared", "shared"]}),
    ],
    ids=label,
)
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
        *((family, {"scoring": "softmax"}) for family in tiny.FAMILIES[2:]),
        *((family, {"bias": None}) for family in tiny.FAMILIES[2:]),
    ],
    ids=label,
)
def test_a_wrong_router_fails_the_comparison(family, wrong, monkeypatch):
    route = TorchBackend.route
    monkeypatch.setattr(TorchBackend, "route", lambda b, x, r: route(b, x, replace(r, **wrong)))
    assert error(tiny.safetensors(family)) > 50 * TOLERANCE


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_wrongly_paired_rotation_fails_the_comparison(family, monkeypatch):
    rope = TorchBackend.rope

    def flipped(backend, x, turns, *, interleaved, out=None):
        rope(backend, x, turns, interleaved=not interleaved, out=out)

    monkeypatch.setattr(TorchBackend, "rope", flipped)
    assert error(tiny.safetensors(family)) > 50 * TOLERANCE
