"""Safetensors and GGUF files with arbitrary contents, written by those formats' own libraries."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from woodstar.runtime.checkpoint.files import LocalFile


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty folder for the files derived from checkpoints."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "cache")
    return tmp_path / "cache"


def random_tensors(count=6, seed=0, shape=(4, 32)):
    rng = np.random.default_rng(seed)
    return {f"layer.{i}.weight": rng.standard_normal(shape, np.float32) for i in range(count)}


def write_safetensors(folder, tensors, shards=1, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "test"}))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    places = {}
    for shard in range(shards):
        file, names = (
            f"model-{shard + 1:05}-of-{shards:05}.safetensors",
            list(tensors)[shard::shards],
        )
        save_file({name: tensors[name] for name in names}, folder / file)
        places |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def write_gguf(path, tensors=(), metadata=(), per_shard=0):
    """Returns the files. A tensor is an array, or its stored bytes and their type."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=per_shard)
    for key, value in dict(metadata).items():
        unsigned = type(value) is int
        kind = gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, tensor in dict(tensors).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def source_of(path):
    return LocalFile(path).source()


def assert_holds(checkpoint, tensors):
    assert checkpoint.tensors.keys() == tensors.keys()
    for name, expected in tensors.items():
        tensor = checkpoint.tensors[name]
        found = checkpoint.read(tensor).view(expected.dtype).reshape(tensor.shape)
        np.testing.assert_array_equal(found, expected)
