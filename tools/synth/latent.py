"""What is particular to a model with latent attention, under GGUF's names."""

import gguf

from woodstar.tools.synth.geometries import Latent, Shapes


def attention(g: Latent) -> Shapes:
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


def settings(g: Latent) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, "glm-dsa" if g.index_n_heads else "deepseek2")
    writer.add_kv_lora_rank(g.kv_lora_rank)
    writer.add_key_length(g.kv_lora_rank + g.qk_rope_head_dim)
    writer.add_value_length(g.kv_lora_rank)
    writer.add_key_length_mla(g.qk_nope_head_dim + g.qk_rope_head_dim)
    writer.add_value_length_mla(g.v_head_dim)
    writer.add_leading_dense_block_count(g.first_k_dense_replace)
    writer.add_feed_forward_length(g.intermediate_size)
    return writer
