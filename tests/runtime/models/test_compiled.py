"""A step that is played from a tape has the bits of one that Python runs, and runs no layer."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest

from tests.support import heads, tiny
from tests.support.bare import Bare, prompt
from woodstar.runtime.models.journal import MOST_ROWS
from woodstar.runtime.models.layers.grouped import GroupedAttention
from woodstar.runtime.models.layers.rope import Rope
from woodstar.runtime.models.step import Step


@pytest.fixture
def steps_in_python(monkeypatch):
    """By backend, how often the layers have run as Python."""
    counts, begin = Counter(), Step.__init__

    def counting(step, backend, *more):
        counts[backend] += 1
        begin(step, backend, *more)

    monkeypatch.setattr(Step, "__init__", counting)
    return counts


@pytest.mark.parametrize(
    ("make", "precision"), [(tiny.quantised, "fast"), (tiny.safetensors, "f32")]
)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_is_played_with_the_same_bits(family, make, precision, steps_in_python):
    played, plain = (Bare(make(family), "cpu", precision, 2, 3, paged=p) for p in (True, False))
    rng, fed, steps = np.random.default_rng(0), [0, 0, 0], 0
    # Long enough to pass each family's window, selection and floor.
    for shape, count in (({0: 1}, 150), ({0: 1, 2: 1}, 20), ({1: 3, 0: MOST_ROWS - 3}, 30)):
        for index in range(count):
            pieces = [(s, fed[s], rng.integers(0, 256, rows).tolist()) for s, rows in shape.items()]
            played.pager.looks_ahead = index > count // 2
            if index % 7 == 0:  # as after a snapshot or a fork
                moved = [{k: v.copy() for k, v in state.items()} for state in played.carried]
                for state in played.carried:
                    for part in state.values():
                        part[:] = np.nan
                played.carried = moved
            assert played.step(pieces).tobytes() == plain.step(pieces).tobytes()
            fed, steps = [at + shape.get(s, 0) for s, at in enumerate(fed)], steps + 1
    assert played.pages.tobytes() == plain.pages.tobytes()
    assert steps_in_python[plain.backend] == steps > 4 * steps_in_python[played.backend]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_step_is_replayed_whole_from_a_table_on_disk(family, monkeypatch):
    ids, model = prompt(30), tiny.quantised(family)
    expected = Bare(model, "cpu", "fast").logits(ids)
    monkeypatch.setattr("woodstar.runtime.models.decoder.CACHE_BYTES", 0)
    bare, replay, anew = Bare(model, "cpu", "fast", paged=True), None, []
    assert bare.step([(0, 0, ids[:9])]).tobytes() == expected[:9].tobytes()
    for at in range(9, 30):
        batch = bare.batch([(0, at, [ids[at]])], decodes=True)
        bare.pager.looks_ahead = at >= 20
        if replay:
            replay.ids[0], replay.positions[0], replay.earlier[0] = ids[at], at, ids[:at]
        if replay and replay.suits():
            replay.play(batch.between_layers, None)
        else:
            logits, replay = bare.model.forward(batch), bare.model.replay(batch)
            anew.append(at)
        assert logits.tobytes() == expected[at].tobytes()
    assert {9, 20} <= {*anew} and len(anew) < 5


@pytest.mark.parametrize("family", heads.FAMILIES)
def test_a_head_is_played_with_the_same_bits(family, steps_in_python):
    model = heads.safetensors(family)
    played, plain = (Bare(model, "cpu", "fast", paged=p, head=True) for p in (True, False))
    found, expected = (heads.predictions(bare, prompt(70), 30) for bare in (played, plain))
    assert found.tobytes() == expected.tobytes()
    assert steps_in_python[plain.backend] > 4 * steps_in_python[played.backend]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_layers_that_turn_alike_share_their_rope(family, monkeypatch):
    ropes, turns = set(), Rope.turns
    monkeypatch.setattr(Rope, "turns", lambda rope, *given: ropes.add(rope) or turns(rope, *given))
    Bare(tiny.safetensors(family), "cpu", "f32").step([(0, 0, [1])])
    assert len(ropes) == len({(rope.frequencies.tobytes(), rope.amplitude) for rope in ropes})


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_rejected_drafts_leave_no_trace_in_any_family(family, steps_in_python):
    model, rng = tiny.quantised(family), np.random.default_rng(0)
    drafting, plain = (Bare(model, "cpu", "fast", 1, 2, paged=p) for p in (True, False))
    texts, fed, steps = [prompt(300, seed) for seed in (0, 1)], [0, 0], 0
    expected = [plain.logits(text) for text in texts]
    for sequences, drafts, count in (([0], MOST_ROWS - 1, 30), ([1, 0], 3, 10), ([0], 1, 10)):
        for _ in range(count):
            right = {s: int(rng.integers(drafts + 1)) for s in sequences}
            wrong = prompt(drafts, steps := steps + 1)
            pieces = [
                (s, fed[s], texts[s][fed[s] :][: 1 + n] + wrong[n:]) for s, n in right.items()
            ]
            batch = drafting.batch(pieces, drafts=drafts)
            logits = drafting.model.forward(batch).reshape(len(sequences), 1 + drafts, -1)
            for (s, n), rows in zip(right.items(), logits, strict=True):
                drafting.model.accept(batch, s, n)
                assert rows[: 1 + n].tobytes() == expected[s][fed[s] :][: 1 + n].tobytes()
                fed[s] += 1 + n
    assert steps > 4 * steps_in_python[drafting.backend]


@pytest.mark.parametrize("family", ["deepseek_v4", "kimi_k3", "inkling_mm_model"])
def test_tapes_and_their_arena_stay_within_their_stated_memory(family):
    bare = Bare(tiny.quantised(family), "cpu", "fast", sequences=MOST_ROWS, paged=True)
    tracemalloc.start()
    for position, bare.pager.looks_ahead in enumerate((False, True)):
        for count in range(1, MOST_ROWS + 1):
            bare.step([(sequence, position, [1]) for sequence in range(count)])
            bare.step([(0, position, [1] * count)], drafts=count - 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bare.architecture.compiled_bytes / 4 < peak <= bare.architecture.compiled_bytes


def halve_in_place(tile):
    tile.x *= np.float32(0.5)


def assign(tile):
    tile.x[:, 0] = 0


def look_at_a_position(tile):
    if tile.placement.positions[0] % 2:
        tile.backend.clear(tile.x[:, :8])


def pass_a_copy(tile):
    tile.backend.norm(tile.x[:, ::-1].copy(), tile.layer.norm, out=tile.x)


@pytest.mark.parametrize("extra", [halve_in_place, assign, look_at_a_position, pass_a_copy])
def test_a_layer_that_goes_round_the_backend_stays_right_by_running_in_python(extra, monkeypatch):
    attend = GroupedAttention.__call__

    class Seen:
        def __init__(self, tile, layer):
            self.backend, self.x, self.placement = tile.backend, tile.x, tile.placement
            self.layer = layer

    def changed(layer, tile):
        attend(layer, tile)
        extra(Seen(tile, layer))

    monkeypatch.setattr(GroupedAttention, "__call__", changed)
    played, plain = (Bare(tiny.safetensors(), "cpu", "fast", paged=p) for p in (True, False))
    for position, token in enumerate(prompt(6)):
        pieces = [(0, position, [token])]
        assert played.step(pieces).tobytes() == plain.step(pieces).tobytes()


def test_a_played_step_can_be_given_up_between_layers_and_run_again(steps_in_python):
    played, plain = (Bare(tiny.safetensors(), "cpu", "fast", paged=p) for p in (True, False))
    heard = []

    def give_up(layer):
        heard.append(layer)
        if layer == 2:
            raise InterruptedError

    for position, token in enumerate(prompt(3)):
        pieces = [(0, position, [token])]
        with pytest.raises(InterruptedError):  # the first time, while it is being recorded
            played.step(pieces, between_layers=give_up)
        assert played.step(pieces).tobytes() == plain.step(pieces).tobytes()
    assert heard.count(1) == 3 and steps_in_python[played.backend] == 2


def test_what_a_kernel_raises_while_it_is_played_reaches_python():
    bare = Bare(tiny.safetensors(), "cpu", "fast", paged=True)
    backend, recorded = bare.backend, bare.backend.new_tape()
    batch = bare.batch([(0, 0, [1])])
    positions = recorded.variable(batch.placement.positions)
    placement = type(batch.placement)(positions, batch.placement.sequences, bare.tables)
    recorded.record(lambda: backend.cache(bare.model.layout, bare.pages, placement), [])
    positions[0] = 10**6
    with pytest.raises(ValueError, match="outside the page tables"):
        recorded.play(lambda _: None, None)
