"""The safetensors and GGUF header parsers, against those formats' own readers and writers."""

import json
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import save

from tests.support.containers import random_tensors, source_of, write_gguf
from woodstar.pager.formats.gguf import READ_AHEAD, TENSOR_TYPES, read_header
from woodstar.pager.formats.headers import Source
from woodstar.pager.formats.safetensors import read_tensors
from woodstar.pager.formats.tensors import BLOCKS, stored_bytes
from woodstar.traces.errors import WoodstarError

METADATA = {
    "a.count": 7,
    "a.scale": 0.5,
    "a.flag": True,
    "a.text": "naïve 北京",
    "a.heads": [1, 2, 3],
    "a.names": ["x", ""],
    "tokenizer.ggml.tokens": ["a", "bé", "", "d"],
    "tokenizer.ggml.scores": [0.5, -1.0, 2.0, 0.0],
}


def in_memory(data, size=None, reads=None):
    """With `size`, a file that goes on in zeros."""
    size = len(data) if size is None else size

    def read(offset, length):
        assert length <= 2 * READ_AHEAD, "a header's claim was believed"
        if reads is not None:
            reads.append(length)
        return data[offset : offset + length].ljust(max(min(length, size - offset), 0), b"\0")

    return Source(Path("model"), size, read)


def gguf_tensors(source):
    header = read_header(source)
    for key in header.deferred:
        header.array(key)
    return header.tensors


def safetensors_with(entry):
    """After a sound entry of the same type and shape, which must not vouch for it."""
    sound = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"v": sound, "w": entry}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(64)


@pytest.fixture(params=["safetensors", "gguf"])
def sample(request, tmp_path):
    """A parser, and the bytes of a file for it that end with a tensor."""
    tensors = random_tensors(3, shape=(1, 8))
    if request.param == "safetensors":
        return read_tensors, save(tensors, metadata={"format": "pt"})
    return gguf_tensors, write_gguf(tmp_path / "m.gguf", tensors, METADATA)[0].read_bytes()


def test_safetensors_places_every_tensor():
    kinds = {"F32": "f4", "F16": "f2", "I64": "i8", "U8": "u1", "BOOL": "?"}
    arrays = {name: np.arange(6).astype(kind).reshape(2, 3) for name, kind in kinds.items()}
    data = save({**arrays, "scalar": np.array(1.5, "f4"), "empty": np.zeros((0, 4), "f4")})
    tensors = {tensor.name: tensor for tensor in read_tensors(in_memory(data))}
    for name, array in arrays.items():
        extent = tensors[name].extent
        assert (tensors[name].format, tensors[name].shape) == (name, (2, 3))
        assert data[extent.offset : extent.offset + extent.length] == array.tobytes()
    assert (tensors["scalar"].extent.length, tensors["empty"].extent.length) == (4, 0)


def test_gguf_agrees_with_the_gguf_package_on_every_type(tmp_path):
    kinds = [kind for kind in gguf.GGMLQuantizationType if kind.name in BLOCKS]
    assert all(TENSOR_TYPES[kind.value] == kind.name for kind in gguf.GGMLQuantizationType)
    stored = {k.name: (np.zeros((2, 3, stored_bytes(k.name, 256)), np.uint8), k) for k in kinds}
    [path] = write_gguf(tmp_path / "m.gguf", stored, METADATA)
    ours, theirs = read_header(source_of(path)).tensors, gguf.GGUFReader(path).tensors
    assert [(t.name, t.format, t.shape, t.extent.offset, t.extent.length) for t in ours] == [
        (t.name, t.tensor_type.name, (2, 3, 256), t.data_offset, t.n_bytes) for t in theirs
    ]


def test_gguf_leaves_big_arrays_until_asked(tmp_path):
    words = [f"word{i}" * (i % 7) for i in range(60_000)]  # crosses the read-ahead window
    metadata = {**METADATA, "a.words": words, "a.last": 1}
    header = read_header(source_of(write_gguf(tmp_path / "m.gguf", {}, metadata)[0]))
    assert set(header.deferred) == {"a.words", "tokenizer.ggml.tokens", "tokenizer.ggml.scores"}
    found = {key: header.metadata.get(key) or header.array(key) for key in metadata}
    assert found == metadata
    assert header.array("a.absent") is header.array("a.count") is None


