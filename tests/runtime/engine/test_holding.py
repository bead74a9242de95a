"""An engine as notebooks, scripts and editors hold it."""

import asyncio
import gc
import subprocess
import sys
import threading
from dataclasses import fields
from typing import get_type_hints

import pytest

import woodstar.runtime
from tests.runtime.engine.support import sampling
from tests.support import tiny
from woodstar.runtime import BlockingEngine, Chat, Engine, Options, Result, Token
from woodstar.runtime.options import Settings
from woodstar.traces.errors import WoodstarError
from woodstar.traces.file import Trace


async def opening(**settings):
    return await Engine.open(tiny.safetensors(), threads=1, **settings)


async def answer(engine):
    return (await engine.generate("Hello", sampling()).result()).text


def test_an_engine_and_a_chat_last_from_cell_to_cell(tmp_path):
    async def begin():
        return await Chat.open(engine, tmp_path / "notes.coli_kv")

    with asyncio.Runner() as cell:  # as in a notebook, each is a task of its own on one loop
        engine = cell.run(opening())
        chat = cell.run(begin())
        assert cell.run(chat.send("Hello", sampling()).result()).usage.completion_tokens == 6
        cell.run(chat.aclose())
        assert cell.run(begin()).turns == 1
        for _ in range(2):
            cell.run(engine.aclose())
        with pytest.raises(WoodstarError, match="closed"):
            cell.run(answer(engine))


def test_a_second_event_loop_gets_an_error_and_can_close_the_engine():
    async def begin():
        engine = await opening()
        return engine, engine.generate("Hello", sampling(None))

    engine, begun = asyncio.run(begin())
    for use in (lambda: answer(engine), begun.result):
        with pytest.raises(WoodstarError, match="another event loop"):
            asyncio.run(use())
    asyncio.run(engine.aclose())
    assert engine.kv_bytes == 0


def test_engines_that_close_in_any_order_restore_the_switch_interval():
    async def overlap():
        first, second = await opening(), await opening()
        await first.aclose()
        during = sys.getswitchinterval()
        await second.aclose()
        return during

    before = sys.getswitchinterval()
    assert asyncio.run(overlap()) < before == sys.getswitchinterval()


def test_opening_that_is_cancelled_leaves_no_thread_and_logs_nothing(caplog):
    async def give_up():
        reached = asyncio.Event()
        loop = asyncio.get_running_loop()
        task = loop.create_task(
            Engine.open(
                tiny.safetensors(), progress=lambda *_: loop.call_soon_threadsafe(reached.set)
            )
        )
        await reached.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    before = set(threading.enumerate())
    asyncio.run(give_up())
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
    gc.collect()
    assert not caplog.text


def test_the_blocking_form_gives_the_same_answer_whole_or_streamed():
    with BlockingEngine(tiny.safetensors(), threads=1) as blocking:
        expected = blocking.wait(answer(blocking.engine))
        *events, result = blocking.stream("Hello", sampling())
        assert isinstance(result, Result)
        assert "".join(each.text for each in events if isinstance(each, Token)) == expected
        next(blocking.stream("Hello", sampling(None)))
        assert blocking.generate("Hello", sampling()).text == expected
        assert blocking.engine.running == 0

    async def in_a_notebook():
        BlockingEngine(tiny.safetensors())

    with pytest.raises(WoodstarError, match=r"await Engine\.open"):
        asyncio.run(in_a_notebook())


def test_a_script_that_never_closes_its_engine_exits_with_nothing_lost(tmp_path):
    script = f"""
import os, sys
from woodstar.runtime import BlockingEngine, Chat, Sampling, Token
held = BlockingEngine({str(tiny.safetensors())!r}, threads=1, trace="t", cache_dir="store")
held.generate("Hello", Sampling(max_tokens=4, ignore_eos=True))
if not os.fork():
    sys.exit()
os.wait()
chat = held.wait(Chat.open(held.engine, "notes.coli_kv"))
running = chat.send("Goodbye", Sampling(ignore_eos=True))
while not isinstance(held.wait(anext(running)), Token):
    pass
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (ran.returncode, ran.stderr) == (0, b"")
    trace = Trace(tmp_path / "t")
    assert list(trace.batches()) and trace.complete
    assert list((tmp_path / "store").rglob("*.run"))
    assert "Goodbye" in (tmp_path / "notes.coli_kv.meta").read_text()


def test_every_option_is_a_typed_keyword_and_every_name_is_listed():
    types = get_type_hints(Options)
    assert get_type_hints(Settings) == {field.name: types[field.name] for field in fields(Options)}
    assert {"Engine", "Sampling", "plan_model"} <= set(dir(woodstar.runtime))
    assert all(getattr(woodstar.runtime, name) for name in dir(woodstar.runtime))
