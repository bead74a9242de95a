"""A GGUF of random weights in a given geometry, laid out as llama.cpp's converter would."""

from collections.abc import Iterator
from math import prod
from pathlib import Path

import gguf
import numpy as np

from woodstar.pager.tensors import BLOCKS
from woodstar.runtime.events import Progress
from woodstar.tools.synth.blocks import random_blocks
from woodstar.tools.synth.geometries import Geometry
from woodstar.tools.synth.label import RANDOM_KEY
from woodstar.tools.synth.vocabulary import add_tokenizer
from woodstar.tools.synth.writing import Planned, write_model

Shapes = dict[str, tuple[int, ...]]

SPREAD = 0.02
# A token's own embedding outweighs what the layers add, or all tokens would share a few experts.
EMBEDDING_SPREAD = 4.0


def invent(
    path: Path, name: str, geometry: Geometry, format: str, seed: int, progress: Progress
) -> None:
    writer = gguf.GGUFWriter(None, "glm-dsa" if geometry.index_n_heads else "deepseek2")
    writer.add_name(f"{name} with random weights")
    writer.add_bool(RANDOM_KEY, True)
    _add_settings(writer, geometry)
    add_tokenizer(writer, geometry.vocab_size)
    write_model(path, writer, list(tensors(geometry, format, seed)), progress)


def tensors(g: Geometry, format: str, seed: int) -> Iterator[Planned]:
    random = np.random.default_rng(seed)
    table = (g.vocab_size, g.hidden_size)
    shapes: Shapes = {"token_embd": table, "output_norm": table[1:], "output": table}
    for layer in range(g.num_hidden_layers):
        own = _attention(g) | _feed_forward(g, dense=layer < g.first_k_dense_replace)
        shapes |= {f"blk.{layer}.{role}": shape for role, shape in own.items()}
    for role, shape in shapes.items():
        name, stored = role if role.endswith(".bias") else f"{role}.weight", _format(role, format)
        if len(shape) == 1:
            vector = np.full(shape, name.endswith(".weight"), np.float32)  # norms 1, biases 0
            yield Planned(name, "F32", shape, [vector.view(np.uint8)])
            continue
        if shape[-1] % BLOCKS[stored][0]:  # a row must be whole blocks
            stored = "Q8_0" if stored == "Q6_K" else "Q5_0"
        spread = EMBEDDING_SPREAD if role == "token_embd" else SPREAD
        yield Planned(name, stored, shape, random_blocks(stored, prod(shape), spread, random))


def _format(role: str, format: str) -> str:
    """Q4_K_M is a mix, close to that of published files."""
    if role.endswith(("ffn_gate_inp", "indexer.proj")):
        return "F32"
    if format != "Q4_K_M":
        return format
    if role.endswith(("attn_kv_a_mqa", "attn_k_b", "attn_v_b")):
        return "Q8_0"
    wider = role == "output" or ("ffn_down" in role and int(role.split(".")[1]) % 2)
    return "Q6_K" if wider else "Q4_K"


def _attention(g: Geometry) -> Shapes:
    hidden, heads, rank = g.hidden_size, g.num_attention_heads, g.kv_lora_rank
    queries = heads * (g.qk_nope_head_dim + g.qk_rope_head_dim)
    shapes: Shapes = {
        "attn_norm": (hidden,),
        "attn_kv_a_mqa": (rank + g.qk_rope_head_dim, hidden),
        "attn_kv_a_norm": (rank,),
        "attn_k_b": (heads, rank, g.qk_nope_head_dim),
        "attn_v_b": (heads, g.v_head_dim, rank),
        "attn_output": (hidden, heads * g.v_head_dim),
    }
    if not g.q_lora_rank:
        return shapes | {"attn_q": (queries, hidden)}
    shapes["attn_q_a"], shapes["attn_q_b"] = (g.q_lora_rank, hidden), (queries, g.q_lora_rank)
    shapes["attn_q_a_norm"] = (g.q_lora_rank,)
    if g.index_n_heads:
        shapes["indexer.attn_k"] = (g.index_head_dim, hidden)
        shapes["indexer.attn_q_b"] = (g.index_n_heads * g.index_head_dim, g.q_lora_rank)
        shapes["indexer.proj"] = (g.index_n_heads, hidden)
        shapes["indexer.k_norm"] = shapes["indexer.k_norm.bias"] = (g.index_head_dim,)
    return shapes


def _feed_forward(g: Geometry, *, dense: bool) -> Shapes:
    hidden, experts = g.hidden_size, g.n_routed_experts

    def swiglu(suffix: str, inner: int, *count: int) -> Shapes:
        up, down = (*count, inner, hidden), (*count, hidden, inner)
        return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}

    if dense:
        return {"ffn_norm": (hidden,), **swiglu("", g.intermediate_size)}
    return {
        "ffn_norm": (hidden,),
        "ffn_gate_inp": (experts, hidden),
        **({"exp_probs_b.bias": (experts,)} if g.scoring_func == "sigmoid" else {}),
        **swiglu("_exps", g.moe_intermediate_size, experts),
        **swiglu("_shexp", g.moe_intermediate_size * g.n_shared_experts),
    }


def _add_settings(writer: gguf.GGUFWriter, g: Geometry) -> None:
    sigmoid = g.scoring_func == "sigmoid"
    writer.add_vocab_size(g.vocab_size)
    writer.add_context_length(g.max_position_embeddings)
    writer.add_block_count(g.num_hidden_layers)
    writer.add_embedding_length(g.hidden_size)
    writer.add_layer_norm_rms_eps(1e-6)

    writer.add_head_count(g.num_attention_heads)
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(g.q_lora_rank)
    writer.add_kv_lora_rank(g.kv_lora_rank)
    writer.add_key_length(g.kv_lora_rank + g.qk_rope_head_dim)
    writer.add_value_length(g.kv_lora_rank)
    writer.add_key_length_mla(g.qk_nope_head_dim + g.qk_rope_head_dim)
    writer.add_value_length_mla(g.v_head_dim)
    writer.add_rope_dimension_count(g.qk_rope_head_dim)
    writer.add_rope_freq_base(10_000.0)
    if g.index_n_heads:
        writer.add_indexer_head_count(g.index_n_heads)
        writer.add_indexer_key_length(g.index_head_dim)
        writer.add_indexer_top_k(g.index_topk)

    writer.add_leading_dense_block_count(g.first_k_dense_replace)
    writer.add_feed_forward_length(g.intermediate_size)
    writer.add_expert_feed_forward_length(g.moe_intermediate_size)
    writer.add_expert_count(g.n_routed_experts)
    writer.add_expert_shared_count(g.n_shared_experts)
    writer.add_expert_used_count(g.num_experts_per_tok)
    writer.add_expert_group_count(g.n_group)
    writer.add_expert_group_used_count(g.topk_group)
    writer.add_expert_weights_scale(g.routed_scaling_factor)
    writer.add_expert_weights_norm(sigmoid)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType[g.scoring_func.upper()])
