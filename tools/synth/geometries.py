"""The shapes of published MLA models, under the names that their config.json files use."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Name: TypeAlias = Literal["deepseek-v2-lite", "glm-4.7-flash", "deepseek-v3", "glm-5"]


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """Only what decides bytes and arithmetic. Position scaling, for one, is left out."""

    vocab_size: int
    max_position_embeddings: int
    num_hidden_layers: int
    hidden_size: int

    num_attention_heads: int
    q_lora_rank: int  # 0: queries are projected in one step
    kv_lora_rank: int = 512
    qk_nope_head_dim: int
    qk_rope_head_dim: int = 64
    v_head_dim: int
    index_n_heads: int = 0  # 0: attention is not sparse
    index_head_dim: int = 128
    index_topk: int = 2048

    first_k_dense_replace: int
    intermediate_size: int
    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int = 1
    num_experts_per_tok: int
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float
    scoring_func: Literal["softmax", "sigmoid"] = "sigmoid"


GEOMETRIES: dict[Name, Geometry] = {
    "deepseek-v2-lite": Geometry(
        vocab_size=102400,
        max_position_embeddings=163840,
        num_hidden_layers=27,
        hidden_size=2048,
        num_attention_heads=16,
        q_lora_rank=0,
        qk_nope_head_dim=128,
        v_head_dim=128,
        first_k_dense_replace=1,
        intermediate_size=10944,
        moe_intermediate_size=1408,
        n_routed_experts=64,
        n_shared_experts=2,
        num_experts_per_tok=6,
        routed_scaling_factor=1.0,
        scoring_func="softmax",
    ),
    "glm-4.7-flash": Geometry(
        vocab_size=154880,
        max_position_embeddings=202752,
        num_hidden_layers=47,
        hidden_size=2048,
        num_attention_heads=20,
        q_lora_rank=768,
        qk_nope_head_dim=192,
        v_head_dim=256,
        first_k_dense_replace=1,
        intermediate_size=10240,
        moe_intermediate_size=1536,
        n_routed_experts=64,
        num_experts_per_tok=4,
        routed_scaling_factor=1.8,
    ),
    "deepseek-v3": Geometry(
        vocab_size=129280,
        max_position_embeddings=163840,
        num_hidden_layers=61,
        hidden_size=7168,
        num_attention_heads=128,
        q_lora_rank=1536,
        qk_nope_head_dim=128,
        v_head_dim=128,
        first_k_dense_replace=3,
        intermediate_size=18432,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        num_experts_per_tok=8,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
    ),
    "glm-5": Geometry(
        vocab_size=154880,
        max_position_embeddings=202752,
        num_hidden_layers=78,
        hidden_size=6144,
        num_attention_heads=64,
        q_lora_rank=2048,
        qk_nope_head_dim=192,
        v_head_dim=256,
        index_n_heads=32,
        first_k_dense_replace=3,
        intermediate_size=12288,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        num_experts_per_tok=8,
        routed_scaling_factor=2.5,
    ),
}
