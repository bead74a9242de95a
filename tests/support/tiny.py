"""Tiny random checkpoints of every family, written in a few milliseconds with no torch.

    tiny.safetensors("deepseek_v3")                      a folder, with tokenizer and chat template
    tiny.safetensors("granitemoe", seed=1, num_hidden_layers=4)      any config key overrides
    tiny.gguf("granitemoe")                              a file of mixed Q8_0, Q5_0 and Q4_0

Paths are cached for the test run and shared between tests: copy one before changing it.
Every norm, bias and router is random, so that leaving one out changes the logits.
"""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import gguf as ggml
import numpy as np

from tests.support import tiny_tokenizer
from tests.support.tiny_gguf import write_gguf

_COMMON = {
    "vocab_size": len(tiny_tokenizer.TOKENS),
    "eos_token_id": tiny_tokenizer.EOS_ID,
    "bos_token_id": tiny_tokenizer.BOS_ID,
    "hidden_size": 64,
    "hidden_act": "silu",
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}
_LATENT = _COMMON | {
    "num_key_value_heads": 4,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "routed_scaling_factor": 1.5,
    "n_group": 4,
    "topk_group": 2,
}
_SIGMOID = _LATENT | {"norm_topk_prob": True, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_UNGROUPED = _LATENT | {"norm_topk_prob": True, "n_group": 1, "topk_group": 1}
_INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 24}
YARN = {
    "type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 512,
    "mscale": 0.707,
    "mscale_all_dim": 0.707,
}

CONFIGS = {
    "granitemoe": _COMMON
    | {
        "architectures": ["GraniteMoeForCausalLM"],
        "num_key_value_heads": 2,
        "intermediate_size": 32,
        "num_local_experts": 12,
        "attention_multiplier": 0.3,
        "embedding_multiplier": 1.5,
        "residual_multiplier": 0.8,
        "logits_scaling": 1.25,
        "tie_word_embeddings": True,
    },
    "deepseek_v2": _LATENT
    | {
        "architectures": ["DeepseekV2ForCausalLM"],
        "topk_method": "group_limited_greedy",
        "n_shared_experts": 2,
        "rope_scaling": YARN,
    },
    "deepseek_v3": _SIGMOID | {"architectures": ["DeepseekV3ForCausalLM"], "rope_scaling": YARN},
    "glm4_moe_lite": _UNGROUPED | {"architectures": ["Glm4MoeLiteForCausalLM"]},
    "deepseek_v32": _SIGMOID
    | _INDEXER
    | {"architectures": ["DeepseekV32ForCausalLM"], "rope_scaling": YARN},
    "glm_moe_dsa": _UNGROUPED
    | _INDEXER
    | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "num_hidden_layers": 4,
        "indexer_types": ["full", "shared", "full", "shared"],
    },
}
FAMILIES = tuple(CONFIGS)


def config(family, **overrides):
    return {"model_type": family} | CONFIGS[family] | overrides


def _granite_layer(c, index):
    hidden, inner, experts = c["hidden_size"], c["intermediate_size"], c["num_local_experts"]
    width = c.get("head_dim", hidden // c["num_attention_heads"])
    q, kv = c["num_attention_heads"] * width, c["num_key_value_heads"] * width
    for name, shape in {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden)}.items():
        yield from _linear(f"self_attn.{name}_proj", shape, c.get("attention_bias"))
    yield from _linear("self_attn.o_proj", (hidden, q), c.get("attention_bias"))
    yield "block_sparse_moe.router.layer.weight", (experts, hidden)
    yield "block_sparse_moe.input_linear.weight", (experts, 2 * inner, hidden)
    yield "block_sparse_moe.output_linear.weight", (experts, hidden, inner)


