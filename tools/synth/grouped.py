"""Models with grouped-query attention and no shared expert."""

from dataclasses import dataclass

from woodstar.tools.synth.geometry import Geometry, Settings, Shapes


@dataclass(frozen=True, kw_only=True)
class Grouped(Geometry):
    num_key_value_heads: int
    head_dim: int = 128

    def layer(self, index: int) -> Shapes:
        hidden, width = self.hidden_size, self.head_dim
        queries, keys = self.num_attention_heads * width, self.num_key_value_heads * width
        shapes: Shapes = {
            "attn_norm": (hidden,),
            "attn_q": (queries, hidden),
            "attn_k": (keys, hidden),
            "attn_v": (keys, hidden),
            "attn_output": (hidden, queries),
            "ffn_norm": (hidden,),
        }
        if self.architecture == "qwen3moe":
            shapes["attn_q_norm"] = shapes["attn_k_norm"] = (width,)
        elif self.architecture == "olmoe":
            shapes["attn_q_norm"], shapes["attn_k_norm"] = (queries,), (keys,)
        return shapes | self.routed()

    def settings(self) -> Settings:
        widths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return {
            **super().settings(),
            **dict.fromkeys(widths, self.head_dim),
            "attention.head_count_kv": self.num_key_value_heads,
            "feed_forward_length": self.moe_intermediate_size,
        }


@dataclass(frozen=True, kw_only=True)
class GptOss(Grouped):
    architecture: str = "gpt-oss"
    format: str = "MXFP4"
    sliding_window: int = 128

    def layer(self, index: int) -> Shapes:
        shapes = super().layer(index)
        shapes["post_attention_norm"] = shapes.pop("ffn_norm")
        biases = {f"{role}.bias": shape[:-1] for role, shape in shapes.items() if shape[:-1]}
        return shapes | biases | {"attn_sinks": (self.num_attention_heads,)}

    def settings(self) -> Settings:
        return super().settings() | {"attention.sliding_window": self.sliding_window}
