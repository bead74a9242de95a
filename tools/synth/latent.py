"""Models with latent attention, and what DeepSeek V4 shares with them."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from woodstar.tools.synth.geometry import Geometry, Settings, Shapes

_GATING = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}


@dataclass(frozen=True, kw_only=True)
class DeepSeekLike(Geometry):
    q_lora_rank: int  # 0: queries are projected in one step
    qk_rope_head_dim: int = 64
    index_n_heads: int = 0  # 0: attention is not sparse
    index_head_dim: int = 128
    index_topk: int = 2048

    n_shared_experts: int = 1
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float
    scoring_func: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "sigmoid"

    def with_experts(self, experts: int) -> Self:
        """They may be too few to be chosen by groups."""
        return replace(self, n_routed_experts=experts, n_group=1, topk_group=1)

    def mixture(self, *, biased: bool) -> Shapes:
        shared = self.swiglu("_shexp", self.moe_intermediate_size * self.n_shared_experts)
        bias: Shapes = {"exp_probs_b.bias": (self.n_routed_experts,)} if biased else {}
        return self.routed() | bias | shared

    def index_queries(self) -> Shapes:
        return {
            "indexer.attn_q_b": (self.index_n_heads * self.index_head_dim, self.q_lora_rank),
            "indexer.proj": (self.index_n_heads, self.hidden_size),
        }

    def settings(self) -> Settings:
        indexer: Settings = {
            "attention.indexer.head_count": self.index_n_heads,
            "attention.indexer.key_length": self.index_head_dim,
            "attention.indexer.top_k": self.index_topk,
        }
        return {
            **super().settings(),
            **(indexer if self.index_n_heads else {}),
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": self.q_lora_rank,
            "rope.dimension_count": self.qk_rope_head_dim,
            "expert_shared_count": self.n_shared_experts,
            "expert_group_count": self.n_group,
            "expert_group_used_count": self.topk_group,
            "expert_weights_scale": self.routed_scaling_factor,
            "expert_weights_norm": self.scoring_func != "softmax",
            "expert_gating_func": _GATING[self.scoring_func],
        }


@dataclass(frozen=True, kw_only=True)
class Latent(DeepSeekLike):
    architecture: str = "deepseek2"
    kv_lora_rank: int = 512
    qk_nope_head_dim: int
    v_head_dim: int
    first_k_dense_replace: int
    intermediate_size: int

    def cut(self, layers: int) -> Self:
        dense = min(self.first_k_dense_replace, layers - 1)
        return replace(self, num_hidden_layers=layers, first_k_dense_replace=dense)

    def layer(self, index: int) -> Shapes:
        shapes = self.attention() | {"ffn_norm": (self.hidden_size,)}
        if index < self.first_k_dense_replace:
            return shapes | self.swiglu("", self.intermediate_size)
        return shapes | self.mixture(biased=self.scoring_func != "softmax")

    def attention(self) -> Shapes:
        hidden, heads, rank = self.hidden_size, self.num_attention_heads, self.kv_lora_rank
        queries = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        shapes: Shapes = {
            "attn_norm": (hidden,),
            "attn_kv_a_mqa": (rank + self.qk_rope_head_dim, hidden),
            "attn_kv_a_norm": (rank,),
            "attn_k_b": (heads, rank, self.qk_nope_head_dim),
            "attn_v_b": (heads, self.v_head_dim, rank),
            "attn_output": (hidden, heads * self.v_head_dim),
        }
        if not self.q_lora_rank:
            return shapes | {"attn_q": (queries, hidden)}
        shapes["attn_q_a"] = (self.q_lora_rank, hidden)
        shapes["attn_q_b"] = (queries, self.q_lora_rank)
        shapes["attn_q_a_norm"] = (self.q_lora_rank,)
        if self.index_n_heads:
            shapes["indexer.attn_k"] = (self.index_head_dim, hidden)
            shapes |= self.index_queries()
            shapes["indexer.k_norm"] = shapes["indexer.k_norm.bias"] = (self.index_head_dim,)
        return shapes

    def settings(self) -> Settings:
        return super().settings() | {
            "attention.kv_lora_rank": self.kv_lora_rank,
            "attention.key_length": self.kv_lora_rank + self.qk_rope_head_dim,
            "attention.value_length": self.kv_lora_rank,
            "attention.key_length_mla": self.qk_nope_head_dim + self.qk_rope_head_dim,
            "attention.value_length_mla": self.v_head_dim,
            "leading_dense_block_count": self.first_k_dense_replace,
            "feed_forward_length": self.intermediate_size,
        }
