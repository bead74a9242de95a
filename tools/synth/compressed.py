"""DeepSeek V4."""

from dataclasses import dataclass, replace
from typing import Self

from woodstar.tools.synth.geometry import Settings, Shapes
from woodstar.tools.synth.latent import DeepSeekLike


@dataclass(frozen=True, kw_only=True)
class Compressed(DeepSeekLike):
    architecture: str = "deepseek4"
    format: str = "MXFP4"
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

    def outer(self) -> Shapes:
        return super().outer() | self._connection("output_hc", writes=False)

    def layer(self, index: int) -> Shapes:
        hashed = index < self.num_hash_layers
        shapes = self._attention(index) | self._connection("hc_ffn")
        shapes["ffn_norm"] = (self.hidden_size,)
        if hashed:
            shapes["ffn_gate_tid2eid"] = (self.vocab_size, self.num_experts_per_tok)
        return shapes | self.mixture(biased=not hashed)

    def _connection(self, role: str, *, writes: bool = True) -> Shapes:
        gates = self.hc_mult * (self.hc_mult + 2 if writes else 1)
        return {
            f"{role}_fn": (gates, self.hc_mult * self.hidden_size),
            f"{role}_base": (gates,),
            f"{role}_scale": (3 if writes else 1,),
        }

    def _compressor(self, role: str, ratio: int, width: int) -> Shapes:
        outputs = width * (2 if ratio == 4 else 1)
        return {
            f"{role}_kv": (outputs, self.hidden_size),
            f"{role}_gate": (outputs, self.hidden_size),
            f"{role}_ape": (ratio, outputs),
            f"{role}_norm": (width,),
        }

    def _attention(self, layer: int) -> Shapes:
        hidden, queries = self.hidden_size, self.num_attention_heads * self.head_dim
        shapes: Shapes = {
            **self._connection("hc_attn"),
            "attn_norm": (hidden,),
            "attn_q_a": (self.q_lora_rank, hidden),
            "attn_q_a_norm": (self.q_lora_rank,),
            "attn_q_b": (queries, self.q_lora_rank),
            "attn_kv": (self.head_dim, hidden),
            "attn_kv_a_norm": (self.head_dim,),
            "attn_sinks": (self.num_attention_heads,),
            "attn_output_a": (self.o_groups * self.o_lora_rank, queries // self.o_groups),
            "attn_output_b": (hidden, self.o_groups * self.o_lora_rank),
        }
        if ratio := self.compress_ratios[layer]:
            shapes |= self._compressor("attn_compressor", ratio, self.head_dim)
        if ratio == 4:
            shapes |= self._compressor("indexer_compressor", ratio, self.index_head_dim)
            shapes |= self.index_queries()
        return shapes

    def settings(self) -> Settings:
        return super().settings() | {
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.sliding_window": self.sliding_window,
            "attention.output_group_count": self.o_groups,
            "attention.output_lora_rank": self.o_lora_rank,
            "hyper_connection.count": self.hc_mult,
            "hyper_connection.sinkhorn_iterations": self.hc_sinkhorn_iters,
            "hash_layer_count": self.num_hash_layers,
            "hyper_connection.epsilon": 1e-6,
            "attention.compress_rope_freq_base": 160_000.0,
            "attention.compress_ratios": self.compress_ratios,
            "swiglu_clamp_exp": [10.0] * self.num_hidden_layers,
        }
