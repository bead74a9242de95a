"""The model of time: what a token costs, given the bytes that must be read for it.

The compute thread computes, and works in the pager in proportion to the bytes. The disk reads them
meanwhile, but only in part. A read is known just before it is needed, so it can hide only behind
the layer that needs it, and `reach` is the share of layers that need any:

    token = rest + busy + reading - overlap * min(reach * busy, reading)

A plan assumes the costs from a model's shape. A trace or a running engine has measured them.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import expm1
from typing import Self

from woodstar.traces.totals import Counts

# These stand in for what has not been measured. They are fitted to runs on two Zen 5 cores.
OVERLAP = 0.6
THREAD_RATE, USUAL_MEMORY_RATE = 20e9, 80e9  # bytes of weights a second
MEMORY_USE = 0.75  # the share of the memory's rate that kernels reach
LAYER_S, REST_S = 25e-6, 0.0005  # for a layer's small operations, and between two steps
MISS_S, PAGING_RATE = 20e-6, 300e9  # the pager's work for a miss, and the bytes it pins a second
USUAL_DISK_RATE = 3e9
# Paging slows compute too: by a share of the pager's work, through interrupts and cold caches, and
# by a second for so many bytes, which enter memory while the weights stream out of it.
DISTURBANCE, CROWDING_RATE = 0.3, 200e9


@dataclass(frozen=True, kw_only=True)
class Costs:
    compute_s: float  # for a token whose weights are all in memory
    rest_s: float  # for a token, between steps, and waiting for other machines or tables
    paging_s: float  # for a byte that is read
    disk_rate: float  # bytes a second while a read is in flight
    round_bytes: float  # of one expert in each layer
    overlap: float = OVERLAP

    @classmethod
    def assumed(
        cls,
        *,
        touched_bytes: int,
        layers: int,
        expert_bytes: float,
        threads: int,
        disk_rate: float,
        memory_rate: float = USUAL_MEMORY_RATE,
    ) -> Self:
        """Decode's costs, from the weights that a token uses and the size of one expert."""
        return cls(
            compute_s=touched_bytes / stream_rate(threads, memory_rate) + layers * LAYER_S,
            rest_s=REST_S,
            paging_s=_usual_paging_s(expert_bytes),
            disk_rate=disk_rate,
            round_bytes=layers * expert_bytes,
        )

    @classmethod
    def measured(
        cls, counts: Counts, expert_sizes: Collection[int], disk_rate: float | None = None
    ) -> Self:
        """The costs that give back the time of `counts`, which must hold a token.

        `expert_sizes` has that of one expert for each layer.
        """
        rows_s = min(counts.embedding_wait_s, counts.times["disk"])  # No budget changes it.
        busy_s, wait_s = counts.compute_s + counts.paging_s, counts.times["disk"] - rows_s
        read, tokens = counts.needed_bytes, counts.tokens
        unread = cls(
            compute_s=busy_s / tokens,
            rest_s=(counts.rest_s + counts.network_wait_s + rows_s) / tokens,
            paging_s=_usual_paging_s(sum(expert_sizes) / max(len(expert_sizes), 1)),
            disk_rate=disk_rate or USUAL_DISK_RATE,
            round_bytes=sum(expert_sizes),
        )
        if not read:
            return unread
        cover_s = unread._reach(read / tokens) * busy_s
        if disk_rate:  # Reading took at least the wait, and at most what could hide it besides.
            reading_s = min(max(read / disk_rate, wait_s), wait_s + cover_s)
        else:
            reading_s = min(wait_s / (1 - OVERLAP), wait_s + OVERLAP * cover_s)
        slowed_s = DISTURBANCE * counts.paging_s + read / CROWDING_RATE
        paging_s = counts.paging_s + min(slowed_s, counts.compute_s / 2)
        shorter_s = min(cover_s, reading_s)
        return replace(
            unread,
            compute_s=(busy_s - paging_s) / tokens,
            paging_s=paging_s / read,
            disk_rate=read / reading_s if reading_s else unread.disk_rate,
            overlap=(reading_s - wait_s) / shorter_s if shorter_s else 1.0,
        )

    def tokens_per_second(self, read_bytes: float) -> float:
        """The speed if each token needs this many bytes from the disk."""
        busy_s, reading_s = self.compute_s + self.paging_s * read_bytes, read_bytes / self.disk_rate
        hidden_s = self.overlap * min(self._reach(read_bytes) * busy_s, reading_s)
        seconds = self.rest_s + busy_s + reading_s - hidden_s
        return 1 / seconds if seconds else 0.0

    def _reach(self, read_bytes: float) -> float:
        """The share of layers that read anything, if misses fall on them at random."""
        return -expm1(-read_bytes / max(self.round_bytes, 1))


def stream_rate(threads: int, memory_rate: float = USUAL_MEMORY_RATE) -> float:
    """The bytes of weights a second that decode is expected to get through."""
    return min(THREAD_RATE * threads, MEMORY_USE * memory_rate)


def _usual_paging_s(expert_bytes: float) -> float:
    return MISS_S / max(expert_bytes, 1) + 1 / PAGING_RATE
