"""The shapes of published models, under the names that their config.json files use."""

from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

Name: TypeAlias = Literal[
    "deepseek-v2-lite", "glm-4.7-flash", "deepseek-v3", "deepseek-v4-flash", "glm-5"
]
Shapes: TypeAlias = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """Only what decides bytes and arithmetic. Position scaling, for one, is left out."""

    vocab_size: int
    max_position_embeddings: int
    num_hidden_layers: int
    hidden_size: int

    num_attention_heads: int
    q_lora_rank: int  # 0: queries are projected in one step
    qk_rope_head_dim: int = 64
    index_n_heads: int = 0  # 0: attention is not sparse
    index_head_dim: int = 128
    index_topk: int = 2048

    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int = 1
    num_experts_per_tok: int
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float
    scoring_func: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "sigmoid"


@dataclass(frozen=True, kw_only=True)
class Latent(Geometry):
    kv_lora_rank: int = 512
    qk_nope_head_dim: int
    v_head_dim: int
    first_k_dense_replace: int
    intermediate_size: int

    def cut(self, layers: int) -> Self:
        dense = min(self.first_k_dense_replace, layers - 1)
        return replace(self, num_hidden_layers=layers, first_k_dense_replace=dense)


@dataclass(frozen=True, kw_only=True)
class Compressed(Geometry):
    head_dim: int = 512
    o_groups: int = 8
    o_lora_rank: int = 1024
    sliding_window: int = 128
    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    num_hash_layers: int = 3
    uncompressed_layers: int = 2

    @property
    def compress_ratios(self) -> list[int]:
        ratios = [0] * self.uncompressed_layers + [4, 128] * self.num_hidden_layers
        return ratios[: self.num_hidden_layers]

    def cut(self, layers: int) -> Self:
        """Each kind of layer keeps its share, so that a few layers cost what most layers do."""
        return replace(
            self,
            num_hidden_layers=layers,
            num_hash_layers=-(-self.num_hash_layers * layers // self.num_hidden_layers),
            uncompressed_layers=self.uncompressed_layers * layers // self.num_hidden_layers,
        )


GEOMETRIES: dict[Name, Latent | Compressed] = {
    "deepseek-v2-lite": Latent(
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
    "glm-4.7-flash": Latent(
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
    "deepseek-v3": Latent(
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
    "deepseek-v4-flash": Compressed(
        vocab_size=129280,
        max_position_embeddings=1048576,
        num_hidden_layers=43,
        hidden_size=4096,
        num_attention_heads=64,
        q_lora_rank=1024,
        index_n_heads=64,
        index_topk=512,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        num_experts_per_tok=6,
        routed_scaling_factor=1.5,
        scoring_func="sqrtsoftplus",
    ),
    "glm-5": Latent(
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
