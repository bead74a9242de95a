"""The shape of a model. Only what decides bytes and arithmetic: not position scaling, for one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

Shapes: TypeAlias = dict[str, tuple[int, ...]]  # by GGUF's names, less ".weight"
Settings: TypeAlias = dict[str, int | float | list[int] | list[float]]  # by GGUF's keys


@dataclass(frozen=True, kw_only=True)
class Geometry(ABC):
    """A subclass for each kind of model lays out its tensors and settings."""

    architecture: str
    format: str = "Q4_K_M"  # unless another is asked for

    vocab_size: int
    max_position_embeddings: int
    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int

    moe_intermediate_size: int
    n_routed_experts: int
    num_experts_per_tok: int

    @abstractmethod
    def layer(self, index: int) -> Shapes: ...

    def outer(self) -> Shapes:
        table = (self.vocab_size, self.hidden_size)
        return {"token_embd": table, "output_norm": table[1:], "output": table}

    def settings(self) -> Settings:
        return {
            "vocab_size": self.vocab_size,
            "context_length": self.max_position_embeddings,
            "block_count": self.num_hidden_layers,
            "embedding_length": self.hidden_size,
            "attention.head_count": self.num_attention_heads,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": 10_000.0,
            "expert_feed_forward_length": self.moe_intermediate_size,
            "expert_count": self.n_routed_experts,
            "expert_used_count": self.num_experts_per_tok,
        }

    def cut(self, layers: int) -> Self:
        return replace(self, num_hidden_layers=layers)

    def with_experts(self, experts: int) -> Self:
        return replace(self, n_routed_experts=experts)

    def swiglu(self, suffix: str, inner: int, *count: int) -> Shapes:
        up, down = (*count, inner, self.hidden_size), (*count, self.hidden_size, inner)
        return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}

    def routed(self) -> Shapes:
        experts = self.swiglu("_exps", self.moe_intermediate_size, self.n_routed_experts)
        return {"ffn_gate_inp": (self.n_routed_experts, self.hidden_size), **experts}
