"""A sound file or an array, as mono samples at one rate. It takes a second's memory at a time."""

from collections.abc import Iterable, Iterator
from itertools import count
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np
import soundfile
import soxr
from numpy.typing import ArrayLike

from woodstar.runtime.backends.base import Floats
from woodstar.traces.errors import WoodstarError

# A file, or samples from -1 to 1, [frames] or [frames, channels], with their rate.
Sound: TypeAlias = str | PathLike[str] | tuple[ArrayLike, int]

RATE = 16_000
MAX_MINUTES = 20
_RATES = range(1_000, 768_001)
_UNKNOWN_LENGTH = 2**63 - 1  # libsndfile's, for a file that was written as a stream
_MAX_CHANNELS = 64  # of an array; one with more has its axes the wrong way round


class _Forwards(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after each read if it can, and a seek loses an MP3 decoder's state."""

    def seekable(self) -> bool:
        return False


def samples(sound: Sound) -> Iterator[Floats]:
    match sound:
        case str() | PathLike():
            return _from_file(Path(sound).expanduser())
        case (values, rate):
            return _from_array(np.asarray(values), rate)
    raise WoodstarError("audio must be a file's path, or (samples, rate)")


def _from_array(values: Floats, rate: int) -> Iterator[Floats]:
    if values.dtype.kind != "f" or values.ndim not in (1, 2) or values[:1].size > _MAX_CHANNELS:
        raise WoodstarError("audio samples must be floats: [frames] or [frames, channels]")
    _check("the audio", len(values), rate)
    blocks = (values[at : at + rate] for at in range(0, len(values), rate))
    return _resampled("the audio", blocks, rate)


def _from_file(path: Path) -> Iterator[Floats]:
    try:
        with path.open("rb") as raw, _Forwards(raw.fileno(), closefd=False) as file:
            known = file.frames != _UNKNOWN_LENGTH
            _check(str(path), file.frames * known, file.samplerate)
            blocks = (file.read(file.samplerate, "float32") for _ in count())
            yield from _resampled(str(path), blocks, file.samplerate)
    except OSError as error:
        raise WoodstarError(f"cannot read {path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise WoodstarError(
            f"cannot read {path} as WAV, FLAC, MP3, Ogg or AIFF: {error.error_string}"
        ) from None


def _check(name: str, frames: int, rate: int) -> None:
    if not isinstance(rate, int | np.integer) or rate not in _RATES:
        raise WoodstarError(
            f"{name} has a sample rate of {rate!r}; it must be {_RATES[0]} to {_RATES[-1]} Hz"
        )
    if frames > 60 * MAX_MINUTES * rate:
        raise WoodstarError(f"{name} is longer than the limit of {MAX_MINUTES} minutes")


def _resampled(name: str, blocks: Iterable[Floats], rate: int) -> Iterator[Floats]:
    """The length is rounded up, as transformers and librosa round it."""
    stream, taken, given = soxr.ResampleStream(rate, RATE, 1, quality="HQ"), 0, 0
    for block in blocks:
        if not block.size:
            break
        mono = block.reshape(len(block), -1).mean(axis=1, dtype=np.float32)
        if not np.isfinite(mono).all():
            raise WoodstarError(f"{name} holds samples that are not finite numbers")
        resampled = mono if rate == RATE else stream.resample_chunk(mono)
        taken, given = taken + len(mono), given + len(resampled)
        _check(name, taken, rate)
        yield resampled
    if not taken:
        raise WoodstarError(f"{name} holds no samples")
    last = stream.resample_chunk(np.empty(0, np.float32), last=True)
    missing = -(-taken * RATE // rate) - given
    yield np.pad(last, (0, missing))[:missing]
