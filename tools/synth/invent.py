"""A GGUF of random weights in a given geometry, laid out as llama.cpp's converter would."""

from collections.abc import Iterator
from math import prod
from pathlib import Path

import gguf
import numpy as np

from woodstar.pager.tensors import BLOCKS
from woodstar.runtime.events import Progress
from woodstar.tools.synth import compressed, latent
from woodstar.tools.synth.blocks import Bytes, random_blocks
from woodstar.tools.synth.geometries import Compressed, Geometry, Latent, Shapes
from woodstar.tools.synth.label import RANDOM_KEY
from woodstar.tools.synth.vocabulary import add_tokenizer
from woodstar.tools.synth.writing import Planned, write_model

SPREAD = 0.02
# A token's own embedding outweighs what the layers add, or all tokens would share a few experts.
EMBEDDING_SPREAD = 4.0
_TABLE_ROWS = 4096
_GATING = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}


def invent(
    path: Path, name: str, g: Latent | Compressed, format: str, seed: int, progress: Progress
) -> None:
    writer = latent.settings(g) if isinstance(g, Latent) else compressed.settings(g)
    writer.add_name(f"{name} with random weights")
    writer.add_bool(RANDOM_KEY, True)
    _add_settings(writer, g)
    add_tokenizer(writer, g.vocab_size)
    write_model(path, writer, list(tensors(g, format, seed)), progress)


def tensors(g: Latent | Compressed, format: str, seed: int) -> Iterator[Planned]:
    random = np.random.default_rng(seed)
    table = (g.vocab_size, g.hidden_size)
    shapes: Shapes = {"token_embd": table, "output_norm": table[1:], "output": table}
    if isinstance(g, Compressed):
        shapes |= compressed.connection(g, "output_hc", writes=False)
    for layer in range(g.num_hidden_layers):
        shapes |= {f"blk.{layer}.{role}": shape for role, shape in _layer(g, layer).items()}
    for role, shape in shapes.items():
        name, stored = role if role.endswith(".bias") else f"{role}.weight", _format(role, format)
        if len(shape) == 1:
            vector = np.full(shape, name.endswith(".weight"), np.float32)  # norms 1, biases 0
            yield Planned(name, "F32", shape, [vector.view(np.uint8)])
            continue
        if role.endswith("tid2eid"):
            yield Planned(name, "I32", shape, _hash_table(g, random))
            continue
        if shape[-1] % BLOCKS[stored][0]:  # a row must be whole blocks
            stored = "Q8_0" if stored == "Q6_K" else "Q5_0"
        spread = EMBEDDING_SPREAD if role == "token_embd" else SPREAD
        yield Planned(name, stored, shape, random_blocks(stored, prod(shape), spread, random))


def _format(role: str, format: str) -> str:
    """Q4_K_M and MXFP4 are mixes, close to those of published files."""
    if role.endswith(("ffn_gate_inp", "indexer.proj", "_fn", "_ape")):
        return "F32"
    if format == "MXFP4":
        return format if role.endswith("_exps") else "Q8_0"
    if format != "Q4_K_M":
        return format
    if role.endswith(("attn_kv_a_mqa", "attn_k_b", "attn_v_b")):
        return "Q8_0"
    wider = role == "output" or ("ffn_down" in role and int(role.split(".")[1]) % 2)
    return "Q6_K" if wider else "Q4_K"


def _layer(g: Latent | Compressed, layer: int) -> Shapes:
    hidden, experts = g.hidden_size, g.n_routed_experts

    def swiglu(suffix: str, inner: int, *count: int) -> Shapes:
        up, down = (*count, inner, hidden), (*count, hidden, inner)
        return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}

    routing: Shapes = {} if g.scoring_func == "softmax" else {"exp_probs_b.bias": (experts,)}
    if isinstance(g, Latent):
        shapes = latent.attention(g) | {"ffn_norm": (hidden,)}
        if layer < g.first_k_dense_replace:
            return shapes | swiglu("", g.intermediate_size)
    else:
        shapes = compressed.attention(g, layer) | compressed.connection(g, "hc_ffn")
        shapes["ffn_norm"] = (hidden,)
        if layer < g.num_hash_layers:
            routing = {"ffn_gate_tid2eid": (g.vocab_size, g.num_experts_per_tok)}
    return {
        **shapes,
        "ffn_gate_inp": (experts, hidden),
        **routing,
        **swiglu("_exps", g.moe_intermediate_size, experts),
        **swiglu("_shexp", g.moe_intermediate_size * g.n_shared_experts),
    }


def _hash_table(g: Geometry, random: np.random.Generator) -> Iterator[Bytes]:
    """Distinct experts for each token."""
    for start in range(0, g.vocab_size, _TABLE_ROWS):
        order = random.random(
            (min(_TABLE_ROWS, g.vocab_size - start), g.n_routed_experts)
        ).argsort()
        yield order[:, : g.num_experts_per_tok].astype(np.int32).reshape(-1).view(np.uint8)


def _add_settings(writer: gguf.GGUFWriter, g: Geometry) -> None:
    writer.add_vocab_size(g.vocab_size)
    writer.add_context_length(g.max_position_embeddings)
    writer.add_block_count(g.num_hidden_layers)
    writer.add_embedding_length(g.hidden_size)
    writer.add_layer_norm_rms_eps(1e-6)

    writer.add_head_count(g.num_attention_heads)
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(g.q_lora_rank)
    writer.add_rope_dimension_count(g.qk_rope_head_dim)
    writer.add_rope_freq_base(10_000.0)
    if g.index_n_heads:
        writer.add_indexer_head_count(g.index_n_heads)
        writer.add_indexer_key_length(g.index_head_dim)
        writer.add_indexer_top_k(g.index_topk)

    writer.add_expert_feed_forward_length(g.moe_intermediate_size)
    writer.add_expert_count(g.n_routed_experts)
    writer.add_expert_shared_count(g.n_shared_experts)
    writer.add_expert_used_count(g.num_experts_per_tok)
    writer.add_expert_group_count(g.n_group)
    writer.add_expert_group_used_count(g.topk_group)
    writer.add_expert_weights_scale(g.routed_scaling_factor)
    writer.add_expert_weights_norm(g.scoring_func != "softmax")
    writer.add_uint32(f"{writer.arch}.expert_gating_func", _GATING[g.scoring_func])
