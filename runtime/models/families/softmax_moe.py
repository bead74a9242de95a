"""Qwen3 MoE, OLMoE and Mixtral: grouped-query attention, softmax routing and no shared expert."""

from collections.abc import Callable

from woodstar.runtime.models.config import Config
from woodstar.runtime.models.decoder import Block, Decoder
from woodstar.runtime.models.family import Family
from woodstar.runtime.models.layers.grouped import GroupedAttention
from woodstar.runtime.models.layers.mlp import Dense, Mixture, read_router
from woodstar.runtime.models.layers.rope import Rope, read_rope
from woodstar.runtime.models.tensor_index import MLP_NAMES, Names
from woodstar.runtime.models.weights import Weights

NAMES: Names = {
    **MLP_NAMES,
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
MIXTRAL_NAMES: Names = {
    **NAMES,
    "ffn_gate_inp": ("block_sparse_moe.gate", "mlp.gate"),
    "gate_exp": "block_sparse_moe.experts.{}.w1",
    "up_exp": "block_sparse_moe.experts.{}.w3",
    "down_exp": "block_sparse_moe.experts.{}.w2",
}
GGUF_KEYS = {
    "clip_qkv": "attention.clamp_kqv",
    "head_dim": "attention.key_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_experts": "expert_count",
}


def _decoder(
    config: Config,
    weights: Weights,
    attention: Callable[[Weights, Rope], GroupedAttention],
    inner: str,
    *,
    normalise: bool,
) -> Decoder:
    experts = config.count("num_experts")
    rope = read_rope(config, "head_dim", config.hidden // config.count("num_attention_heads"))
    config.choice("rope.dimension_count", (rope.width,))

    def block(layer: Weights) -> Block:
        if "ffn_gate.weight" in layer:
            return Block(attention(layer, rope), Dense(config, layer))
        router = read_router(config, layer, experts, "softmax", normalise=normalise)
        mixture = Mixture(config, layer, router, experts=experts, inner=config.count(inner))
        return Block(attention(layer, rope), mixture)

    return Decoder(config, weights, block)


def _qwen3(config: Config, weights: Weights) -> Decoder:
    window = config.count("sliding_window", 0, least=0) if config.flag("use_sliding_window") else 0
    return _decoder(
        config,
        weights,
        lambda layer, rope: GroupedAttention(config, layer, rope, normed="by head", window=window),
        "moe_intermediate_size",
        normalise=config.flag("norm_topk_prob", config.gguf),
    )


def _olmoe(config: Config, weights: Weights) -> Decoder:
    config.choice("clip_qkv", (None,))
    config.choice("sliding_window", (None,))
    return _decoder(
        config,
        weights,
        lambda layer, rope: GroupedAttention(config, layer, rope, normed="together"),
        "intermediate_size",
        normalise=config.flag("norm_topk_prob"),
    )


def _mixtral(config: Config, weights: Weights) -> Decoder:
    # The GGUF converter reorders the rows of Q and K so that rotary pairs are adjacent.
    paired, window = config.gguf, config.count("sliding_window", 0, least=0)
    return _decoder(
        config,
        weights,
        lambda layer, rope: GroupedAttention(
            config, layer, rope, interleaved=paired, window=window
        ),
        "intermediate_size",
        normalise=True,
    )


_EXPERTS = {"num_experts": "num_local_experts"}
QWEN3 = Family(
    "qwen3_moe",
    _qwen3,
    NAMES,
    GGUF_KEYS,
    {"num_key_value_heads": 4, "rms_norm_eps": 1e-6, "sliding_window": 4096},
    _EXPERTS,
)
OLMOE = Family("olmoe", _olmoe, NAMES, GGUF_KEYS, {"rms_norm_eps": 1e-5}, _EXPERTS)
MIXTRAL = Family(
    "mixtral",
    _mixtral,
    MIXTRAL_NAMES,
    GGUF_KEYS | {"head_dim": "rope.dimension_count"},
    {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    _EXPERTS,
)

MODEL_TYPES = {"mixtral": MIXTRAL, "olmoe": OLMOE, "qwen3_moe": QWEN3}
GGUF_ARCHITECTURES = {"llama": MIXTRAL, "olmoe": OLMOE, "qwen3moe": QWEN3}
