"""The supported families, by `model_type` and by GGUF architecture."""

from woodstar.runtime.models.families import deepseek, glm, granitemoe
from woodstar.runtime.models.family import Family

MODEL_TYPES: dict[str, Family] = {
    "deepseek_v2": deepseek.V2,
    "deepseek_v3": deepseek.V3,
    "deepseek_v32": deepseek.V32,
    "glm4_moe_lite": glm.LITE,
    "glm_moe_dsa": glm.DSA,
    "granitemoe": granitemoe.GRANITE,
    "kimi_k2": deepseek.V3,
}

GGUF_ARCHITECTURES: dict[str, Family] = {
    "deepseek2": deepseek.GGUF,
    "deepseek32": deepseek.V32,
    "glm-dsa": glm.DSA,
    "granitemoe": granitemoe.GRANITE,
}
