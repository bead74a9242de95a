"""Every family, however its state was come by, gives the bits of a cold run.

`test_placement` and `test_machine` put the same families through random settings and histories.
"""

import asyncio
import json
import subprocess
import sys

import pytest

from tests.runtime.engine.support import (
    cached,
    check_pages,
    checked,
    layout_of,
    opened,
    rows,
    run,
    sampling,
    watch,
)
from tests.support import tiny
from tests.support.bare import prompt
from woodstar.runtime import Chat

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("family", tiny.FAMILIES)]

IDS = prompt(70)


async def test_reused_edited_and_forked_state_is_exact_to_the_token_and_the_bit(family):
    model = tiny.safetensors(family)
    async with opened(model, chunk=4096) as engine:
        batches = watch(engine)
        first = await run(engine, IDS, sampling(30))
        second = [*IDS, *first.choices[0].token_ids, *prompt(9, seed=1)]
        assert await cached(engine, second) == 99  # the last sampled token was never fed
        assert rows(batches) == len(second) + 5
        assert await cached(engine, IDS) == 69  # one token is always fed anew

        # Carried state goes back to the end of a turn, and an edit leaves a snapshot at its branch.
        carried = bool(layout_of(model).carried)
        assert await cached(engine, [*second[:85], 257]) == (75 if carried else 85)
        assert await cached(engine, [*IDS[:45], 257, *IDS[46:]]) == (0 if carried else 45)
        assert await cached(engine, [*IDS[:45], 258, *IDS[46:]], sampling(n=3)) == 45

        with await engine.prefill(IDS[::-1]) as prefix:
            for more in ([1, 2], [3]):
                fork = engine.generate(more, sampling(), after=prefix)
                assert (await checked(engine, fork, IDS[::-1] + more)).usage.cached_tokens == 70
        await check_pages(engine)


async def test_chunked_and_batched_prompts_have_the_bits_of_whole_and_lone_ones(family):
    prompts = [[256 + seed, *prompt(length, seed)] for seed, length in enumerate((150, 70, 9))]
    async with opened(tiny.quantised(family), chunk=23) as engine:
        batches = watch(engine)
        assert (
            await asyncio.gather(*(cached(engine, ids, sampling(12)) for ids in prompts)) == [0] * 3
        )
    assert max(len(batch.ids) for batch in batches) < 30
    assert max(len(set(batch.placement.sequences)) for batch in batches) > 1


RESUME = """
import asyncio, json, sys
from woodstar.runtime import Chat, Engine, Sampling

async def main():
    for model, folder, ids in json.loads(sys.argv[1]):
        async with Engine.open(model, cache_dir=folder + "/store", threads=1) as engine:
            async with Chat.open(engine, folder + "/chat.coli_kv") as chat:
                await chat.send_raw(ids[:50], Sampling(max_tokens=0)).result()
            await engine.generate(ids[::-1][:50], Sampling(max_tokens=0)).result()

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def saved(request, tmp_path_factory):
    """A folder for each selected family, all written by one other process."""
    items = (
        i for i in request.session.items if i.path == request.path and "saved" in i.fixturenames
    )
    folders = {
        name: tmp_path_factory.mktemp(name) for name in (i.callspec.params["family"] for i in items)
    }
    jobs = [(str(tiny.safetensors(name)), str(folder), IDS) for name, folder in folders.items()]
    subprocess.run([sys.executable, "-P", "-c", RESUME, json.dumps(jobs)], check=True)
    return folders


async def test_state_saved_by_another_process_resumes_to_the_bit(family, saved):
    async with opened(tiny.safetensors(family), cache_dir=saved[family] / "store") as engine:
        stored = await run(engine, IDS[::-1])
        async with Chat.open(engine, saved[family] / "chat.coli_kv") as chat:
            named = await checked(engine, chat.send_raw(IDS[50:], sampling()), IDS)
    for result in (stored, named):
        assert result.usage.cached_tokens == 50
        assert result.io.kv_bytes_read >= 50 * engine.plan.position_bytes
