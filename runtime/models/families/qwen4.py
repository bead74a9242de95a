"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's layers on gated streams, with a hashed n-gram table."""

from collections.abc import Collection
from dataclasses import replace

from woodstar.runtime.backends.extensions.elementwise import Activation
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.decoder import Block, Decoder
from woodstar.runtime.models.families import qwen3_5
from woodstar.runtime.models.family import Family, Gguf, Settings
from woodstar.runtime.models.layers import block_sparse, ngram_memory
from woodstar.runtime.models.layers import gated_streams as streams
from woodstar.runtime.models.layers.block_sparse import BlockSparseAttention
from woodstar.runtime.models.layers.gated_streams import (
    StreamAttention,
    StreamDecoder,
    StreamMixture,
)
from woodstar.runtime.models.layers.ngram_memory import MemoryAttention, memory_layers
from woodstar.runtime.models.layers.rope import Rope, read_partial_rope
from woodstar.runtime.models.tensor_index import Names
from woodstar.runtime.models.weights import Weights

_MIXERS = ("model.language_model.hyper_connection_mixer", "model.hyper_connection_mixer")
NAMES: Names = {
    **qwen3_5.NAMES,
    **streams.gate_names("hc_attn", "attn_hyper_connection"),
    **streams.gate_names("hc_ffn", "mlp_hyper_connection"),
    **streams.gate_names("output_hc", *_MIXERS),
    **ngram_memory.NAMES,
    **block_sparse.NAMES,
}
GGUF_KEYS = qwen3_5.GGUF_KEYS | streams.GGUF_KEYS | ngram_memory.GGUF_KEYS | block_sparse.GGUF_KEYS
DEFAULTS = {"rms_norm_eps": 1e-6, "hc_count": 4, "hc_lowrank": 320, "ple_conv_kernel_size": 4}
DEFAULTS |= {"ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000}
DEFAULTS |= {"split_ngram_parts": 512, "indexer_n_heads": 4, "indexer_head_dim": 256}
DEFAULTS |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_JOINED = ("attn_qkv_gate", "ssm_beta_alpha", "hc_attn_down_inject", "hc_ffn_down_inject")
_SPARSE = ("indexed_attention", "qwen_sparse_attention")  # as transformers saves "full_attention"


def rope(config: Config) -> Rope:
    """Unlike Qwen3.5, it turns whole heads unless the settings say otherwise."""
    return read_partial_rope(config, config.count("head_dim"), 1.0)


def _block(config: Config, layer: Weights, turns: Rope, *, linear: bool, remembers: bool) -> Block:
    mixture = qwen3_5.mixture(config, layer, StreamMixture, config.flag("norm_topk_prob", True))
    if not linear:
        sparse = BlockSparseAttention(config, layer, turns, config.count("head_dim"))
        return Block(StreamAttention(config, layer, sparse), mixture)
    gates: tuple[Activation, ...] = ("sigmoid", "silu") if config.gguf else ("silu", "sigmoid")
    delta = qwen3_5.delta(config, layer, gate=config.choice("output_gate_type", gates), norm="")
    return Block((MemoryAttention if remembers else StreamAttention)(config, layer, delta), mixture)


def build(config: Config, weights: Weights) -> Decoder:
    linear, memories = qwen3_5.linear_layers(config, _SPARSE), memory_layers(config)
    if not all(linear[layer] for layer in memories) or (len(memories) > 1 and config.gguf):
        raise config.refuse("ple_layer_ids", "layers of linear attention, and in a GGUF only one")
    turns = rope(config)

    def own_block(layer: Weights) -> Block:
        number = layer.layer
        return _block(config, layer, turns, linear=linear[number], remembers=number in memories)

    decoder = StreamDecoder(config, weights.with_norm_offset(1), own_block)
    decoder.ngrams = ngram_memory.read_ngrams(config, decoder.blocks)
    return decoder


def _derived(config: Config) -> Settings:
    size, linear = config.count("indexer_compress_ratio"), qwen3_5.linear_layers(config, _SPARSE)
    own = {"attention.compress_ratios": [0 if each else size for each in linear]}
    settings = qwen3_5.derived(config, _SPARSE) | {"rope.dimension_count": rope(config).width}
    return settings | own | ngram_memory.gguf_settings(config)


def _repair(config: Config, names: Collection[str]) -> Settings:
    """GGUF lists the one size of blocks by layer. Some converters write 0 for every layer."""
    key = GGUF_KEYS["indexer_compress_ratio"]
    sizes = config.get(key, [])
    if not isinstance(sizes, list) or any(type(size) is not int for size in sizes):
        return {}
    distinct = set(sizes) - {0} or {DEFAULTS["indexer_compress_ratio"]}
    return {key: distinct.pop()} if len(distinct) == 1 else {}


_USUAL = tuple(f"{role}.weight" for role in _JOINED)
QWEN4 = Family(
    "qwen4_exp",
    build,
    NAMES,
    Gguf("qwen4exp", GGUF_KEYS, _derived, usual=_USUAL, repair=_repair),
    DEFAULTS,
    section="text_config",
    ignored=("model.visual.", "mtp."),
)
_BOTH = replace(QWEN4, name="qwen4_moe"), QWEN4
MODEL_TYPES = {family.name + part: family for family in _BOTH for part in ("", "_text")}
