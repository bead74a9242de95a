"""Files that a release wrote must open in every later one. Never rewrite those in `released/`."""

import shutil
from pathlib import Path

import pytest

from tests.kv.support import (
    IDENTITY,
    LAYOUTS,
    RECURRENT,
    computed,
    contents,
    loaded,
    open_conversation,
    restored,
    turns_at,
    write_conversation,
)
from woodstar.kv import catalog
from woodstar.kv.keys import content_key
from woodstar.kv.store import Store

RELEASED = Path(__file__).parent / "released"
KEYS = [5, 999, content_key(7, b"a clip"), 0, 42]


def write_every_format(folder):
    for name, layout in LAYOUTS.items():
        write_conversation(folder / f"{name}.coli_kv", layout, KEYS, [2, 5])
    store = Store(folder / "store", RECURRENT, IDENTITY, 10**6)
    store.save(computed(RECURRENT, KEYS[:2]))
    store.save(computed(RECURRENT, KEYS))
    (folder / "store" / "lock").unlink(missing_ok=True)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


@pytest.mark.parametrize("name", [*(f"{name}.coli_kv" for name in LAYOUTS), "mla.coli_kv.zst"])
def test_a_released_conversation_opens_exact_with_all_its_rows(released, name):
    layout = LAYOUTS[name.partition(".")[0]]
    with open_conversation(released / name, layout) as conversation:
        assert (conversation.turns, conversation.notices) == (turns_at(0, 2), [])
        assert loaded(conversation, layout).keys == KEYS


def test_a_released_store_is_found_and_listed(released):
    store = Store(released / "store", RECURRENT, IDENTITY, 10**6)
    assert restored(store, RECURRENT, KEYS).keys == KEYS
    (listed,) = catalog.list_store(store.folder)
    assert (listed.model, listed.positions) == ("toy", 5)


def test_this_release_writes_the_same_bytes(tmp_path):
    """Apart from the compressed file, whose bytes are zstd's to choose."""
    write_every_format(tmp_path)
    ours, theirs = (
        {
            path.relative_to(top): data
            for path, data in contents(top).items()
            if path.suffix != ".zst"
        }
        for top in (tmp_path, RELEASED)
    )
    assert ours == theirs
