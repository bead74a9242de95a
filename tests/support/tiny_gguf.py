"""Write a tiny checkpoint as GGUF, laid out as llama.cpp's converter does, without llama.cpp."""

import re

import gguf
import numpy as np

from tests.support import tiny_tokenizer

_ARCHITECTURES = {
    "granitemoe": "granitemoe",
    "deepseek_v32": "deepseek32",
    "glm_moe_dsa": "glm-dsa",
}
_KEYS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "first_k_dense_replace": "leading_dense_block_count",
    "hidden_size": "embedding_length",
    "index_head_dim": "attention.indexer.key_length",
    "index_n_heads": "attention.indexer.head_count",
    "index_topk": "attention.indexer.top_k",
    "intermediate_size": "feed_forward_length",
    "kv_lora_rank": "attention.kv_lora_rank",
    "logits_scaling": "logit_scale",
    "max_position_embeddings": "context_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_group": "expert_group_count",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "norm_topk_prob": "expert_weights_norm",
    "num_attention_heads": "attention.head_count",
    "num_experts_per_tok": "expert_used_count",
    "num_hidden_layers": "block_count",
    "num_key_value_heads": "attention.head_count_kv",
    "num_local_experts": "expert_count",
    "q_lora_rank": "attention.q_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "residual_multiplier": "residual_scale",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "routed_scaling_factor": "expert_weights_scale",
    "topk_group": "expert_group_used_count",
    "vocab_size": "vocab_size",
}
_MIXED = ("Q8_0", "Q5_0", "Q8_0", "Q4_0", "Q8_0")


def _metadata(c, split):
    values = {name: c[key] for key, name in _KEYS.items() if c.get(key) is not None}
    if "kv_lora_rank" in c:
        suffix = "_mla" if split else ""
        values[f"attention.key_length{suffix}"] = c["qk_nope_head_dim"] + c["qk_rope_head_dim"]
        values[f"attention.value_length{suffix}"] = c["v_head_dim"]
    if c.get("scoring_func") == "sigmoid":
        values["expert_gating_func"] = 2
    if c.get("indexer_types"):
        values["attention.indexer.types"] = [kind == "full" for kind in c["indexer_types"]]
    if yarn := c.get("rope_scaling"):
        values["rope.scaling.type"] = "yarn"
        values["rope.scaling.factor"] = yarn["factor"]
        values["rope.scaling.original_context_length"] = yarn["original_max_position_embeddings"]
        values["rope.scaling.yarn_log_multiplier"] = 0.1 * yarn["mscale_all_dim"]
    return values


def _rearranged(c, tensors, split):
    """Tensors in GGUF's layout, under names that the gguf package can translate."""
    heads = c["num_attention_heads"]
    for name, values in tensors.items():
        if c["model_type"] == "granitemoe" and re.search(r"\.[qk]_proj", name):
            count = heads if "q_proj" in name else c["num_key_value_heads"]
            halves = values.reshape(count, 2, -1, *values.shape[1:])
            yield name, halves.swapaxes(1, 2).reshape(values.shape)
        elif "input_linear" in name:
            for role, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                yield re.sub(r"block_sparse.*", f"mlp.experts.{role}_proj.weight", name), half
        elif ".experts.0." in name:
            pattern = name.replace(".experts.0.", ".experts.{}.")
            each = [tensors[pattern.format(expert)] for expert in range(c["n_routed_experts"])]
            yield pattern.replace("{}.", ""), np.stack(each)
        elif "kv_b_proj" in name and split:
            by_head = values.reshape(heads, -1, c["kv_lora_rank"])
            keys, rest = np.split(by_head, [c["qk_nope_head_dim"]], axis=1)
            yield name.replace("kv_b", "k_b"), keys.swapaxes(1, 2)
            yield name.replace("kv_b", "v_b"), rest
        elif ".experts." not in name:
            yield name.replace("correction_bias", "correction.bias"), values


def write_gguf(path, c, tensors, format, *, split=True, metadata=None):
    """`split=False` keeps attn_kv_b whole, as older files do. `metadata` overrides keys."""
    architecture = _ARCHITECTURES.get(c["model_type"], "deepseek2")
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (_metadata(c, split) | (metadata or {})).items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else kind
            writer.add_key_value(f"{architecture}.{key}", value, kind)
    tokens = tiny_tokenizer.TOKENS
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in tiny_tokenizer.CONTROLS else 1 for token in tokens])
    writer.add_token_merges(tiny_tokenizer.MERGES)
    writer.add_bos_token_id(tiny_tokenizer.BOS_ID)
    writer.add_eos_token_id(tiny_tokenizer.EOS_ID)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tiny_tokenizer.CHAT_TEMPLATE)

    granite = architecture == "granitemoe"
    table = gguf.MODEL_ARCH.GRANITE_MOE if granite else gguf.MODEL_ARCH.GLM_DSA
    names = gguf.get_tensor_name_map(table, c["num_hidden_layers"])
    for index, (name, values) in enumerate(_rearranged(c, tensors, split)):
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        chosen = _MIXED[index % len(_MIXED)] if format == "mixed" else format
        kind = gguf.GGMLQuantizationType[chosen]
        if values.ndim == 1 or "gate_inp" in name or values.shape[-1] % 32:
            kind = gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
