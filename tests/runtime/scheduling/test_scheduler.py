import random
import threading
import time
from dataclasses import replace

import pytest

from tests.kv.support import GQA, RECURRENT, ids
from tests.runtime.scheduling.support import TURN_END, Stepped, answer_to
from woodstar.kv.layout import PAGE
from woodstar.runtime.events import Finished, Token
from woodstar.runtime.scheduling.messages import (
    Admitted,
    Cancel,
    Ended,
    Forget,
    Fork,
    Logits,
    Taken,
)
from woodstar.runtime.scheduling.planner import SNAPSHOT_INTERVAL
from woodstar.runtime.scheduling.step import StepOutput

layouts = pytest.mark.parametrize("layout", [GQA, RECURRENT], ids=["rows", "carried"])


def shape(plan):
    return [(chunk.phase, chunk.start, len(chunk.keys), chunk.wanted) for chunk in plan]


def test_a_prompt_is_fed_in_chunks_and_its_samples_then_share_each_step():
    stepped = Stepped(chunk=50)
    stepped.ask(ids(70), length=2, n=2)
    assert list(map(shape, stepped.runner.plans)) == [
        [("prefill", 0, 50, 0)],
        [("prefill", 50, 20, 1)],
        [("decode", 70, 1, 1)] * 2,
    ]


@layouts
def test_streams_keep_their_plan_until_a_page_ends_or_a_command_comes(layout, monkeypatch):
    monkeypatch.setattr("woodstar.runtime.scheduling.streak.LONGEST_S", 3600)
    stepped = Stepped(layout)
    asked = {stepped.add(prompt, 2 * PAGE): prompt for prompt in (ids(5), ids(20, 1))}
    plan, planned_at = stepped.step(), []
    for position in range(5, 45):
        if position == 40:
            stepped.scheduler.handle(Cancel(-1))
        if (plan := stepped.step()) is not stepped.runner.plans[-2]:
            planned_at.append(position)
        assert [chunk.start for chunk in plan] == [position, position + 15]
    assert planned_at == [5, PAGE - 15, PAGE, 40]
    stepped.finish()
    for id, prompt in asked.items():
        assert stepped.answers(id) == [answer_to(prompt, 2 * PAGE)]


def test_the_stand_in_notices_a_wrong_page():
    stepped = Stepped()
    id = stepped.add(ids(2 * PAGE + 1), length=2)
    stepped.step()
    stepped.step(lambda plan: stepped.runner.run([replace(plan[0], pages=plan[0].pages[::-1])]))
    assert stepped.answers(id) != [answer_to(ids(2 * PAGE + 1), 2)]


def test_streams_get_a_row_in_every_step_and_short_prompts_go_first():
    stepped = Stepped()
    stepped.add(ids(5), length=20)
    stepped.step()
    stepped.add(ids(300, 1), length=1)
    stepped.add(ids(28, 2), length=1)
    counts = [[len(chunk.keys) for chunk in stepped.step()] for _ in range(4)]
    assert counts == [[1, 28, 100], [1, 128], [1, 72], [1]]


@pytest.mark.parametrize(("layout", "kept"), [(GQA, 70), (RECURRENT, 41)], ids=["rows", "carried"])
def test_commit_keeps_only_the_accepted_rows_and_the_rest_is_fed_again(layout, kept):
    stepped, prompt = Stepped(layout), [*ids(41), TURN_END, *ids(58, 1)]
    id = stepped.add(prompt)
    stepped.step(lambda plan: stepped.runner.run(plan)._replace(accepted=[70]))
    assert not stepped.of(id, Token)
    assert shape(stepped.step()) == [("prefill", kept, 100 - kept, 1)]
    stepped.finish()
    assert stepped.answers(id) == [answer_to(prompt, 3)]


@layouts
def test_a_failed_step_records_nothing_and_fails_only_its_own_requests(layout):
    stepped, error = Stepped(layout, chunk=40, sequences=1), OSError("cannot read")
    failed, other = stepped.add(ids(100)), stepped.add(ids(10, 1))
    stepped.step()
    stepped.step(lambda plan: stepped.runner.run(plan) and StepOutput.nothing(plan, error))
    stepped.finish()
    assert stepped.of(failed, Ended)[0].error is error
    assert stepped.answers(other) == [answer_to(ids(10, 1), 3)]
    assert stepped.ask(ids(100)) == 40