def test_a_file_cut_anywhere_is_called_cut(sample):
    parse, data = sample
    for size in range(len(data)):
        with pytest.raises(WoodstarError, match=r"^model is cut short"):
            parse(in_memory(data[:size]))


def test_a_git_lfs_pointer_is_named(sample):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    with pytest.raises(WoodstarError, match="Git LFS pointer"):
        sample[0](in_memory(pointer))


def test_an_error_page_saved_as_a_model_is_refused(sample):
    with pytest.raises(WoodstarError, match=r"is not a (GGUF|safetensors) file"):
        sample[0](in_memory(b"<!doctype html><title>Not found</title>"))


@pytest.mark.parametrize(("number", "name"), [(34, "TQ1_0"), (999, "number 999")])
def test_an_unknown_gguf_type_is_named(number, name):
    entry = struct.pack("<Q1sIQIQ", 1, b"w", 1, 256, number, 0)
    with pytest.raises(WoodstarError, match=f"'w' as the unsupported tensor type '{name}'"):
        read_header(in_memory(struct.pack("<4sIQQ", b"GGUF", 3, 1, 0) + entry, size=4096))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"dtype": "C64", "shape": [2], "data_offsets": [0, 16]}, "tensor type 'C64'"),
        ({"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}, "do not agree"),
        ({"dtype": "F32", "shape": [-2, -1], "data_offsets": [0, 8]}, "do not agree"),
        ({"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]}, "do not agree"),
        ({"dtype": "F32", "shape": [2.0], "data_offsets": [0, 8]}, "do not agree"),
        ({"dtype": "F32", "shape": [2], "data_offsets": [0, 8.0]}, "do not agree"),
        ({"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}, "cut short"),
        ({"dtype": "F32", "shape": [2], "data_offsets": [60, 68]}, "cut short"),
        (None, "do not agree"),
    ],
)
def test_a_wrong_safetensors_entry_is_refused(entry, cause):
    with pytest.raises(WoodstarError, match=cause):
        read_tensors(in_memory(safetensors_with(entry)))


@pytest.mark.parametrize(
    ("parse", "start"),
    [
        (read_tensors, struct.pack("<Q", 2**35) + b"{"),
        (read_header, struct.pack("<4sIQQ", b"GGUF", 3, 2**33, 0)),
        (read_header, struct.pack("<4sIQQ", b"GGUF", 3, 2**19, 0)),
        (read_header, struct.pack("<4sIQQ", b"GGUF", 3, 0, 2**33)),
        (read_header, struct.pack("<4sIQQ", b"GGUF", 3, 0, 2**19)),
        (read_header, struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, 2**33)),
        (read_header, struct.pack("<4sIQQQ1sIIQ", b"GGUF", 3, 0, 1, 1, b"k", 9, 8, 2**33)),
        (read_header, struct.pack("<4sIQQQ1sI", b"GGUF", 3, 1, 0, 1, b"w", 2**31)),
        (read_header, struct.pack(">4sIQQ", b"GGUF", 3, 1, 1)),
    ],
)
def test_an_absurd_claim_is_refused_at_the_first_read_even_if_the_file_is_that_big(parse, start):
    reads = []
    with pytest.raises(WoodstarError):
        parse(in_memory(start, size=2**40, reads=reads))
    assert len(reads) == 1


def test_a_damaged_header_is_refused_in_one_line_or_stays_inside_the_file(sample):
    parse, data = sample
    rng, refused, rounds = np.random.default_rng(0), 0, 2000
    for _ in range(rounds):
        damaged = bytearray(data)
        for at in rng.integers(len(data), size=rng.integers(1, 4)):
            options = [bytes([rng.integers(256)]), b"\xff" * 8, b"\0" * 4, b"", b"9", b"-"]
            patch = options[rng.integers(len(options))]
            damaged[at : at + max(len(patch), 1)] = patch
        try:
            tensors = parse(in_memory(bytes(damaged)))
        except WoodstarError as error:
            assert "\n" not in str(error)
            refused += 1
            continue
        for tensor in tensors:
            assert 0 <= tensor.extent.offset <= len(damaged) - tensor.extent.length
            assert tensor.extent.length == stored_bytes(tensor.format, np.prod(tensor.shape))
    assert rounds / 4 < refused < rounds