def _latent_layer(c, index):
    hidden, heads, bias = c["hidden_size"], c["num_attention_heads"], c.get("attention_bias")
    rank, query_rank, value = c["kv_lora_rank"], c["q_lora_rank"], c["v_head_dim"]
    plain, rotary = c["qk_nope_head_dim"], c["qk_rope_head_dim"]
    if query_rank:
        yield from _linear("self_attn.q_a_proj", (query_rank, hidden), bias)
        yield "self_attn.q_a_layernorm.weight", (query_rank,)
        yield "self_attn.q_b_proj.weight", (heads * (plain + rotary), query_rank)
    else:
        yield "self_attn.q_proj.weight", (heads * (plain + rotary), hidden)
    yield from _linear("self_attn.kv_a_proj_with_mqa", (rank + rotary, hidden), bias)
    yield "self_attn.kv_a_layernorm.weight", (rank,)
    yield "self_attn.kv_b_proj.weight", (heads * (plain + value), rank)
    yield from _linear("self_attn.o_proj", (hidden, heads * value), bias)
    if "index_topk" in c and (not c.get("indexer_types") or c["indexer_types"][index] == "full"):
        width = c["index_head_dim"]
        yield "self_attn.indexer.wq_b.weight", (c["index_n_heads"] * width, query_rank)
        yield "self_attn.indexer.wk.weight", (width, hidden)
        yield from _linear("self_attn.indexer.k_norm", (width,), True)
        yield "self_attn.indexer.weights_proj.weight", (c["index_n_heads"], hidden)

    kinds = c.get("mlp_layer_types")
    if kinds[index] == "dense" if kinds else index < c["first_k_dense_replace"]:
        yield from _swiglu("mlp", hidden, c["intermediate_size"], c.get("mlp_bias"))
        return
    inner, experts = c["moe_intermediate_size"], c["n_routed_experts"]
    yield "mlp.gate.weight", (experts, hidden)
    if c["model_type"] != "deepseek_v2":
        yield "mlp.gate.e_score_correction_bias", (experts,)
    for expert in range(experts):
        yield from _swiglu(f"mlp.experts.{expert}", hidden, inner)
    if shared := c["n_shared_experts"]:
        yield from _swiglu("mlp.shared_experts", hidden, shared * inner, c.get("mlp_bias"))


def _linear(name, shape, bias):
    yield f"{name}.weight", shape
    if bias:
        yield f"{name}.bias", shape[:1]


def _swiglu(name, hidden, inner, bias=False):
    yield from _linear(f"{name}.gate_proj", (inner, hidden), bias)
    yield from _linear(f"{name}.up_proj", (inner, hidden), bias)
    yield from _linear(f"{name}.down_proj", (hidden, inner), bias)


def shapes(c):
    """Every tensor of a config, under its published name."""
    hidden = c["hidden_size"]
    layer = _granite_layer if c["model_type"] == "granitemoe" else _latent_layer
    found = {"model.embed_tokens.weight": (c["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not c["tie_word_embeddings"]:
        found["lm_head.weight"] = (c["vocab_size"], hidden)
    norms = [(f"{name}_layernorm.weight", (hidden,)) for name in ("input", "post_attention")]
    for index in range(c["num_hidden_layers"]):
        found |= {f"model.layers.{index}.{n}": shape for n, shape in (*norms, *layer(c, index))}
    return found


def weights(c, seed=0):
    rng = np.random.default_rng(seed)

    def draw(name, shape):
        noise = rng.standard_normal(shape, np.float32)
        if len(shape) > 1:
            return noise * (1.3 * shape[-1] ** -0.5)
        return 0.2 * noise + (0 if name.endswith("bias") else 1)

    return {name: draw(name, shape) for name, shape in shapes(c).items()}


def write_safetensors(folder, c, tensors, format="F32"):
    """Write a whole checkpoint. Vectors stay F32, as routers' biases do in published files."""
    header, blobs, offset = {}, [], 0
    for name, values in tensors.items():
        dtype = format if values.ndim > 1 else "F32"
        blobs.append(ggml.quantize(values, ggml.GGMLQuantizationType[dtype]).tobytes())
        span = [offset, offset := offset + len(blobs[-1])]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(
        b"".join((len(text).to_bytes(8, "little"), text, *blobs))
    )
    (folder / "config.json").write_text(json.dumps(c))
    tiny_tokenizer.write(folder)
    return folder


@functools.cache
def _root():
    root = Path(tempfile.mkdtemp(prefix="woodstar-tiny-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


@functools.cache
def _made(kind, family, format, seed, settings):
    c, place = json.loads(settings), Path(tempfile.mkdtemp(dir=_root())) / f"tiny-{family}"
    if kind == "gguf":
        return write_gguf(place.with_suffix(".gguf"), c, weights(c, seed), format)
    return write_safetensors(place, c, weights(c, seed), format)


def safetensors(family="granitemoe", *, format="F32", seed=0, **overrides):
    """A folder in F32, F16 or BF16."""
    return _made("safetensors", family, format, seed, json.dumps(config(family, **overrides)))


def gguf(family="granitemoe", *, format="mixed", seed=0, **overrides):
    """The same weights as one GGUF file: "mixed", or any format that the gguf package writes."""
    return _made("gguf", family, format, seed, json.dumps(config(family, **overrides)))
