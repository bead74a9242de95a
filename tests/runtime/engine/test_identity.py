"""Whose saved state an engine takes, seen from outside."""

import shutil

import pytest

from tests.runtime.engine.support import checked, opened, run, sampling
from tests.support import tiny
from tests.support.bare import prompt
from woodstar.runtime import Chat
from woodstar.runtime.checkpoint import hashing, open_checkpoint

pytestmark = pytest.mark.anyio

IDS = prompt(40)


async def turn(engine, path, ids):
    """The tokens reused, once the answer has the bits of a cold run's."""
    async with Chat.open(engine, path) as chat:
        generation = chat.send_raw(ids, sampling(2))
        return (await checked(engine, generation, generation.prompt)).usage.cached_tokens


@pytest.mark.parametrize("family", tiny.FAMILIES)
async def test_a_file_without_its_companion_opens_on_its_own_model(family, tmp_path):
    async with opened(tiny.safetensors(family), reuse=False) as engine:
        await turn(engine, tmp_path / "chat", IDS)
        (tmp_path / "chat.meta").unlink()
        async with Chat.open(engine, tmp_path / "chat") as chat:
            assert chat.ids[:40] == IDS
        assert await turn(engine, tmp_path / "chat", [7]) == 0
        assert await turn(engine, tmp_path / "chat", [8]) > 40


async def test_a_copy_gets_the_state_and_a_copy_with_one_row_edited_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "SAMPLES", 8)
    original = shutil.copy(tiny.gguf(format="F32"), tmp_path / "original.gguf")
    copy, edited = (shutil.copy2(original, tmp_path / f"{name}.gguf") for name in ("a", "b"))
    row = open_checkpoint(edited).tensors["token_embd.weight"].item(IDS[0]).extent
    with edited.open("r+b") as file:
        file.seek(row.offset)
        file.write(bytes(row.length))
    assert open_checkpoint(edited).sample_hash() == open_checkpoint(original).sample_hash()
    for model, reused in (original, 0), (edited, 0), (copy, 39):
        async with opened(model, cache_dir=tmp_path / "store") as engine:
            assert (await run(engine, IDS)).usage.cached_tokens == reused
