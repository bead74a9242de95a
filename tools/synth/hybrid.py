"""Models whose every fourth layer, and last, has attention, and whose others are delta-rule."""

from dataclasses import dataclass

from woodstar.tools.synth.geometry import Geometry, Settings, Shapes
from woodstar.tools.synth.grouped import Grouped
from woodstar.tools.synth.latent import Latent

_WIDTH, _TAPS = 128, 4  # of a delta-rule head, and of its convolution


def _attends(geometry: Geometry, index: int) -> bool:
    return index % 4 == 3 or index == geometry.num_hidden_layers - 1


@dataclass(frozen=True, kw_only=True)
class Qwen35(Grouped):
    architecture: str = "qwen35moe"
    head_dim: int = 256
    linear_num_key_heads: int
    linear_num_value_heads: int

    def layer(self, index: int) -> Shapes:
        hidden, heads = self.hidden_size, self.linear_num_value_heads
        shapes: Shapes = dict.fromkeys(
            ("attn_norm", "post_attention_norm", "ffn_gate_inp_shexp"), (hidden,)
        )
        shapes |= self.swiglu("_shexp", self.moe_intermediate_size)
        if _attends(self, index):
            shapes |= super().layer(index)
            del shapes["ffn_norm"]
            shapes["attn_q"] = (2 * self.num_attention_heads * self.head_dim, hidden)
            return shapes | dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_dim,))
        qkv = (2 * self.linear_num_key_heads + heads) * _WIDTH
        return {
            **shapes,
            **self.routed(),
            **dict.fromkeys(("ssm_alpha", "ssm_beta"), (heads, hidden)),
            **dict.fromkeys(("ssm_a", "ssm_dt.bias"), (heads,)),
            "attn_qkv": (qkv, hidden),
            "attn_gate": (heads * _WIDTH, hidden),
            "ssm_conv1d": (qkv, _TAPS),
            "ssm_norm": (_WIDTH,),
            "ssm_out": (hidden, heads * _WIDTH),
        }

    def settings(self) -> Settings:
        linear: list[int] = [not _attends(self, i) for i in range(self.num_hidden_layers)]
        return super().settings() | {
            "attention.recurrent_layers": linear,
            "rope.dimension_count": self.head_dim // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": _TAPS,
            "ssm.state_size": _WIDTH,
            "ssm.group_count": self.linear_num_key_heads,
            "ssm.time_step_rank": self.linear_num_value_heads,
            "ssm.inner_size": self.linear_num_value_heads * _WIDTH,
            "expert_shared_feed_forward_length": self.moe_intermediate_size,
        }


@dataclass(frozen=True, kw_only=True)
class KimiLinear(Latent):
    architecture: str = "kimi-linear"

    def layer(self, index: int) -> Shapes:
        shapes = super().layer(index)
        if _attends(self, index):
            return shapes
        hidden, heads = self.hidden_size, self.num_attention_heads
        inner, replaced = heads * _WIDTH, self.attention()
        return {
            **{role: shape for role, shape in shapes.items() if role not in replaced},
            **{f"attn_{name}": (inner, hidden) for name in "qkv"},
            **{f"ssm_conv1d_{name}": (1, inner, 1, _TAPS) for name in "qkv"},
            **{f"ssm_{name}_a": (_WIDTH, hidden) for name in "fg"},
            **{f"ssm_{name}_b": (inner, _WIDTH) for name in "fg"},
            "attn_norm": (hidden,),
            "attn_output": (hidden, inner),
            "ssm_a": (heads, 1),
            "ssm_beta": (heads, hidden),
            "ssm_dt.bias": (inner,),
            "ssm_norm": (_WIDTH,),
        }

    def settings(self) -> Settings:
        heads = [int(_attends(self, index)) for index in range(self.num_hidden_layers)]
        own: Settings = {"kda.head_dim": _WIDTH, "ssm.conv_kernel": _TAPS}
        return super().settings() | own | {"attention.head_count_kv": heads}


@dataclass(frozen=True, kw_only=True)
class KimiK3(KimiLinear):
    architecture: str = "kimi-k3"
    format: str = "MXFP4"
    routed_expert_hidden_size: int

    def outer(self) -> Shapes:
        return super().outer() | {"output_res_score": (self.hidden_size,)}

    def layer(self, index: int) -> Shapes:
        shapes, hidden, heads = super().layer(index), self.hidden_size, self.num_attention_heads
        shapes["attn_res_score"] = shapes["ffn_res_score"] = (hidden,)
        if _attends(self, index):
            return shapes | {"attn_gate": (heads * self.v_head_dim, hidden)}
        del shapes["ssm_g_a"], shapes["ssm_g_b"]
        return shapes | {"ssm_a": (heads,), "ssm_g": (heads * _WIDTH, hidden)}

    def routed(self) -> Shapes:
        experts, inner = self.n_routed_experts, self.moe_intermediate_size
        narrow = self.routed_expert_hidden_size
        return super().routed() | {
            "ffn_gate_exps": (experts, inner, narrow),
            "ffn_up_exps": (experts, inner, narrow),
            "ffn_down_exps": (experts, narrow, inner),
            "ffn_routed_down": (narrow, self.hidden_size),
            "ffn_routed_up": (self.hidden_size, narrow),
            "ffn_routed_norm": (narrow,),
        }

    def settings(self) -> Settings:
        return super().settings() | {
            "activation.situ_beta": 4.0,
            "activation.situ_linear_beta": 25.0,
            "attn_res.block_size": 12,
            "expert_latent_length": self.routed_expert_hidden_size,
            "kda.gate_lower_bound": -5.0,
        }
