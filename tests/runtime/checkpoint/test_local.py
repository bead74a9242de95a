"""Opening checkpoints on disk, whole and broken, and their identity."""

import json
import os
import re
import shutil

import numpy as np
import pytest

from tests.support.containers import assert_holds, random_tensors, write_gguf, write_safetensors
from woodstar.runtime.checkpoint import Checkpoint, derived, open_checkpoint
from woodstar.runtime.checkpoint.naming import gguf_files
from woodstar.traces.errors import WoodstarError

TENSORS = random_tensors()
INDEX = "model.safetensors.index.json"


@pytest.fixture(params=["safetensors", "gguf"])
def shards(request, tmp_path):
    folder = tmp_path / "mon modèle"
    if request.param == "gguf":
        return write_gguf(folder / "m.gguf", TENSORS, per_shard=2)
    return sorted(write_safetensors(folder, TENSORS, shards=3).glob("*.safetensors"))


def refusal(model):
    with pytest.raises(WoodstarError) as caught:
        open_checkpoint(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_the_folder_and_any_shard_open_the_whole_model(shards):
    before = sorted(shards[0].parent.iterdir())
    for path in (shards[0].parent, f"{shards[0].parent}/", *shards):
        checkpoint = open_checkpoint(path)
        assert checkpoint.files == tuple(shards)
        assert_holds(checkpoint, TENSORS)
    checkpoint.sample_hash()
    assert sorted(shards[0].parent.iterdir()) == before


def test_rows_are_read_alone(shards):
    checkpoint = open_checkpoint(shards[0])
    rows = checkpoint.read(checkpoint.tensors["layer.3.weight"].rows(1, 3))
    assert rows.tobytes() == TENSORS["layer.3.weight"][1:3].tobytes()


def test_short_reads_are_continued(shards, monkeypatch):
    checkpoint, preadv = open_checkpoint(shards[0]), os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, into, at: preadv(file, [into[0][:7]], at))
    found = checkpoint.read(checkpoint.tensors["layer.4.weight"])
    assert found.tobytes() == TENSORS["layer.4.weight"].tobytes()


def test_a_hub_cache_folder_of_links_opens_from_the_top_or_from_inside(shards, tmp_path):
    repo = tmp_path / "models--team--tiny"
    snapshot = repo / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(shards[0].parent.rename(repo / "blobs").iterdir()):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob{number}")))
    for path in (repo, snapshot, snapshot / shards[1].name):
        assert_holds(open_checkpoint(path), TENSORS)
    assert open_checkpoint(repo).name == "team/tiny"
    (snapshot / shards[2].name).resolve().unlink()
    assert refusal(repo) == f"{snapshot / shards[2].name} is a link to a missing file"


def test_a_link_to_one_gguf_shard_finds_the_others(tmp_path):
    (tmp_path / "current").symlink_to(write_gguf(tmp_path / "a/m.gguf", TENSORS, per_shard=2)[1])
    assert_holds(open_checkpoint(tmp_path / "current"), TENSORS)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is cut short"),
        (lambda path: path.write_bytes(b""), "is cut short"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "is a Git LFS",
        ),
        (lambda path: (path.unlink(), os.mkfifo(path)), "is not a regular file"),
    ],
)
@pytest.mark.parametrize("index", [0, 2])
def test_a_broken_shard_is_named_with_the_cause(shards, damage, cause, index):
    damage(shards[index])
    assert refusal(shards[1]).startswith(f"{shards[index]} {cause}")


def test_a_shard_saved_under_another_shards_name_is_refused(shards):
    shutil.copy(shards[0], shards[2])
    assert refusal(shards[0]).startswith(f"{shards[2]} does not match")


def test_a_shard_of_another_model_is_refused(shards, tmp_path):
    other = {f"other.{name}": array for name, array in random_tensors(9).items()}
    write_gguf(tmp_path / "other" / "m.gguf", other, per_shard=3)
    write_safetensors(tmp_path / "other", other, shards=3)
    shutil.copy(tmp_path / "other" / shards[1].name, shards[1])
    assert "does not match" in refusal(shards[0])


def test_a_gguf_shard_that_was_renamed_is_not_taken_for_a_whole_model(tmp_path):
    lone = write_gguf(tmp_path / "m.gguf", TENSORS, per_shard=2)[0].rename(tmp_path / "lone.gguf")
    assert "shard 1 of 3" in refusal(lone)


def test_without_an_index_a_missing_shard_is_known_from_the_names(tmp_path):
    (write_safetensors(tmp_path, TENSORS, shards=3) / INDEX).unlink()
    assert_holds(open_checkpoint(tmp_path), TENSORS)
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    assert "model-00002-of-00003.safetensors is missing" in refusal(tmp_path)


