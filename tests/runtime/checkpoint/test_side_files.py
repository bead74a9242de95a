"""Drafts, projectors and adapters lie beside a model, and are never taken for it."""

from pathlib import Path

import pytest

from woodstar.runtime.checkpoint.naming import gguf_files, holds_safetensors, safetensors_files
from woodstar.traces.errors import WoodstarError

MODEL = "gpt-oss-20b-MXFP4.gguf"
PREFIXES = (
    "eagle3-",
    "EAGLE3_",
    "dflash-",
    "dspark-",
    "mtp-",
    "draft-",
    "mmproj-",
    "MTP/",
    "a/mtp-",
)
CERTAIN = [f"{prefix}m-Q8_0.gguf" for prefix in PREFIXES] + ["imatrix.gguf", "m.mmproj-Q8_0.gguf"]
LIKELY = [f"m-{name}.gguf" for name in ("DFlash-Q8_0", "Q8_0-MTP", "eagle3-Q8_0", "Q8_0-LoRA")]


@pytest.mark.parametrize("side", CERTAIN + LIKELY)
def test_a_side_file_is_picked_only_by_its_name(side):
    names = [MODEL, side]
    assert gguf_files("repo", names, None) == [MODEL]
    assert gguf_files("repo", names, side) == [side]
    with pytest.raises(WoodstarError, match=r"no Q8_0 model; after a colon, name one of MXFP4$"):
        gguf_files("repo", names, "Q8_0")


def test_side_files_alone_are_no_model():
    with pytest.raises(WoodstarError, match=r"only draft or side files: .*dflash-m-Q8_0.gguf"):
        gguf_files("repo", CERTAIN, None)


@pytest.mark.parametrize(
    "model", ["m-9b-mtp-kl-Q8_0.gguf", "V4-DSpark-Q8_0.gguf", "Drafty-Q8_0.gguf", "Eagle-Q8_0.gguf"]
)
def test_a_model_may_have_such_a_word_in_its_own_name(model):
    assert gguf_files("repo", [model, f"mtp-{model}"], "Q8_0") == [model]


def test_safetensors_beside_a_model_are_not_its_shards():
    sides = ["adapter_model.safetensors", "mtp.safetensors"]
    assert not holds_safetensors([MODEL, *sides])
    assert safetensors_files(Path(), ["m.safetensors", *sides]) == ["m.safetensors"]
