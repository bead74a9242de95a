"""What the shared suites cannot reach: published block sizes, official files and hash routing."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.support import tiny
from tests.support.bare import Bare, prompt, reference_logits, reference_model, transformers_model
from tests.support.families.deepseek_v4 import OFFICIAL, PUBLISHED_BLOCKS
from woodstar.runtime.backends.torch.backend import TorchBackend
from woodstar.runtime.backends.torch.extensions import compression, hyper
from woodstar.traces.errors import WoodstarError

V4, TOLERANCE = "deepseek_v4", 2e-4
IDS = prompt(400)  # three blocks of 128, and two tiles
TABLE = "layers.0.ffn.gate.tid2eid"


def error(path, reference, backend="torch"):
    logits = Bare(path, backend).logits(IDS, chunk=300)
    return np.abs(logits - reference_logits(reference, IDS)).max()


def edited(folder, edit, **options):
    config = tiny.config(V4, **options)
    tensors = tiny.weights(config)
    edit(tensors)
    return tiny.write_safetensors(folder, config, tensors)


def test_published_window_and_blocks(backend):
    folder = tiny.safetensors(V4, **PUBLISHED_BLOCKS)
    assert error(folder, folder, backend) < TOLERANCE


def swapped_carry(gates):
    gates[:, 8:] = gates[:, 8:].unflatten(1, (4, 4)).mT.flatten(1).clone()
    return gates


@pytest.mark.parametrize(
    ("owner", "name", "mutant"),
    [
        (compression.Operations, "unrotate", lambda f, s, x, turns: f(s, x, turns[:1])),
        (compression.Operations, "pool", lambda f, s, x, bias, *a: f(s, x, bias.roll(1, 0), *a)),
        (compression.Operations, "pool", lambda f, s, x, b, *a: f(s, x.flip(2), b.flip(1), *a)),
        (hyper.Operations, "scatter", lambda f, s, a, x, gates: f(s, a, x, swapped_carry(gates))),
        (TorchBackend, "route", lambda f, s, x, router, given: f(s, x, router)),
        (TorchBackend, "attend", lambda f, *a, **k: f(*a, **k | {"sinks": None})),
        (TorchBackend, "select", lambda f, s, c, q, w, *a: f(s, c, q, w.abs(), *a)),
        (
            TorchBackend,
            "expert_sums",
            lambda f, s, x, r, shape, *a, **k: f(
                s, x, r, replace(shape, gate=type(shape.gate)()), *a, **k
            ),
        ),
    ],
    ids=["unrotate", "block-bias", "overlap", "carry", "hash", "sinks", "indexer", "clamp"],
)
def test_a_wrong_operation_fails_the_comparison(owner, name, mutant, monkeypatch):
    right, folder = getattr(owner, name), tiny.safetensors(V4, **PUBLISHED_BLOCKS)
    monkeypatch.setattr(owner, name, lambda *a, **k: mutant(right, *a, **k))
    assert error(folder, folder) > 50 * TOLERANCE


def test_official_formats_mean_what_transformers_reads_from_them(backend, monkeypatch):
    import torch
    from transformers.quantizers import quantizer_finegrained_fp8 as quantiser

    monkeypatch.setattr(
        quantiser, "is_accelerate_available", lambda: True
    )  # dequantising needs none
    sizes = {"hidden_size": 256, "q_lora_rank": 128, "o_lora_rank": 128, "head_dim": 128}
    folder = tiny.safetensors(V4, moe_intermediate_size=128, **sizes, **OFFICIAL)
    expected = transformers_model(folder)(torch.tensor([IDS[:70]]), use_cache=False).logits[0]
    bare = Bare(folder, backend)
    assert bare.architecture.formats == {"F32", "FP8_E8M0", "FP4"}
    np.testing.assert_allclose(bare.logits(IDS[:70]), expected, atol=TOLERANCE, rtol=0)


def test_files_as_transformers_saves_them_by_default(tmp_path):
    folder = tiny.safetensors(V4, **PUBLISHED_BLOCKS)
    reference_model(folder).save_pretrained(tmp_path)
    assert "compress_ratios" not in json.loads((tmp_path / "config.json").read_text())
    assert error(tmp_path, folder) < TOLERANCE


def test_layers_for_multi_token_prediction_are_ignored(tmp_path):
    extra = {"mtp.0.e_proj.weight": np.ones((64, 64), np.float32)}
    folder = edited(tmp_path, lambda tensors: tensors.update(extra), **PUBLISHED_BLOCKS)
    assert error(folder, tiny.safetensors(V4, **PUBLISHED_BLOCKS)) < TOLERANCE


def test_hashed_layers_are_prefetched_exactly():
    bare = Bare(tiny.safetensors(V4, num_hash_layers=3))
    bare.pager.looks_ahead = True
    bare.step([(0, 0, IDS[:20])], wanted=[4, 19])
    routes = {(call, layer): found for call, layer, found, _ in bare.pager.calls}
    for layer, rows in ((1, 20), (2, 2)):
        assert len(routes["fetch", layer]) == rows
        np.testing.assert_array_equal(routes["lookahead", layer], routes["fetch", layer])


def test_a_table_may_name_an_expert_twice(tmp_path, backend):
    folder = edited(tmp_path, lambda tensors: tensors.update({TABLE: tensors[TABLE] // 4}))
    assert error(folder, folder, backend) < TOLERANCE


@pytest.mark.parametrize("expert", [-1, 12, 2**32])
def test_a_table_that_names_no_expert_is_refused(expert, tmp_path):
    folder = edited(tmp_path, lambda tensors: tensors[TABLE].put(100, expert))
    with pytest.raises(WoodstarError, match="routing table of layer 0"):
        Bare(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("compress_ratios", [0, 2, 4]),
        ("compress_ratios", [0, 0, 0]),
        ("compress_ratios", [0, [4], 4]),
        ("compress_ratios", [4]),
        ("head_dim", 8),
        ("hc_mult", 17),
        ("n_shared_experts", 2),
        ("norm_topk_prob", False),
        ("o_groups", 3),
        ("scoring_func", "softmax"),
        ("swiglu_limit", 0),
    ],
)
def test_settings_that_are_not_computed_are_refused_by_name(key, value, tmp_path):
    folder = edited(tmp_path, lambda _: None)
    (folder / "config.json").write_text(json.dumps(tiny.config(V4, **{key: value})))
    with pytest.raises(WoodstarError, match=f"the setting {key} "):
        Bare(folder)


def test_gguf_with_a_limit_for_each_layer_is_refused(tmp_path):
    config, limits = tiny.config(V4), {"swiglu_clamp_exp": [1.5, 1.5, 2.0]}
    path = tiny.write_gguf(
        tmp_path / "m.gguf", config, tiny.weights(config), "F32", metadata=limits
    )
    with pytest.raises(WoodstarError, match="swiglu_clamp_exp"):
        Bare(path)
