from types import SimpleNamespace

import anyio

from woodstar.tools.cli import batch


def test_results_keep_their_order_and_few_wait_behind_a_slow_one(monkeypatch):
    monkeypatch.setattr(batch, "MOST_HELD_TOKENS", 1000)
    begun, shown, begun_meanwhile = [], [], []

    async def answer(record):
        begun.append(record)
        if record == 0:
            await anyio.wait_all_tasks_blocked()
            begun_meanwhile.extend(begun)
        return SimpleNamespace(usage=SimpleNamespace(completion_tokens=100), choices=[], of=record)

    def show(result, number):
        shown.append((number, result.of))

    anyio.run(batch.in_order, range(200), answer, show, 4)
    assert shown == list(enumerate(range(200), 1))
    assert 10 < len(begun_meanwhile) < 16
