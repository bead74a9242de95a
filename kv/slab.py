"""Counted blocks in one lazy mapping. Memory is resident only under blocks that someone holds.

A huge page is asked for only where held blocks cover all of it, so it never adds a resident byte.
"""

import heapq
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

HUGE = 2 << 20

# Advice that a system lacks is skipped. macOS has no huge pages here and its own way to free.
_USE_HUGE = getattr(mmap, "MADV_HUGEPAGE", None)
_AVOID_HUGE = getattr(mmap, "MADV_NOHUGEPAGE", None)
_MAKE_HUGE_NOW = 25 if _USE_HUGE else None  # MADV_COLLAPSE, which `mmap` does not name
_FREE = getattr(mmap, "MADV_FREE_REUSABLE", mmap.MADV_DONTNEED)


class Slab:
    def __init__(self, blocks: int, elements: int, dtype: str) -> None:
        self._block_bytes = elements * np.dtype(dtype).itemsize
        self._size = blocks * self._block_bytes
        self._mapping = mmap.mmap(-1, self._size + HUGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._base = -np.frombuffer(self._mapping, np.uint8).ctypes.data % HUGE
        self._advise(_AVOID_HUGE, -self._base, self._size + HUGE)
        flat = np.frombuffer(self._mapping, dtype, blocks * elements, self._base)
        self.array: NDArray[Any] = flat.reshape(blocks, elements)
        self.holders = np.zeros(blocks, np.int32)
        self.used = 0
        self.resident_bytes = 0
        self._freed: list[int] = []  # a heap: taking the lowest keeps held blocks adjacent

    def allocate(self, count: int) -> list[int]:
        blocks = []
        for _ in range(count):
            block = heapq.heappop(self._freed) if self._freed else self.used
            self.resident_bytes += len(self._own_units(block)) * mmap.PAGESIZE
            self.holders[block] = 1
            self.used += 1
            blocks.append(block)
            for huge in self._units(block, HUGE):
                if (huge + 1) * HUGE <= self._size and self._holders_in(huge, HUGE).all():
                    self._make_huge(huge, block)
        return blocks

    def release(self, block: int) -> None:
        if not self.holders[block]:
            raise RuntimeError(f"block {block} was released twice")
        self.holders[block] -= 1
        if self.holders[block]:
            return
        # Otherwise the kernel would later fill the hole to make a huge page again.
        huge = self._units(block, HUGE)
        self._advise(_AVOID_HUGE, huge.start * HUGE, len(huge) * HUGE)
        own = self._own_units(block)
        self._advise(_FREE, own.start * mmap.PAGESIZE, len(own) * mmap.PAGESIZE)
        self.resident_bytes -= len(own) * mmap.PAGESIZE
        self.used -= 1
        heapq.heappush(self._freed, block)

    def _make_huge(self, huge: int, new_block: int) -> None:
        """A fault gives a huge page only where no small one ever was, and collapsing needs one."""
        self._advise(_USE_HUGE, huge * HUGE, HUGE)
        self._mapping[self._base + max(huge * HUGE, new_block * self._block_bytes)] = 0
        self._advise(_MAKE_HUGE_NOW, huge * HUGE, HUGE)

    def _units(self, block: int, unit: int) -> range:
        start = block * self._block_bytes
        return range(start // unit, -(-(start + self._block_bytes) // unit))

    def _holders_in(self, index: int, unit: int) -> NDArray[np.int32]:
        start = index * unit
        return self.holders[start // self._block_bytes : -(-(start + unit) // self._block_bytes)]

    def _own_units(self, block: int) -> range:
        """The OS pages under a free block that no held neighbour reaches into."""
        units = self._units(block, mmap.PAGESIZE)
        first, last = (bool(self._holders_in(units[end], mmap.PAGESIZE).any()) for end in (0, -1))
        return range(units.start + first, units.stop - last)

    def _advise(self, advice: int | None, start: int, length: int) -> None:
        if advice is not None and length:
            with suppress(OSError):  # a kernel may be built without huge pages, or have none free
                self._mapping.madvise(advice, self._base + start, length)
