"""Quantised safetensors, whose makers keep a matrix and its scales as separate tensors.

Each such pair becomes one tensor under the plain weight's name, with its logical shape and a format
from `tensors.SCALES`. No byte moves. A family never learns how its file was quantised.
"""

from collections.abc import Mapping
from functools import lru_cache

from woodstar.pager.formats.tensors import BLOCKS, SCALES, Tensor, scales_shape
from woodstar.runtime.checkpoint import Checkpoint
from woodstar.runtime.models.config import Config
from woodstar.traces.errors import WoodstarError

# How the name of the scales ends, then that of their weights, and that of the joined tensor.
_ENDINGS = (
    ("_scale_inv", "", ""),
    (".scale", ".weight", ".weight"),
    (".weight_scale", ".weight_packed", ".weight"),
    ("_scales", "_blocks", ""),
)
# By the types in the file of the weights and of their scales.
_FORMATS = {
    ("F8_E4M3", "F32"): "FP8",
    ("F8_E4M3", "BF16"): "FP8_BF16",
    ("F8_E4M3", "F8_E8M0"): "FP8_E8M0",
    ("I8", "F8_E8M0"): "FP4",
    ("U8", "F8_E8M0"): "FP4",
    ("U8", "U8"): "FP4",
    ("I32", "BF16"): "INT4",
}


def check_quantisation(config: Config) -> None:
    """Refuse whatever gives the same tensors another meaning. Activations are ours to round."""
    if "quantization_config" not in config:
        return
    settings = config.section("quantization_config")
    method = settings.get("quant_method")
    if method == "fp8":
        settings.choice("fmt", ("e4m3",))
        settings.choice("weight_block_size", ([128, 128],))
    elif method == "compressed-tensors":
        _check_compressed(settings)
    elif method != "mxfp4":
        raise settings.refuse("quant_method", "'fp8', 'mxfp4' or 'compressed-tensors'")


def _check_compressed(settings: Config) -> None:
    kinds = {"pack-quantized": "int", "mxfp4-pack-quantized": "float"}
    kind = kinds[settings.choice("format", tuple(kinds))]
    settings.choice("transform_config", (None, {}))
    groups = settings.section("config_groups")
    for name in groups.values:
        weights = groups.section(name).section("weights")
        required = {"type": kind, "num_bits": 4, "group_size": 32, "symmetric": True}
        for key, value in required.items():
            weights.choice(key, (value,))
        weights.choice("actorder", (None, "weight", "static"))  # these leave columns in order


def join_scales(checkpoint: Checkpoint) -> Mapping[str, Tensor]:
    if checkpoint.kind == "gguf":
        return checkpoint.tensors
    tensors = dict(checkpoint.tensors)
    for ending, of_weights, joined in _ENDINGS:
        for name in [name for name in tensors if name.endswith(ending)]:
            stem = name.removesuffix(ending)
            if of_weights != joined and stem + joined in tensors:
                continue  # Joining would hide that tensor, so the pair is left to be refused.
            if name in tensors and (weights := tensors.pop(stem + of_weights, None)):
                tensors.pop(f"{stem}.weight_shape", None)
                tensors[stem + joined] = _join(checkpoint.name, weights, tensors.pop(name))
    return tensors


def _join(model: str, weights: Tensor, scales: Tensor) -> Tensor:
    format, shape = _FORMATS.get((weights.format, scales.format)), weights.shape
    if weights.name.endswith("_blocks") and len(shape) > 2:  # each block has an axis of its own
        shape = (*shape[:-2], shape[-2] * shape[-1])
    if format is None or len(shape) < 2:
        raise WoodstarError(
            f"{model}: the tensor {weights.name} is {weights.format} {list(shape)} with "
            f"{scales.format} scales, which is not supported"
        )
    shape, of_scales = _shapes(format, weights.format, shape)
    if scales.shape != of_scales:
        _, rows, columns = SCALES[format]
        raise WoodstarError(
            f"{model}: the tensor {scales.name} has shape {list(scales.shape)} where blocks of "
            f"{rows} x {columns} imply {list(of_scales)}"
        )
    return Tensor(weights.name, format, shape, weights.extent, scales)


@lru_cache  # Thousands of experts have the same shape.
def _shapes(format: str, container: str, packed: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """The logical shape of weights that are packed into `container`, and that of their scales."""
    block_weights, block_bytes = BLOCKS[format]
    shape = (*packed[:-1], packed[-1] * BLOCKS[container][1] * block_weights // block_bytes)
    return shape, scales_shape(format, shape)
