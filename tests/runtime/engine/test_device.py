"""The family, reuse, fork and resume suites again, on the torch backend with a device tier.

The device has room for a third of the experts and five pages, so both are evicted all the time.
With `--device` every family runs every test there. Without, a few families stand for the rest.
"""

from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import pytest

from tests.runtime.engine import support, test_families, test_machine, test_reuse, test_snapshots
from tests.runtime.engine.support import checked, opened, run, sampling
from tests.support import tiny
from tests.support.bare import Bare, prompt
from woodstar.pager.slots import geometry_of
from woodstar.runtime import Chat
from woodstar.runtime.memory import plan

pytestmark = pytest.mark.anyio

# The most that a logit may differ from a cold run's, as a share of the largest. docs/gpu.md has it.
TOLERANCE = {"f32": 1e-4, "fast": 5e-3}
# Without `--device`: rows alone and with recurrent state, then also windows, blocks and selection.
USUAL = {"some_family": {"granitemoe", "qwen3_5_moe_text"}}
USUAL["any_family"] = USUAL["some_family"] | {"deepseek_v4", "gpt_oss", "glm_moe_dsa"}
IDS = prompt(70)


def assert_close(logits, expected, precision):
    tolerance = TOLERANCE[precision] * np.abs(expected).max()
    np.testing.assert_allclose(logits, expected, atol=tolerance, rtol=0)


@pytest.fixture(autouse=True)
def _on_a_crowded_device(monkeypatch, device):
    plan_device = plan.plan_device

    def crowded(name, architecture, options, scratch):
        geometry = geometry_of(architecture.expert_extents)
        return replace(
            plan_device(name, architecture, options, scratch),
            expert_bytes=max(geometry.full_capacity // 3, geometry.smallest_capacity),
            kv_bytes=5 * architecture.state_layout(options.precision).page_bytes,
        )

    settings = {"threads": 1, "backend": "torch", "device": device, "vram": "2GiB"}
    monkeypatch.setattr(plan, "plan_device", crowded)
    monkeypatch.setattr(support, "DEFAULTS", settings)
    monkeypatch.setattr(support, "assert_same", assert_close)
    monkeypatch.setattr(support, "_bare", _bare)


@lru_cache(4)
def _bare(path, precision):
    return Bare(path, "torch", precision, length=4096)


def pytest_generate_tests(metafunc):
    every = metafunc.config.getoption("--device")
    for name in USUAL.keys() & metafunc.fixturenames:
        metafunc.parametrize(name, tiny.FAMILIES if every else sorted(USUAL[name]))


async def test_reused_edited_and_forked_state(any_family):
    await test_families.test_reused_edited_and_forked_state_is_exact_to_the_token_and_the_bit(
        any_family
    )


async def test_chunked_and_batched_prompts(some_family):
    suite = test_families
    await suite.test_chunked_and_batched_prompts_have_the_bits_of_whole_and_lone_ones(some_family)


async def test_random_histories_with_restarts_and_named_files(some_family, tmp_path, monkeypatch):
    # Among so many routes, the noise of 16-bit rows can swap two experts that all but tie.
    monkeypatch.setitem(support.DEFAULTS, "precision", "f32")
    monkeypatch.setattr(test_machine, "kv_cache", partial(support.kv_cache, precision="f32"))
    await test_machine.test_no_history_changes_a_bit_or_leaks_a_page(some_family, 1, tmp_path)


async def test_pressure(tmp_path):
    await test_reuse.test_under_pressure_requests_wait_and_none_fails(True, tmp_path)


test_a_shared_prefix = test_reuse.test_requests_that_arrive_together_compute_their_prefix_once
test_live_forks = test_reuse.test_a_live_state_forks_even_with_reuse_off
test_embeddings = test_reuse.test_state_after_an_embedding_is_never_reused_or_saved_for_its_ids
test_idle_state = test_reuse.test_idle_state_goes_to_disk_and_is_written_once
test_a_damaged_store = test_reuse.test_a_damaged_store_costs_a_prefill_and_never_the_answer
test_a_failed_step = test_snapshots.test_a_step_that_is_given_up_leaves_no_half_written_snapshot


async def test_a_conversation_saved_by_one_backend_goes_on_in_the_other(some_family, tmp_path):
    model, cpu = tiny.safetensors(some_family), {"backend": "cpu", "device": "cpu", "vram": None}
    ids = []
    for turn, settings in enumerate((cpu, {}, cpu)):
        async with (
            opened(model, precision="f32", **settings) as engine,
            Chat.open(engine, tmp_path / "chat.coli_kv") as chat,
        ):
            more = prompt(20, turn)
            result = await checked(engine, chat.send_raw(more, sampling(3)), ids + more)
        assert result.usage.cached_tokens >= len(ids) - 1
        ids += more + result.choices[0].token_ids


async def test_these_tests_would_notice_a_stale_page():
    class Frozen(np.ndarray):
        def __setitem__(self, page, version):
            pass

    async with opened(reuse=False) as engine:
        pool = support.pool(engine)
        pool.versions = pool.versions.view(Frozen)
        await run(engine, IDS[:40], sampling(n=2))
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            await run(engine, IDS[30:], sampling(n=2))  # its fork copies into a page used before


async def test_experts_on_the_device_cost_no_read_and_count_as_hits():
    least = plan.plan_model(tiny.safetensors()).least_expert_cache
    settings = {"expert_cache": least, "prefetch": False, "reuse": False}
    results = []
    for vram in ({"backend": "cpu", "device": "cpu", "vram": None}, {}):
        async with opened(precision="f32", **settings | vram) as engine:
            results.append((await run(engine, IDS[:9], sampling(40))).io)
    alone, tiered = results
    assert alone.expert_hits + alone.expert_misses == tiered.expert_hits + tiered.expert_misses
    assert alone.expert_hits < tiered.expert_hits
    assert tiered.expert_bytes_read < alone.expert_bytes_read
