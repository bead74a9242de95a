"""GLM-4.7-Flash, which is DeepSeek V3 with other defaults, and GLM-5, whose attention is sparse."""

from dataclasses import replace

from woodstar.runtime.models.config import Config
from woodstar.runtime.models.decoder import Decoder
from woodstar.runtime.models.families import deepseek
from woodstar.runtime.models.family import Family, Settings
from woodstar.runtime.models.weights import Weights

DSA_DEFAULTS = {**deepseek.V3_DEFAULTS, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}
LITE_DEFAULTS = {**DSA_DEFAULTS, "first_k_dense_replace": 1, "routed_scaling_factor": 1.8}
_GLM_5_2_CONTEXT = 2**20


def _indexed(config: Config) -> list[bool]:
    """For each layer, whether it has its own indexer or reuses the choice of the one before."""
    for key in ("indexer_types", "index_topk_pattern", "attention.indexer.types"):
        if key in config:
            own = ("full", "F", True)
            kinds = config.per_layer(key, (*own, "shared", "S", False))
            if kinds[0] not in own:
                raise config.refuse(key, "a list whose first layer has its own indexer")
            return [kind in own for kind in kinds]
    if config.gguf and config.count("max_position_embeddings") >= _GLM_5_2_CONTEXT:
        every, offset = 4, 3  # early GGUFs of GLM-5.2 do not list its schedule
    else:
        every = config.count("index_topk_freq", 1)
        offset = config.count("index_skip_topk_offset", 2)
    return [max(layer - offset + 1, 0) % every == 0 for layer in range(config.layers)]


def _dsa(config: Config, weights: Weights) -> Decoder:
    config.choice("indexer_rope_interleave", (True,))
    return deepseek.latent_decoder(
        config, weights, indexed=_indexed(config), index_interleaved=True
    )


def _derived(config: Config) -> Settings:
    return deepseek.derived(config) | {"attention.indexer.types": _indexed(config)}


GGUF = replace(deepseek.GGUF, architecture="glm-dsa", derived=_derived)
LITE = replace(deepseek.V3, name="glm4_moe_lite", defaults=LITE_DEFAULTS)
DSA = Family("glm_moe_dsa", _dsa, deepseek.NAMES, GGUF, DSA_DEFAULTS)
MODEL_TYPES = {"glm4_moe_lite": LITE, "glm_moe_dsa": DSA}
