"""What only Inkling has: its names and nested config, its audio tower, and paged shared experts."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import tiny
from tests.support.bare import Bare, prompt, reference_logits, reference_model
from tests.support.families.inkling import AUDIO_TOKEN, nested
from woodstar.runtime.backends.torch.backend import TorchBackend
from woodstar.runtime.checkpoint import open_checkpoint
from woodstar.runtime.models import describe
from woodstar.runtime.models.step import TILE
from woodstar.traces.errors import WoodstarError

FAMILY, IDS, TOLERANCE = "inkling_mm_model", prompt(70), 2e-4


def error(folder):
    return np.abs(Bare(folder).logits(IDS) - reference_logits(tiny.safetensors(FAMILY), IDS)).max()


def test_the_published_config_keeps_the_language_model_in_a_section(tmp_path):
    config = tiny.config(FAMILY)
    tensors = tiny.weights(config) | {"model.mtp.layers.0.embed_norm.weight": np.ones(64, "f4")}
    folder = tiny.write_safetensors(tmp_path, config, tensors)
    (folder / "config.json").write_text(json.dumps(nested(config)))
    assert error(folder) < TOLERANCE


def test_transformers_restores_these_names_and_its_own_config_keys_are_read(tmp_path):
    reference_model(tiny.safetensors(FAMILY)).save_pretrained(tmp_path)
    saved = open_checkpoint(tmp_path)
    shapes = {name: tensor.shape for name, tensor in saved.tensors.items()}
    assert shapes == tiny.SPECS[FAMILY].shapes(tiny.config(FAMILY))
    assert "dense_intermediate_size" not in saved.config["text_config"]
    assert error(tmp_path) < TOLERANCE


def test_frames_of_audio_give_the_logits_of_transformers(backend):
    folder, count = tiny.safetensors(FAMILY), TILE + 9
    codes = np.random.default_rng(0).integers(0, 16, (count, 80), np.uint8)
    ids = [*IDS[:5], *[AUDIO_TOKEN] * count, *IDS[5:9]]
    frames = {row: each.tobytes() for row, each in enumerate(codes, 5)}
    expected = reference_model(folder)(
        torch.tensor([ids]), audio_input_ids=torch.tensor(codes[None]).long(), use_cache=False
    ).logits[0]
    bare = Bare(folder, backend)
    found = bare.step([(0, 0, ids)], frames=frames)
    np.testing.assert_allclose(found, expected, atol=TOLERANCE, rtol=0)
    assert np.abs(bare.logits(ids) - found).max() > 1


def test_an_embedding_that_is_given_is_not_normalised(backend):
    folder, vector = tiny.safetensors(FAMILY), np.linspace(-3, 3, 64, dtype=np.float32)
    reference = reference_model(folder)
    inputs = reference.get_input_embeddings()(torch.tensor([IDS[:8]]))
    inputs[0, 3] = torch.from_numpy(vector)
    found = Bare(folder, backend).step([(0, 0, IDS[:8])], embeddings={3: vector})
    expected = reference(inputs_embeds=inputs, use_cache=False).logits[0]
    np.testing.assert_allclose(found, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("operation", "change"),
    [
        ("attend", lambda named: named | {"distance_bias": None}),
        ("attend", lambda named: named | {"distance_bias": named["distance_bias"][..., :-1]}),
        ("attend", lambda named: named | {"window": max(named["window"] - 1, 0)}),
        ("attend", lambda named: named | {"scale": named["scale"] ** 0.5}),
        ("route", lambda router: replace(router, bias=router.bias.nan_to_num(posinf=0))),
        ("route", lambda router: replace(router, bias=router.bias.where(router.bias.isinf(), 0))),
        ("route", lambda router: replace(router, scoring="softmax")),
    ],
)
def test_wrong_arithmetic_fails_the_comparison(operation, change, monkeypatch):
    attend, route = TorchBackend.attend, TorchBackend.route
    altered = {
        "attend": lambda *given, **named: attend(*given, **change(named)),
        "route": lambda backend, x, router, given: route(backend, x, change(router)),
    }
    monkeypatch.setattr(TorchBackend, operation, altered[operation])
    assert error(tiny.safetensors(FAMILY)) > 50 * TOLERANCE


@pytest.mark.parametrize(
    ("setting", "naming"),
    [
        ({"use_sconv": False}, "use_sconv is False"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ({"audio_config": {"audio_mode": "flow"}}, "audio_config.audio_mode is 'flow'"),
        ({"audio_token_id": 300}, "audio_token_id is 300"),
        ({"swa_num_key_value_heads": 4}, "swa_num_key_value_heads is 4"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(setting, naming):
    checkpoint = open_checkpoint(tiny.safetensors(FAMILY))
    with pytest.raises(WoodstarError, match=naming):
        describe(replace(checkpoint, config=checkpoint.config | setting))
