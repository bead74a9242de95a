"""The compute thread. Kernels keep per-thread state, so all that touches them runs on this one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class Worker(ThreadPoolExecutor):
    def __init__(self) -> None:
        super().__init__(1, "woodstar-compute")

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self.submit(work))


async def finished(work: Future[T]) -> T:
    """Wait for another thread's work, which goes on if the wait is cancelled."""
    return work.result() if work.done() else await asyncio.shield(asyncio.wrap_future(work))
