"""No tensor and no layer is silently dropped: one that is accepted either counts or is not run."""

import random
import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from tests.support import tiny
from tests.support.bare import Bare, prompt
from woodstar.runtime.checkpoint import open_checkpoint
from woodstar.runtime.models import describe
from woodstar.traces.errors import WoodstarError

FILES = [*product(tiny.FAMILIES, [tiny.safetensors]), *product(tiny.GGUF_FAMILIES, [tiny.gguf])]
LAYER = re.compile(r"((?:blk|layers)\.)(\d+)\.")
every_file = pytest.mark.parametrize(("family", "make"), FILES)


def accepted(checkpoint, tensors=(), **settings):
    """The description of the checkpoint with more tensors and other settings, or None."""
    prefix = f"{checkpoint.config['general.architecture']}." if checkpoint.kind == "gguf" else ""
    config = checkpoint.config | {prefix + key: value for key, value in settings.items()}
    try:
        return describe(
            replace(checkpoint, config=config, tensors={**checkpoint.tensors, **dict(tensors)})
        )
    except WoodstarError:
        return None


def moved(name, layer):
    return LAYER.sub(rf"\g<1>{layer}.", name, count=1)


def last_layer(checkpoint):
    last = describe(checkpoint).layers - 1
    return {n: t for n, t in checkpoint.tensors.items() if LAYER.search(n) and moved(n, last) == n}


def announcing_one_more(checkpoint):
    return {"nextn_predict_layers" if checkpoint.kind == "gguf" else "num_nextn_predict_layers": 1}


@every_file
def test_a_stray_tensor_is_refused(family, make):
    checkpoint, rng = open_checkpoint(make(family)), random.Random(0)
    layers, names = describe(checkpoint).layers, sorted(checkpoint.tensors)
    changes = [
        lambda name: moved(name, layers + rng.choice([0, 0, 1, 50])),
        lambda name: f"adapter.{moved(name, rng.randrange(2 * layers))}",
        lambda name: re.sub(r"experts\.\d+", "experts.12", name),
        lambda name: f"{name}.{rng.choice(['lora_a', 'input_scale', 'rotary_emb.inv_freq'])}",
        lambda name: f"{name.rpartition('.')[0]}.{rng.choice(['scale', 'weight_shape'])}",
    ]
    strays = {change(name): name for change in changes for name in rng.sample(names, 8)}
    assert len(strays.keys() - names) > 20
    for stray in strays.keys() - names:
        assert not accepted(checkpoint, {stray: checkpoint.tensors[strays[stray]]}), stray


@every_file
def test_a_layer_that_the_settings_leave_out_is_run_or_refused(family, make):
    checkpoint = open_checkpoint(make(family))
    layers, announced = describe(checkpoint).layers, announcing_one_more(checkpoint)
    count = "block_count" if checkpoint.kind == "gguf" else "num_hidden_layers"
    extra = {moved(name, layers): tensor for name, tensor in last_layer(checkpoint).items()}
    for settings in ({}, announced):
        assert not accepted(checkpoint, extra, **settings)
        assert not accepted(checkpoint, **{count: layers - 1}, **settings)
    found = accepted(checkpoint, **announced)
    assert found is None or found.layers == layers


@every_file
def test_only_a_layer_that_shows_that_it_predicts_ahead_is_excused(family, make):
    checkpoint = open_checkpoint(make(family))
    layers, settings = describe(checkpoint).layers, announcing_one_more(checkpoint)
    extra = {moved(name, layers): tensor for name, tensor in last_layer(checkpoint).items()}
    name, tensor = next(iter(extra.items()))
    prefix = name[: LAYER.search(name).end()]
    if checkpoint.kind == "gguf":
        prefix, settings = f"{prefix}nextn.", settings | {"block_count": layers + 1}
    extra[f"{prefix}eh_proj.weight"] = tensor
    assert accepted(checkpoint, extra, **settings).layers == layers
    assert not accepted(checkpoint, extra | {moved(name, layers + 1): tensor}, **settings)


@every_file
def test_a_bias_that_is_accepted_changes_the_logits(family, make, monkeypatch):
    path = make(family, format="F32")
    checkpoint, ids = open_checkpoint(path), prompt(40)
    plain, tensors = Bare(path).logits(ids), checkpoint.tensors
    noise = max((t for t in tensors.values() if t.format == "F32"), key=lambda t: t.size)
    kinds = {re.sub(r"\d+\.", "", name): name for name in sorted(tensors, reverse=True)}
    for name in kinds.values():  # the first layer's of each kind
        if "visual" in name or "compressor_gate" in name or "wgate" in name:
            continue  # The vision tower is not run, and a softmax cancels a bias on these gates.
        bias, outputs = name.removesuffix(".weight") + ".bias", tensors[name].shape[0]
        more = {bias: replace(noise, shape=(noise.size // 4,)).rows(0, outputs)}
        if bias not in tensors and accepted(checkpoint, more):
            biased = replace(checkpoint, tensors={**tensors, **more})
            monkeypatch.setattr("tests.support.bare.open_checkpoint", lambda _, c=biased: c)
            assert not re.search(r"token_embd|\.embed", bias)
            assert not np.array_equal(Bare(path).logits(ids), plain), bias


def test_packed_weights_do_not_hide_plain_ones_of_the_same_name():
    checkpoint = open_checkpoint(tiny.safetensors("olmoe", quantise="int4"))
    name = "model.layers.0.self_attn.q_proj.weight"
    assert f"{name}_packed" in checkpoint.tensors and accepted(checkpoint)
    plain = open_checkpoint(tiny.safetensors("olmoe")).tensors[name]
    assert not accepted(checkpoint, {name: plain})
