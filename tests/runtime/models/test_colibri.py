"""A sparse model and a conversation that Colibri saved with it."""

import json

import numpy as np
import pytest

from tests.support.bare import Bare
from tests.support.places import OUTSIDE_DATA

FOLDER = OUTSIDE_DATA / "colibri"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="needs the shared Colibri conversation")


@pytest.fixture
def expected():
    return json.loads((FOLDER / "expected.json").read_text())


def test_greedy_tokens_are_colibris(expected, backend):
    bare, tokens = Bare(FOLDER / "model", backend), []
    fed, ids = 0, expected["file_token_ids"] + expected["feed_token_ids"]
    for _ in expected["next_greedy_token_ids"]:
        tokens.append(int(bare.step([(0, fed, ids)], [len(ids) - 1]).argmax()))
        fed, ids = fed + len(ids), tokens[-1:]
    assert tokens == expected["next_greedy_token_ids"]


def test_stored_rows_in_layout_order_are_colibris_records(expected, backend):
    bare, ids = Bare(FOLDER / "model", backend), expected["file_token_ids"]
    bare.step([(0, 0, ids)], wanted=[])
    ours = np.hstack([bare.stored(plane, len(ids))[:, 0] for plane in bare.model.layout.planes])
    records = np.fromfile(FOLDER / "conversation.coli_kv", "<f4", offset=40).reshape(len(ids), -1)
    np.testing.assert_allclose(ours, records[:, 1:], atol=1e-4, rtol=0)
