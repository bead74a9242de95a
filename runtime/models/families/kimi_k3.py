"""Kimi K3, for text: Kimi Linear with attention residuals, narrow experts and soft limits."""

from dataclasses import replace

from woodstar.runtime.backends.base import Gate
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.decoder import Block, Decoder
from woodstar.runtime.models.families import kimi_linear
from woodstar.runtime.models.family import Family
from woodstar.runtime.models.layers import attention_residuals as residuals
from woodstar.runtime.models.tensor_index import Names, under
from woodstar.runtime.models.weights import Weights

NAMES: Names = {
    **kimi_linear.NAMES,
    **under("language_model."),
    "output_res_norm": "language_model.model.output_attn_res_norm",
    "output_res_proj": "language_model.model.output_attn_res_proj",
    "attn_res_norm": "self_attention_res_norm",
    "attn_res_proj": "self_attention_res_proj",
    "ffn_res_norm": "mlp_res_norm",
    "ffn_res_proj": "mlp_res_proj",
    "attn_gate": "self_attn.g_proj",
    "ffn_routed_down": "block_sparse_moe.routed_expert_down_proj",
    "ffn_routed_up": "block_sparse_moe.routed_expert_up_proj",
    "ffn_routed_norm": "block_sparse_moe.routed_expert_norm",
}
GGUF_KEYS = kimi_linear.GGUF_KEYS | {
    "activation_situ_beta": "activation.situ_beta",
    "activation_situ_linear_beta": "activation.situ_linear_beta",
    "attn_res_block_size": "attn_res.block_size",
    "routed_expert_hidden_size": "expert_latent_length",
}


def build(config: Config, weights: Weights) -> Decoder:
    config.choice("dsa_config", (None,))
    attention = kimi_linear.attention_layers(config, k3=True)
    gate = Gate(
        soft_gate_limit=config.number("activation_situ_beta"),
        soft_up_limit=config.number("activation_situ_linear_beta"),
    )

    def block(layer: Weights) -> Block:
        pooled = residuals.PooledAttention(config, layer, attention(layer))
        if layer.layer < config.count("first_k_dense_replace", 0, least=0):
            return Block(pooled, residuals.PooledDense(config, layer, gate))
        router = kimi_linear.router(config, layer, config.count("n_routed_experts"))
        return Block(pooled, residuals.PooledMixture(config, layer, router, gate))

    return residuals.PooledDecoder(config, weights, block)


_USUAL = ("attn_k_b.weight", "attn_gate.weight", "ssm_g.weight", "ffn_routed_norm.weight")
GGUF = replace(kimi_linear.GGUF, architecture="kimi-k3", keys=GGUF_KEYS, usual=_USUAL)
K3 = Family(
    "kimi_k3",
    build,
    NAMES,
    GGUF,
    {"rms_norm_eps": 1e-5},
    kimi_linear.JSON_KEYS,
    activation="situ",
    section="text_config",
    ignored=("vision_tower.", "mm_projector."),
)
MODEL_TYPES = {"kimi_k3": K3}
