"""A model's settings under GGUF's keys.

Invariant: each setting that the family read is written, or shows in the tensors, or has the value
that GGUF's readers assume. Any other would change the model silently, so it is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gguf

from woodstar.runtime.models.config import GGUF_KEYS
from woodstar.runtime.models.layers import rope
from woodstar.tools.convert.survey import Survey
from woodstar.traces.errors import WoodstarError


@dataclass(frozen=True)
class Layout:
    architecture: str
    paired: bool = False  # whether the rows of Q and K are reordered so that rotary pairs adjoin
    assumed: Mapping[str, object] = field(default_factory=dict)


# By family. Each has been checked by a round trip, and by running its GGUF in llama.cpp.
LAYOUTS = {
    "deepseek_v2": Layout("deepseek2"),
    "deepseek_v3": Layout("deepseek2"),
    "deepseek_v32": Layout("deepseek32"),
    "glm4_moe_lite": Layout("deepseek2"),
    "glm_moe_dsa": Layout("glm-dsa"),
    "granitemoe": Layout("granitemoe", paired=True),
    "mixtral": Layout("llama", paired=True),
    "olmoe": Layout("olmoe", assumed={"norm_topk_prob": False}),
    "qwen3_moe": Layout("qwen3moe", assumed={"norm_topk_prob": True}),
}
_ASSUMED = {"rope_interleave": True, "routed_scaling_factor": 1.0, "sliding_window": 0}
_SHOWN_ELSEWHERE = {
    *("attention_bias", "mlp_bias", "tie_word_embeddings", "mlp_layer_types"),
    *("indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
    *("topk_method", "use_sliding_window", "qk_nope_head_dim", "v_head_dim"),
}


def gguf_settings(found: Survey, layout: Layout) -> dict[str, Any]:
    keys = {**GGUF_KEYS, **found.family.gguf_keys, "vocab_size": "vocab_size"}
    assumed, settings = {**_ASSUMED, **layout.assumed}, {}
    for key, value in found.settings.items():
        if key in keys:
            settings[keys[key]] = value
        elif not (key in _SHOWN_ELSEWHERE or key.startswith(("rope_scaling.", "rope_parameters."))):
            _require(found, key, value == assumed.get(key))
    settings |= _rope(found)
    if "kv_lora_rank" in found.settings:
        settings |= _latent(found)
    else:
        widths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        settings |= dict.fromkeys(widths, found.settings["head_dim"])
    named = {f"{layout.architecture}.{key}": value for key, value in settings.items()}
    return dict(sorted(named.items()))


def _require(found: Survey, key: str, expressible: bool) -> None:
    if not expressible:
        raise WoodstarError(
            f"{found.config.model} cannot be converted: GGUF has no way to say that "
            f"{key} is {found.settings[key]!r:.80}"
        )


def _rope(found: Survey) -> dict[str, Any]:
    name = found.config.rope_key
    read = {key.removeprefix(f"{name}."): value for key, value in found.settings.items()}
    values = {"rope_theta": found.settings[f"{name}.rope_theta"]}
    if read.get("rope_type", read.get("type")) == "yarn":
        whole = read["mscale_all_dim"]
        _require(found, f"{name}.truncate", read["truncate"])
        given = found.config.section(name)
        _require(found, f"{name}.attention_factor", "attention_factor" not in given)
        _require(found, f"{name}.mscale", not whole or read["mscale"] == whole)
        _require(found, f"{name}.mscale_all_dim", not whole or "kv_lora_rank" in read)
        copied = ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow")
        values |= {key: read[key] for key in copied} | {"rope_type": "yarn"}
        if whole:
            values["mscale_all_dim"] = whole / 10
    return {rope.GGUF_KEYS[key]: value for key, value in values.items()}


def _latent(found: Survey) -> dict[str, Any]:
    """GGUF describes latent attention as one head of keys and values, as wide as the latent."""

    def layers_with(role: str) -> list[bool]:
        return [f"blk.{layer}.{role}" in found.tensors for layer in range(found.config.layers)]

    read, dense = found.settings, layers_with("ffn_gate.weight")
    _require(found, "mlp_layer_types", dense == sorted(dense, reverse=True))
    gating = "SIGMOID" if any(layers_with("exp_probs_b.bias")) else "SOFTMAX"
    settings: dict[str, Any] = {
        "attention.head_count_kv": 1,
        "attention.key_length": read["kv_lora_rank"] + read["qk_rope_head_dim"],
        "attention.value_length": read["kv_lora_rank"],
        "attention.key_length_mla": read["qk_nope_head_dim"] + read["qk_rope_head_dim"],
        "attention.value_length_mla": read["v_head_dim"],
        "expert_gating_func": gguf.ExpertGatingFuncType[gating].value,
        "leading_dense_block_count": sum(dense),
    }
    if found.family.name == "glm_moe_dsa":
        settings["attention.indexer.types"] = layers_with("indexer.attn_k.weight")
    return settings
