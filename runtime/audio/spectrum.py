"""Samples to codes: a log-mel spectrogram, with each value rounded to one of a few levels."""

from base64 import b64encode
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from woodstar.runtime.audio.decode import RATE, Sound, samples
from woodstar.runtime.audio.frames import AudioFormat
from woodstar.runtime.backends.base import Floats

HOP = RATE // 20  # a frame is 50 ms
WINDOW = 2 * HOP  # a frame's own samples, and those of the frame before
_LEAST_MAGNITUDE = 1e-5
_LEAST_ENERGY = 1e-10
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


def read_audio(sound: Sound, format: AudioFormat) -> dict[str, str]:
    """A content part for a message."""
    levels = np.linspace(format.lowest, format.highest, format.levels)
    bounds = (levels[:-1] + levels[1:]) / 2
    blocks = (bounds.searchsorted(block) for block in log_mel(samples(sound), format.bands))
    codes = b"".join(block.astype(np.uint8).tobytes() for block in blocks)
    return {"type": "audio", "codes": b64encode(codes).decode()}


def log_mel(blocks: Iterable[Floats], bands: int) -> Iterator[NDArray[np.float64]]:
    """Runs of [frames, bands]."""
    hann, filters = np.hanning(WINDOW + 1)[:-1], _mel_filters(bands)
    for frames in _windows(blocks):
        magnitudes = np.abs(np.fft.rfft(frames * hann)).clip(_LEAST_MAGNITUDE)
        yield np.log10(np.einsum("tf,bf->tb", magnitudes, filters).clip(_LEAST_ENERGY))


def _windows(blocks: Iterable[Floats]) -> Iterator[Floats]:
    """Runs of [frames, WINDOW]. Silence comes before the first frame, and fills the last."""
    held = np.zeros(HOP, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        if len(held) >= WINDOW:
            frames = sliding_window_view(held, WINDOW)[::HOP]
            held = held[len(frames) * HOP :]
            yield frames
    if len(held) > HOP:
        yield np.pad(held, (0, WINDOW - len(held)))[None]


def _mel_filters(bands: int) -> NDArray[np.float64]:
    """[bands, frequencies]: overlapping triangles of area 1, evenly spaced in mels."""
    mels = np.linspace(0, _KNEE_MELS + np.log(RATE / 2 / _KNEE_HZ) / _LOG_STEP, bands + 2)
    above = np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    edges = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)
    hertz, corners = np.fft.rfftfreq(WINDOW, 1 / RATE), sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, each, (0, 2 / np.ptp(each), 0)) for each in corners])
