"""From a file to codes, against the loader, feature extractor and processor of transformers."""

import tracemalloc
from base64 import b64decode
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from transformers import InklingFeatureExtractor, InklingProcessor
from transformers.audio_utils import load_audio

from tests.support.sounds import sound, write_sound
from woodstar.runtime.audio import decode
from woodstar.runtime.audio.decode import samples
from woodstar.runtime.audio.frames import AudioFormat
from woodstar.runtime.audio.spectrum import log_mel, read_audio
from woodstar.traces.errors import WoodstarError

FORMAT = AudioFormat(token=7, bands=80, levels=16, lowest=-7.0, highest=2.0)


def codes(source):
    return np.frombuffer(b64decode(read_audio(source, FORMAT)["codes"]), np.uint8).reshape(-1, 80)


def features(wave):
    return InklingFeatureExtractor()(wave, 16_000, return_tensors="pt").input_features[0]


@pytest.mark.parametrize("length", [1, 799, 800, 801, 1600, 16_000, 16_001, 70_123])
def test_the_spectrum_and_its_codes_are_those_of_transformers(length):
    import torch

    wave = sound(5)[-length:]
    wave[3000:6000] = 0
    expected = features(wave)
    found = np.concatenate(list(log_mel(samples((wave, 16_000)), 80)))
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    processor = SimpleNamespace(
        bin_centers=torch.linspace(-7, 2, 16), dmel_min_value=-7, dmel_max_value=2
    )
    rounded = InklingProcessor._extract_dmel_bins(processor, expected)
    np.testing.assert_array_equal(codes((wave, 16_000)), rounded)
    assert length < 70_000 or len(np.unique(rounded)) > 10


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_16", 16_000, 1),
        ("a.wav", "PCM_U8", 8_000, 1),
        ("my clip é.WAV", "PCM_24", 44_100, 2),
        ("a.wav", "FLOAT", 96_000, 6),
        ("a.aiff", "PCM_16", 22_050, 2),
        ("a.flac", "PCM_16", 48_000, 2),
        ("a.mp3", "MPEG_LAYER_III", 44_100, 2),
        ("a.mp3", "MPEG_LAYER_III", 16_000, 1),
        ("a.ogg", "VORBIS", 11_025, 1),
        ("a.ogg", "OPUS", 48_000, 1),
    ],
)
def test_a_file_gives_the_samples_that_transformers_loads(name, subtype, rate, channels, tmp_path):
    wave = np.stack([sound(3.2171, rate, seed) for seed in range(channels)], axis=1)
    soundfile.write(path := tmp_path / name, wave, rate, subtype)
    expected = load_audio(str(path), backend="soundfile")
    np.testing.assert_allclose(np.concatenate(list(samples(path))), expected, atol=1e-6, rtol=0)


def test_the_same_sound_has_the_same_codes_however_it_is_held(tmp_path):
    wave, rate = soundfile.read(write_sound(tmp_path / "a.wav"))
    soundfile.write(tmp_path / "a.flac", np.stack([wave, wave], axis=1), rate)
    misnamed = (tmp_path / "a.flac").rename(tmp_path / "a.raw")
    parts = [read_audio(each, FORMAT) for each in (tmp_path / "a.wav", misnamed, (wave, rate))]
    assert parts[0] == parts[1] == parts[2]


def test_a_recording_that_was_cut_short_gives_what_it_holds(tmp_path):
    path = write_sound(tmp_path / "a.wav", 2)
    whole = codes(path)
    path.write_bytes(path.read_bytes()[: -2 * 16_000])
    np.testing.assert_array_equal(codes(path), whole[:20])


def test_a_stream_with_no_length_is_read_to_its_end_or_to_the_limit(tmp_path, monkeypatch):
    path = write_sound(tmp_path / "a.flac", 2)
    whole, data = codes(path), bytearray(path.read_bytes())
    data[22:26] = bytes(4)  # the count of samples
    path.write_bytes(data)
    np.testing.assert_array_equal(codes(path), whole)
    monkeypatch.setattr(decode, "MAX_MINUTES", 1 / 60)
    with pytest.raises(WoodstarError, match="longer than the limit"):
        codes(path)


def test_a_long_file_takes_little_memory(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.zeros((60 * 48_000, 2), np.int16), 48_000)
    tracemalloc.start()
    try:
        assert len(codes(path)) == 1200
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("make", "naming"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.write_bytes(b""), "as WAV, FLAC"),
        (lambda path: path.write_text("Dear diary, " * 20), "as WAV, FLAC"),
        (lambda path: soundfile.write(path, np.zeros(0), 16_000), "holds no samples"),
        (lambda path: soundfile.write(path, [0, np.nan], 16_000, "FLOAT"), "not finite"),
        (lambda path: soundfile.write(path, np.zeros(9), 50), "sample rate of 50"),
        (lambda path: soundfile.write(path, np.zeros(1_200_001), 1000), "limit of 20 minutes"),
    ],
)
def test_a_bad_file_is_refused_by_name(make, naming, tmp_path):
    make(path := tmp_path / "a.wav")
    with pytest.raises(WoodstarError, match=naming) as caught:
        codes(path)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("source", "naming"),
    [
        ((np.zeros(99, np.int16), 16_000), "must be floats"),
        ((np.zeros((2, 16_000)), 16_000), r"\[frames, channels\]"),
        (np.zeros(99), r"\(samples, rate\)"),
        ((np.zeros(99), 0.5), "sample rate of 0.5"),
        (([], 16_000), "no samples"),
    ],
)
def test_bad_samples_are_refused(source, naming):
    with pytest.raises(WoodstarError, match=naming):
        codes(source)