def test_a_step_is_given_up_only_when_most_of_it_is_for_cancelled_requests():
    stepped = Stepped()
    small, large = stepped.add(ids(40)), stepped.add(ids(41, 1))
    plan = stepped.scheduler.schedule()
    stepped.scheduler.handle(Cancel(small))
    assert stepped.scheduler.worth_finishing(plan)
    stepped.scheduler.handle(Cancel(large))
    assert not stepped.scheduler.worth_finishing(plan)


def test_a_request_pauses_at_its_backlog_and_goes_on_when_reports_are_taken():
    stepped = Stepped()
    id = stepped.add(ids(5), length=30, backlog=10)
    while stepped.step():
        pass
    assert len(stepped.heard[id]) == 10
    stepped.scheduler.handle(Taken(id, 4))
    while stepped.step():
        pass
    assert len(stepped.heard[id]) == 14


@layouts
def test_logits_come_once_for_each_wanted_position_even_across_a_preemption(layout):
    stepped, prompt = Stepped(layout, pages=8, chunk=20), ids(100)
    id = stepped.add(prompt, length=0, logits_from=30, backlog=5)
    while stepped.step():
        pass
    stepped.add(ids(150, 1), length=1)  # for which the paused request gives way
    while stepped.step():
        pass
    stepped.scheduler.handle(Taken(id, 100))
    stepped.finish()
    heard = [int(row[0]) % 1000 for each in stepped.of(id, Logits) for row in each.block]
    assert heard == [answer_to(prompt[: end + 1], 1)[0] for end in range(30, 100)]


def test_a_branch_that_is_forgotten_before_its_request_ends_holds_nothing():
    stepped = Stepped()
    id = stepped.add(ids(50), target=7)
    stepped.step()
    stepped.scheduler.handle(Fork(id, 0, 8))
    stepped.scheduler.handle(Forget(7))
    stepped.finish()
    assert list(stepped.reuse.branches) == [8]


def test_streams_go_on_while_the_disk_restores_and_while_it_saves(tmp_path):
    earlier = Stepped(folder=tmp_path)
    earlier.ask(ids(200))
    earlier.reuse.flushed().result()
    stepped, disk = Stepped(folder=tmp_path), threading.Event()
    stream = stepped.add(ids(5, 1), length=50)
    while not stepped.of(stream, Token):
        stepped.step()
    for name in ("restore", "save"):
        method = getattr(stepped.store, name)
        setattr(stepped.store, name, lambda *given, method=method: disk.wait() and method(*given))
    resumed = stepped.add(ids(200))
    assert all(stepped.step() for _ in range(49))
    assert stepped.of(stream, Ended) and not stepped.heard[resumed]
    disk.set()
    stepped.finish()
    assert stepped.answers(resumed) == [answer_to(ids(200), 3)]
    assert stepped.of(resumed, Admitted)[0].loaded == 199


def test_a_prefill_waits_only_a_moment_for_another_requests_restore(tmp_path):
    stepped, disk = Stepped(folder=tmp_path, chunk=50), threading.Event()
    long = stepped.add(ids(200))
    while not stepped.step():
        pass
    restore = stepped.store.restore
    stepped.store.restore = lambda *given: disk.wait() and restore(*given)
    stepped.add(ids(50, 1))
    while not stepped.of(long, Ended):
        if not stepped.step():
            time.sleep(stepped.scheduler.rest())
    disk.set()
    stepped.finish()


def test_a_request_that_is_cancelled_while_it_restores_ends_once_the_disk_lets_go(tmp_path):
    stepped, disk = Stepped(folder=tmp_path), threading.Event()
    restore = stepped.store.restore
    stepped.store.restore = lambda *given: disk.wait() and restore(*given)
    id = stepped.add(ids(50))
    stepped.step()
    stepped.scheduler.handle(Cancel(id))
    stepped.step()
    assert not stepped.heard[id] and stepped.pool.used_pages == 2
    disk.set()
    stepped.finish()
    assert stepped.of(id, Finished)[0].choice.finish_reason == "cancelled"
    assert stepped.pool.used_pages == 0


