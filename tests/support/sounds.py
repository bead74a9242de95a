"""Sounds that move through most levels of most bands."""

import numpy as np
import soundfile


def sound(seconds, rate=16_000, seed=0):
    """A rising tone in noise that swells from silence."""
    rng, time = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    tone = np.sin(2 * np.pi * (100 + 3000 * time / seconds) * time)
    swell = 10 ** (-6 * np.cos(5 * time) ** 2)
    return (0.5 * swell * (tone + 0.2 * rng.standard_normal(len(time)))).astype(np.float32)


def write_sound(path, seconds=1.0, seed=0):
    soundfile.write(path, sound(seconds, seed=seed), 16_000)
    return path
