"""What is particular to DeepSeek V4, under GGUF's names."""

import gguf

from woodstar.tools.synth.geometries import Compressed, Shapes


def connection(g: Compressed, role: str, *, writes: bool = True) -> Shapes:
    gates = g.hc_mult * (g.hc_mult + 2 if writes else 1)
    return {
        f"{role}_fn": (gates, g.hc_mult * g.hidden_size),
        f"{role}_base": (gates,),
        f"{role}_scale": (3 if writes else 1,),
    }


def _compressor(g: Compressed, role: str, ratio: int, width: int) -> Shapes:
    outputs = width * (2 if ratio == 4 else 1)
    return {
        f"{role}_kv": (outputs, g.hidden_size),
        f"{role}_gate": (outputs, g.hidden_size),
        f"{role}_ape": (ratio, outputs),
        f"{role}_norm": (width,),
    }


def attention(g: Compressed, layer: int) -> Shapes:
    hidden, queries = g.hidden_size, g.num_attention_heads * g.head_dim
    shapes: Shapes = {
        **connection(g, "hc_attn"),
        "attn_norm": (hidden,),
        "attn_q_a": (g.q_lora_rank, hidden),
        "attn_q_a_norm": (g.q_lora_rank,),
        "attn_q_b": (queries, g.q_lora_rank),
        "attn_kv": (g.head_dim, hidden),
        "attn_kv_a_norm": (g.head_dim,),
        "attn_sinks": (g.num_attention_heads,),
        "attn_output_a": (g.o_groups * g.o_lora_rank, queries // g.o_groups),
        "attn_output_b": (hidden, g.o_groups * g.o_lora_rank),
    }
    if ratio := g.compress_ratios[layer]:
        shapes |= _compressor(g, "attn_compressor", ratio, g.head_dim)
    if ratio == 4:
        shapes |= _compressor(g, "indexer_compressor", ratio, g.index_head_dim)
        shapes["indexer.attn_q_b"] = (g.index_n_heads * g.index_head_dim, g.q_lora_rank)
        shapes["indexer.proj"] = (g.index_n_heads, hidden)
    return shapes


def settings(g: Compressed) -> gguf.GGUFWriter:
    """The gguf package has no methods for most of these."""
    writer = gguf.GGUFWriter(None, "deepseek4")
    counts = {
        "attention.key_length": g.head_dim,
        "attention.value_length": g.head_dim,
        "attention.sliding_window": g.sliding_window,
        "attention.output_group_count": g.o_groups,
        "attention.output_lora_rank": g.o_lora_rank,
        "hyper_connection.count": g.hc_mult,
        "hyper_connection.sinkhorn_iterations": g.hc_sinkhorn_iters,
        "hash_layer_count": g.num_hash_layers,
    }
    for key, value in counts.items():
        writer.add_uint32(f"deepseek4.{key}", value)
    writer.add_float32("deepseek4.hyper_connection.epsilon", 1e-6)
    writer.add_float32("deepseek4.attention.compress_rope_freq_base", 160_000.0)
    writer.add_array("deepseek4.attention.compress_ratios", g.compress_ratios)
    writer.add_array("deepseek4.swiglu_clamp_exp", [10.0] * g.num_hidden_layers)
    return writer
