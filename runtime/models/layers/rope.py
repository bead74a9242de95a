"""Rotary position angles, plain or stretched by YaRN.

A row's turns depend on its position alone, so its bits never depend on the batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from woodstar.runtime.backends.base import Floats, Ints
from woodstar.runtime.models.config import Config

GGUF_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "truncate": "rope.scaling.yarn_truncate",
    "rope_theta": "rope.freq_base",
}
_KNOWN = {*GGUF_KEYS, "type", "mscale", "partial_rotary_factor"}
_KNOWN |= {"mrope_section", "mrope_interleaved"}  # For text, these change nothing.
_RUN = 64


@dataclass(frozen=True, eq=False)
class Rope:
    """Layers that turn alike must share one, since turns are worked out and kept for each."""

    frequencies: Floats  # [width / 2], in radians a position
    amplitude: float = 1.0
    softmax_scale: float = 1.0  # what YaRN asks of latent attention, on top of the amplitude

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def turns(self, positions: Ints, block: int = 1) -> Floats:
        """[rows, width]: cosines, then sines. Angles round to float32, as they did in training."""
        if len(positions) == 1:  # A decoded token's are worked out with those of the next ones.
            run, row = divmod(positions.item() // block * block, _RUN)
            return self._run_of_turns(run)[row : row + 1]
        return self._turns(positions // block * block)

    @cached_property
    def _run_of_turns(self) -> Callable[[int], Floats]:
        """Each rotation has its own cache, since a model may have one for each layer."""
        return lru_cache(4)(lambda run: self._turns(np.arange(_RUN, dtype=np.int32) + run * _RUN))

    def _turns(self, positions: Ints) -> Floats:
        angles = (positions.astype(np.float32)[:, None] * self.frequencies).astype(np.float64)
        turns = np.concatenate((np.cos(angles), np.sin(angles)), axis=1)
        return np.asarray(turns * self.amplitude, np.float32)


UNROTATED = Rope(np.empty(0, np.float32))


def read_width(config: Config, key: str, default: int | None = None) -> int:
    """A number of values that can be rotated."""
    width = config.count(key, default)
    if width % 2 or width > 4096:
        raise config.refuse(key, "even and at most 4096")
    return width


def read_rope(
    config: Config, key: str, default: int | None = None, *, fraction: float = 1.0
) -> Rope:
    """The rotation of as many values as the setting `key` says, which are `fraction` of a head."""
    width = read_width(config, key, default)
    if config.gguf:
        rope = replace(config, aliases=GGUF_KEYS)
    else:
        rope = config.section(config.rope_key)
        for unknown in sorted(rope.values.keys() - _KNOWN):
            rope.choice(unknown, (None,))
    for settings in (config, rope):
        settings.choice("partial_rotary_factor", (fraction,))
    theta = rope.number("rope_theta", config.number("rope_theta", 10000.0, above=1), above=1)
    frequencies = theta ** -(np.arange(0, width, 2) / width)
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", ("default", "none", "yarn"))
    if kind == "yarn":
        return _yarn(config, rope, frequencies, theta)
    if kind == "default":
        rope.choice("factor", (1.0,))  # GGUF takes a factor with no type to mean linear scaling
    return Rope(frequencies.astype(np.float32))


def read_partial_rope(config: Config, width: int, fraction: float) -> Rope:
    """The rotation of a head's first values: `fraction` of them, unless the settings say."""
    fraction = config.number("partial_rotary_factor", fraction)
    fraction = config.section("rope_parameters").number("partial_rotary_factor", fraction)
    rope = read_rope(config, "rope.dimension_count", int(width * fraction), fraction=fraction)
    if rope.width > width:
        raise config.refuse("head_dim", f"at least the {rope.width} values that are rotated")
    return rope


def _yarn(config: Config, rope: Config, frequencies: NDArray[np.float64], theta: float) -> Rope:
    """Slow pairs turn `factor` times slower, fast pairs are kept, and those between are blended."""
    rope.choice("extrapolation_factor", (1.0,))
    context = config.count("max_position_embeddings")
    trained = rope.count("original_max_position_embeddings", context)
    config.choice("original_max_position_embeddings", (trained,))  # The references disagree.
    factor = rope.number("factor", context / trained)
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * times), theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low = pair_that_turns(rope.number("beta_fast", 32))
    high = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)

    rotary, whole = (rope.number(key, 0, above=-1) for key in ("mscale", "mscale_all_dim"))
    if rope.gguf:  # GGUF stores a tenth of `mscale_all_dim`, and takes `mscale` to equal it.
        rotary = whole = 10 * whole
    amplitude = gain(rotary) / gain(whole) if rotary and whole else gain(1)
    return Rope(
        (frequencies * (1 - slowed + slowed / factor)).astype(np.float32),
        rope.number("attention_factor", amplitude),
        gain(whole) ** 2,
    )