def test_weights_that_the_index_does_not_list_are_ignored(tmp_path):
    (write_safetensors(tmp_path, TENSORS, shards=2) / "consolidated.safetensors").write_text("x")
    assert_holds(open_checkpoint(tmp_path), TENSORS)


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("config.json", "{", "is not valid JSON"),
        ("config.json", "[]", "does not hold a JSON object"),
        ("generation_config.json", "", "is not valid JSON"),
        (INDEX, "{}", "lists no tensors"),
        (INDEX, '{"weight_map": {"w": "../other.safetensors"}}', "must map tensors to"),
    ],
)
def test_broken_settings_are_named(tmp_path, file, text, cause):
    (write_safetensors(tmp_path, TENSORS, shards=2) / file).write_text(text)
    assert refusal(tmp_path).startswith(f"{tmp_path / file} {cause}")


def test_settings_saved_by_a_windows_editor_are_read(tmp_path):
    text = json.dumps({"model_type": "é"}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (write_safetensors(tmp_path, TENSORS) / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert open_checkpoint(tmp_path).config == {"model_type": "é"}


def test_a_gguf_gives_its_sampling_defaults_under_transformers_names(tmp_path):
    metadata = {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}
    [path] = write_gguf(tmp_path / "m.gguf", TENSORS, metadata)
    assert open_checkpoint(path).generation == {"temperature": 0.5, "top_k": 20}


@pytest.mark.parametrize(
    "typed", ["", "granit", "./a/b", "/a/b", "~nobody-here/b", "a/b/c", "a/b.gguf", "models/granit"]
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("woodstar.runtime.checkpoint.hub.open_repo", pytest.fail)
    (tmp_path / "models").mkdir()
    assert "no such file or folder" in refusal(typed)


def test_a_folder_with_no_model_says_so(tmp_path):
    assert refusal(tmp_path) == f"{tmp_path} has no GGUF files and no safetensors files"


def test_a_folder_of_ggufs_takes_a_type_after_a_colon(tmp_path):
    write_gguf(tmp_path / "m-Q8_0.gguf", TENSORS)
    write_gguf(tmp_path / "BF16" / "m-BF16.gguf", random_tensors(seed=1), per_shard=3)
    assert_holds(open_checkpoint(f"{tmp_path}:q8_0"), TENSORS)
    assert_holds(open_checkpoint(f"{tmp_path}:BF16"), random_tensors(seed=1))


REPO = """Qwen3-Q2_K.gguf Qwen3-Q2_K_L.gguf Qwen3-Q4_K_M.gguf Qwen3-UD-Q4_K_M.gguf Qwen3.f16.gguf
    Qwen3-UD-IQ1_S.gguf Qwen3_mxfp4_moe.gguf mmproj-F16.gguf imatrix_unsloth.gguf README.md
    BF16/Qwen3-BF16-00001-of-00002.gguf UD-Q4_K_XL/Qwen3-UD-Q4_K_XL-00002-of-00002.gguf
    Q8_0/model-00001-of-00002.gguf"""


@pytest.mark.parametrize(
    ("quant", "first"),
    [
        (None, "Qwen3-Q4_K_M.gguf"),
        ("q4_k_m", "Qwen3-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "Qwen3-UD-Q4_K_M.gguf"),
        ("Q2_K", "Qwen3-Q2_K.gguf"),
        ("F16", "Qwen3.f16.gguf"),
        ("IQ1_S", "Qwen3-UD-IQ1_S.gguf"),
        ("MXFP4_MOE", "Qwen3_mxfp4_moe.gguf"),
        ("Qwen3-Q2_K_L.gguf", "Qwen3-Q2_K_L.gguf"),
        ("BF16", "BF16/Qwen3-BF16-00001-of-00002.gguf"),
        ("UD-Q4_K_XL", "UD-Q4_K_XL/Qwen3-UD-Q4_K_XL-00001-of-00002.gguf"),
        ("Q8_0", "Q8_0/model-00001-of-00002.gguf"),
        ("model-00002-of-00002.gguf", "Q8_0/model-00001-of-00002.gguf"),
    ],
)
def test_a_type_picks_the_file_that_people_mean(quant, first):
    assert gguf_files("repo", REPO.split(), quant)[0] == first


@pytest.mark.parametrize(
    ("names", "quant", "message"),
    [
        (
            "m-Q4_K_M.gguf m-Q8_0.gguf",
            "Q4_K",
            "no Q4_K model; after a colon, name one of Q4_K_M, Q8_0",
        ),
        (
            "m-Q6_K.gguf m-Q8_0.gguf",
            None,
            "several GGUF models; after a colon, name one of Q6_K, Q8_0",
        ),
        ("a-Q8_0.gguf b-Q8_0.gguf", "Q8_0", "name one of a-Q8_0.gguf, b-Q8_0.gguf"),
    ],
)
def test_an_unclear_choice_lists_what_there_is(names, quant, message):
    with pytest.raises(WoodstarError, match=re.escape(message)):
        gguf_files("repo", names.split(), quant)


@pytest.mark.parametrize("change", ["replace", "cut", "rewrite"])
def test_a_file_that_changes_while_open_is_never_read(shards, change):
    checkpoint = open_checkpoint(shards[0])
    tensor = checkpoint.tensors["layer.0.weight"]
    if change == "replace":
        shutil.copy2(shards[0], shards[0].with_name("new")).replace(shards[0])
    elif change == "cut":
        os.truncate(shards[0], 10)
    else:
        os.utime(shards[0], ns=(0, 0))
    hashes = checkpoint.sample_hash, checkpoint.full_hash
    for use in (lambda: checkpoint.read(tensor), checkpoint.check_unchanged, *hashes):
        with pytest.raises(WoodstarError, match="changed while in use"):
            use()


def test_hashes_survive_copying_and_resharding(shards, tmp_path):
    copy = shutil.copytree(shards[0].parent, tmp_path / "copy")
    whole = tmp_path / "whole"
    if shards[0].suffix == ".gguf":
        write_gguf(whole / "renamed.gguf", TENSORS)
    else:
        write_safetensors(whole, TENSORS)
    forms = map(open_checkpoint, (shards[0], copy, whole))
    assert len({(each.sample_hash(), each.full_hash()) for each in forms}) == 1


def test_hashes_are_those_of_every_release(tmp_path):
    """A conversation saved under one identity is refused under another."""
    tensors = {"b": np.arange(5000, dtype=np.float32), "a": np.ones((2, 32), np.float16)}
    settings = {"llama.count": 3, "llama.scale": 0.1, "llama.list": [1, 2], "general.name": "é"}
    folder = write_safetensors(tmp_path / "folder", tensors, config=settings)
    [file] = write_gguf(tmp_path / "m.gguf", tensors, settings | {"tokenizer.ggml.tokens": ["a"]})
    assert open_checkpoint(folder).sample_hash() == "5e55cf1ef869c22400bcdd426a768edd"
    assert open_checkpoint(file).sample_hash() == "02cb933cf09a6abc109b765cbb8e52cd"
    assert open_checkpoint(file).full_hash() == "a35c3b34d6226d90643fc4fdb4e375ac"


def test_samples_change_with_the_config_and_with_any_one_expert(tmp_path, monkeypatch):
    monkeypatch.setattr("woodstar.runtime.checkpoint.hashing.SAMPLES", 16)
    experts = np.ones((8, 64, 256), np.float32)

    def identity(name, experts, config=None):
        folder = write_safetensors(tmp_path / name, {**TENSORS, "experts": experts}, config=config)
        return open_checkpoint(folder).sample_hash()

    found = [identity("base", experts), identity("config", experts, {"rope_theta": 1})]
    for index in range(8):
        tuned = experts.copy()
        tuned[index] *= 1.001
        found.append(identity(f"tuned{index}", tuned))
    assert len(set(found)) == len(found)


def test_samples_are_remembered_until_a_file_changes(shards, monkeypatch):
    first, status = open_checkpoint(shards[0]).sample_hash(), shards[1].stat()
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "_read_samples", pytest.fail)
        assert open_checkpoint(shards[0]).sample_hash() == first
    while shards[1].stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        shards[1].write_bytes(shards[1].read_bytes()[:-4] + bytes(4))
    os.utime(shards[1], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_checkpoint(shards[0]).sample_hash() != first


def test_samples_are_right_with_a_damaged_or_unwritable_cache(shards, cache):
    first = open_checkpoint(shards[0]).sample_hash()
    [digest] = cache.rglob("digest")
    digest.write_bytes(bytes(16))
    assert open_checkpoint(shards[0]).sample_hash() == first
    shutil.rmtree(cache)
    cache.write_text("a file where the folder should be")
    assert open_checkpoint(shards[0]).sample_hash() == first


def test_the_cache_keeps_the_entries_that_were_used_last(shards, cache, monkeypatch):
    monkeypatch.setattr(derived, "MOST_ENTRIES", 3)

    def use(kind):
        return derived.remember(kind, shards, lambda: {"file": b""}).folder

    for age, kind in enumerate("abc"):
        os.utime(use(kind), (age, age))
    assert {use("a"), use("d"), use("c")} == set((cache / "derived").iterdir())