def test_with_no_room_inside_a_step_chunks_end_at_snapshots(tmp_path):
    prompt = ids(4 * SNAPSHOT_INTERVAL + 10)
    stepped = Stepped(RECURRENT, pages=len(prompt) // PAGE + 4, folder=tmp_path, chunk=9999)
    stepped.ask(prompt)
    assert len(stepped.runner.plans[0][0].keys) < len(prompt)
    for length in range(4 * SNAPSHOT_INTERVAL, 0, -SNAPSHOT_INTERVAL):
        assert stepped.ask([*prompt[:length], 0], 1) == length


def test_snapshots_that_make_way_for_another_request_go_to_the_store_first(tmp_path):
    stepped = Stepped(RECURRENT, pages=38, folder=tmp_path)
    prompts = [ids(1000, seed) for seed in range(2)]
    for prompt in prompts:
        stepped.add(prompt, length=60)
    stepped.finish()
    for prompt in prompts:
        whole = prompt + answer_to(prompt, 60)
        for length in (999, SNAPSHOT_INTERVAL):
            assert stepped.ask([*whole[:length], 0], 1) == length


def test_a_long_prompts_snapshots_keep_to_the_share_of_idle_state():
    stepped, held = Stepped(RECURRENT, idle_pages=0, chunk=2), []
    stepped.add(ids(30))
    while stepped.step():
        held.append(stepped.pool.slots.used)
    assert len(held) > 15 and max(held) == 8  # its own, the three that it keeps, and four idle


@layouts
@pytest.mark.parametrize("persist", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_under_pressure_every_request_ends_with_a_cold_runs_answer(layout, persist, seed, tmp_path):
    draw = random.Random(seed)
    folder = tmp_path if persist else None
    stepped = Stepped(layout, draw.choice([10, 14, 40]), folder, chunk=draw.choice([7, 64]))
    asked, known = {}, [[]]

    def sometimes_short(plan):
        output = stepped.runner.run(plan)
        accepted = [draw.randint(0, n) if draw.random() < 0.05 else n for n in output.accepted]
        return output._replace(accepted=accepted)

    for _ in range(200):
        if (move := draw.random()) < 0.15:
            prompt = draw.choice(known)[: draw.randint(0, 100)] + ids(
                draw.randint(1, 40), len(known)
            )
            settings = draw.randint(0, 30), draw.choice([1, 1, 3])
            asked[stepped.add(prompt, *settings)] = prompt, *settings
            known.append(prompt)
        elif move < 0.2 and asked:
            stepped.scheduler.handle(Cancel(draw.choice(list(asked))))
        stepped.step(sometimes_short)
    stepped.finish()
    for id, (prompt, length, n) in asked.items():
        assert len(stepped.answers(id)) == n
        for choice in (each.choice for each in stepped.of(id, Finished)):
            said = len(choice.token_ids) if choice.finish_reason == "cancelled" else length
            assert choice.token_ids == answer_to(prompt, said, choice.index)
    stepped.reuse.close()
    assert stepped.pool.used_pages == 0


def test_a_save_to_the_store_takes_no_snapshot_at_the_prompts_end(tmp_path):
    stepped = Stepped(RECURRENT, folder=tmp_path)
    stepped.ask(prompt := ids(20), 1)
    prompt += [*ids(9, 1), TURN_END, *ids(9, 2), TURN_END, *ids(9, 3)]  # more snapshots than stay
    assert stepped.ask(prompt, 2) == 20
    [prefill], [decode] = stepped.runner.plans[-2:]
    assert (prefill.phase, prefill.slot) == ("prefill", decode.slot)


def test_an_answer_goes_on_in_its_prompts_own_carried_state():
    stepped, prompt = Stepped(RECURRENT), ids(50)
    stepped.add(prompt, length=20)
    stepped.finish()
    assert stepped.pool.slots.used == 2  # before the prompt's last id, and at the answer's end
    assert stepped.ask([*prompt, answer_to(prompt, 1)[0] + 1, 0], 1) == 49
