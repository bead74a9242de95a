"""Against a conversation that Colibri saved, with the model that it ran."""

import json

import numpy as np
import pytest

from tests.kv.support import empty, open_conversation
from tests.support.bare import Bare, ints
from tests.support.places import OUTSIDE_DATA
from woodstar.runtime.backends.base import Placement
from woodstar.runtime.models import Batch
from woodstar.traces.errors import WoodstarError

COLIBRI = OUTSIDE_DATA / "colibri"
pytestmark = pytest.mark.skipif(not COLIBRI.exists(), reason="needs the file that Colibri wrote")


@pytest.fixture(scope="module")
def model():
    return Bare(COLIBRI / "model").model


@pytest.fixture
def expected():
    return json.loads((COLIBRI / "expected.json").read_text())


@pytest.fixture
def theirs(path):
    path.write_bytes((COLIBRI / "conversation.coli_kv").read_bytes())
    return path


def next_token(model, state, ids):
    state.reserve(len(ids))
    positions = ints(range(len(state), len(state) + len(ids)))
    placement = Placement(positions, ints([0] * len(ids)), ints([state.pages]))
    logits = model.forward(Batch(ints(ids), placement, state.pool.array, ints([len(ids) - 1])))
    state.record(ids)
    return int(logits.argmax())


def load(path, model):
    state = empty(model.layout)
    options = {"recompute": model.first_rows, "trust_rows": True}
    with open_conversation(path, model.layout, **options) as conversation:
        conversation.load(state, [*conversation.keys, 0])
    return state


def save(state, path):
    with open_conversation(path, state.pool.layout) as conversation:
        conversation.save(state, [])
    return path.read_bytes()


def test_it_resumes_to_the_tokens_that_colibri_gave(model, theirs, expected):
    state = load(theirs, model)
    assert state.keys == expected["file_token_ids"]
    tokens = [next_token(model, state, expected["feed_token_ids"])]
    while len(tokens) < 16:
        tokens.append(next_token(model, state, tokens[-1:]))
    assert tokens == expected["next_greedy_token_ids"]


def test_it_is_written_back_byte_for_byte(model, theirs):
    assert save(load(theirs, model), theirs.with_name("copy")) == theirs.read_bytes()


def test_our_file_for_the_same_ids_matches_it_within_rounding(model, theirs, expected):
    state = empty(model.layout)
    next_token(model, state, expected["file_token_ids"])
    files = save(state, theirs.with_name("ours")), theirs.read_bytes()
    ours, other = (np.frombuffer(data, "<f4", offset=40).reshape(103, -1) for data in files)
    assert files[0][:40] == files[1][:40]
    assert ours[:, 0].tobytes() == other[:, 0].tobytes()
    np.testing.assert_allclose(ours[:, 1:], other[:, 1:], rtol=0, atol=6e-5)


def test_the_check_sees_a_model_that_rotates_otherwise(model, theirs):
    def shifted(ids, positions):
        return model.first_rows(ids, positions + 7)

    with pytest.raises(WoodstarError, match="first layer is not"):
        open_conversation(theirs, model.layout, recompute=shifted)
