"""Qwen3.5 MoE's language model: three delta-rule layers to each layer of gated attention."""

from woodstar.runtime.backends.base import Array, Backend, Norm
from woodstar.runtime.backends.extensions.elementwise import Elementwise
from woodstar.runtime.backends.extensions.recurrent import DeltaRule
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.decoder import Block, Decoder
from woodstar.runtime.models.family import Family, Gguf, Settings
from woodstar.runtime.models.layers.delta import DeltaAttention, Projection, read_rate, read_sizes
from woodstar.runtime.models.layers.grouped import GroupedAttention, gguf_widths
from woodstar.runtime.models.layers.mlp import Mixture, SwiGLU, read_router
from woodstar.runtime.models.layers.rope import Rope, read_rope
from woodstar.runtime.models.tensor_index import MLP_NAMES, Names
from woodstar.runtime.models.weights import Weights

NAMES: Names = {
    **MLP_NAMES,
    "blk": ("model.language_model.layers.{}.", "model.layers.{}."),
    "token_embd": ("model.language_model.embed_tokens", "model.embed_tokens"),
    "output_norm": ("model.language_model.norm", "model.norm"),
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
GGUF_KEYS = {
    "head_dim": "attention.key_length",
    "layer_types": "attention.recurrent_layers",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_experts": "expert_count",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}


class GatedSharedExpert(SwiGLU):
    """A sigmoid of its input scales each row of its output."""

    def __init__(self, config: Config, weights: Weights, inner: int) -> None:
        config.choice("mlp_bias", (False,))
        super().__init__(config, weights, inner, "_shexp")
        row = weights.floats("ffn_gate_inp_shexp.weight", config.hidden)
        self.opening = weights.exact(row[None])
        self.elementwise: Elementwise = weights.extension("elementwise")

    def __call__(
        self, backend: Backend, x: Array, add_to: Array, norm: Norm | None = None, scale: float = 1
    ) -> None:
        inner = backend.swiglu(backend.linear(x, self.gate_up, norm=norm))
        gates = backend.linear(x, self.opening, norm=norm)
        self.elementwise.multiply(inner, gates, "sigmoid", out=inner)
        backend.linear(inner, self.down, add_to=add_to, scale=scale)


def _linear_layers(config: Config) -> list[bool]:
    linear, full = (True, False) if config.gguf else ("linear_attention", "full_attention")
    interval = config.count("full_attention_interval", 4)
    return config.layers_of("layer_types", linear, full, lambda n: (n + 1) % interval > 0)


def _rope(config: Config, width: int) -> Rope:
    fraction = config.number("partial_rotary_factor", 0.25)
    fraction = config.section("rope_parameters").number("partial_rotary_factor", fraction)
    rope = read_rope(config, "rope.dimension_count", int(width * fraction), fraction=fraction)
    if rope.width > width:
        raise config.refuse("head_dim", f"at least the {rope.width} values that are rotated")
    return rope


def _delta(config: Config, layer: Weights) -> DeltaAttention:
    hidden, heads = config.hidden, config.count("linear_num_value_heads")
    key_heads = config.count("linear_num_key_heads")
    key_width, taps = read_sizes(config, "linear_key_head_dim", "linear_conv_kernel_dim")
    if heads % key_heads:
        raise config.refuse("linear_num_key_heads", f"a divisor of the {heads} value heads")
    width = (
        config.count("ssm.inner_size", least=heads) // heads
        if config.gguf
        else config.count("linear_value_head_dim")
    )
    rate, bias = read_rate(config, layer, heads), layer.vector("ssm_dt.bias", heads)
    # The GGUF converter reorders the value heads so that they take the key heads in turn.
    rule = DeltaRule(key_heads, heads, key_width, width, rate, bias, tiled=config.gguf)
    return DeltaAttention(
        config,
        layer,
        rule,
        qkv=[layer.part("attn_qkv", rule.inputs, hidden)],
        taps=layer.floats("ssm_conv1d.weight", rule.inputs, taps),
        forget=Projection(layer.part("ssm_alpha", heads, hidden)),
        gate=Projection(layer.part("attn_gate", heads * width, hidden)),
        activation="silu",
        output="ssm_out",
    )


def build(config: Config, weights: Weights) -> Decoder:
    config.choice("attn_output_gate", (True,))
    config.choice("mlp_only_layers", ([],))
    linear, width = _linear_layers(config), config.count("head_dim")
    if all(linear):
        raise config.refuse("layer_types", "a list with one or more layers of full attention")
    rope, experts = _rope(config, width), config.count("num_experts")
    inner = config.count("moe_intermediate_size")

    def block(layer: Weights) -> Block:
        router = read_router(config, layer, experts, "softmax", normalise=True, scaled=False)
        mixture = Mixture(
            config, layer, router, experts=experts, inner=inner, norm="post_attention_norm"
        )
        shared = GatedSharedExpert(config, layer, config.count("shared_expert_intermediate_size"))
        mixture.shared, mixture.tile_floats = shared, shared.tile_floats
        if linear[layer.layer]:
            return Block(_delta(config, layer), mixture)
        attention = GroupedAttention(config, layer, rope, width=width, normed="by head", gated=True)
        return Block(attention, mixture)

    return Decoder(config, weights.with_norm_offset(0 if config.gguf else 1), block)


def _derived(config: Config) -> Settings:
    values = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
    sections = config.section(config.rope_key).get("mrope_section", [11, 11, 10])
    return gguf_widths(config) | {
        "attention.recurrent_layers": _linear_layers(config),
        "rope.dimension_count": _rope(config, config.count("head_dim")).width,
        "rope.dimension_sections": [*sections, 0],
        "ssm.inner_size": values,
    }


QWEN = Family(
    "qwen3_5_moe",
    build,
    NAMES,
    Gguf("qwen35moe", GGUF_KEYS, _derived),
    {"rms_norm_eps": 1e-6},
    section="text_config",
    ignored=("model.visual.", "mtp."),
)
MODEL_TYPES = {"qwen3_5_moe": QWEN, "qwen3_5_moe_text": QWEN}
