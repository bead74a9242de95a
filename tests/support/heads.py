"""Tiny checkpoints with a multi-token prediction head, under the names that their makers use."""

import functools
import re
import tempfile
from pathlib import Path

import numpy as np

from tests.support import tiny

LATENT = ("deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "glm4_moe")
QWEN = ("qwen3_5_moe_text", "qwen3_next", "qwen4_exp_text")
FAMILIES = (*LATENT, *QWEN, "deepseek_v4")


def _layer(tensors, index):
    found = (re.fullmatch(rf"(?:model\.)?layers\.{index}\.(.*)", name) for name in tensors)
    return {match[1]: tensors[match[0]] for match in found if match}


def head_weights(c):
    """Its layer is like the model's last, with other weights."""
    family, hidden, layers = c["model_type"], c["hidden_size"], c["num_hidden_layers"]
    other, rng = tiny.weights(c, seed=7), np.random.default_rng(7)
    block = _layer(other, layers - 1)

    def norm(width=hidden):
        return (family not in QWEN) + 0.2 * rng.standard_normal(width, np.float32)

    def matrix(inputs=hidden):
        return rng.standard_normal((hidden, inputs), np.float32) / np.float32(inputs**0.5)

    if family in LATENT:
        block |= {name: x for name, x in _layer(other, 0).items() if ".indexer." in name}
        block |= {f"{name}.weight": norm() for name in ("enorm", "hnorm", "shared_head.norm")}
        block["eh_proj.weight"] = matrix(2 * hidden)
        return {f"model.layers.{layers}.{name}": x for name, x in block.items()}
    if family == "deepseek_v4":
        block = {n: x for n, x in block.items() if not re.search("compressor|indexer", n)}
        block |= {name: x for name, x in other.items() if name.startswith("hc_head")}
        block |= {f"{name}.weight": norm() for name in ("enorm", "hnorm", "norm")}
        block |= {f"{name}_proj.weight": matrix() for name in "eh"}
        return {f"mtp.0.{name}": x for name, x in block.items()}
    own = {f"layers.0.{name}": x for name, x in block.items()}
    own["pre_fc_norm_embedding.weight"] = norm()
    own["pre_fc_norm_hidden.weight"] = norm(c.get("hc_count", 1) * hidden)
    if "hc_count" in c:
        own |= {n.removeprefix("model."): x for n, x in other.items() if "connection_mixer" in n}
        own |= {f"fc_{name}.weight": matrix() for name in ("embedding", "hidden")}
    else:
        own |= {"fc.weight": matrix(2 * hidden), "norm.weight": norm()}
    return {f"mtp.{name}": x for name, x in own.items()}


def config(family, **overrides):
    key = "mtp_num_hidden_layers" if family in QWEN else "num_nextn_predict_layers"
    return tiny.config(family, **{key: 1} | overrides)


def write(folder, c, *, beside=False):
    """With `beside`, the head is in mtp.safetensors."""
    if not beside:
        return tiny.write_safetensors(folder, c, tiny.weights(c) | head_weights(c))
    tiny.write_safetensors(folder, c, head_weights(c))
    (folder / "model.safetensors").rename(folder / "mtp.safetensors")
    return tiny.write_safetensors(folder, c, tiny.weights(c))


@functools.cache
def safetensors(family):
    return write(Path(tempfile.mkdtemp(dir=tiny._root())) / family, config(family))


def predictions(bare, ids, prefilled):
    """The head's logits at each position past a prefill, and for the last id fed once more."""
    hidden, rows = {}, []
    for start, stop in ((0, prefilled // 3), (prefilled // 3, prefilled)):
        bare.step([(0, start, ids[start:stop])], wanted=[], hidden=hidden)
    for position, token in enumerate(ids[prefilled:], prefilled):
        batch = bare.batch([(0, position, [token])], hidden=dict(hidden))
        rows.append(bare.model.predict(batch, own=False, shortlist=False).copy())
        own = batch.hidden[0] * 1
        bare.step([(0, position, [token])], hidden=hidden)
    batch.placement.positions[0] += 1
    batch.hidden[0] = own
    return np.array([*rows, bare.model.predict(batch, own=True, shortlist=False)])
