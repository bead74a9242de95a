"""Records the kernel calls of one step, so that compiled code can make them again.

The layers run once as they are written, on arrays that keep their addresses. From one step to the
next only three things change: the contents of the variables, whatever `derive` works out from
them, and where the carried state lies.

A tape holds no Python, so it would be wrong if a layer did arithmetic in NumPy, or looked at a
value itself. Both are noticed while recording, and such a step goes on running in Python.
"""

import struct
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woodstar.runtime.backends.base import Floats
from woodstar.runtime.backends.cpu.arena import Arena
from woodstar.runtime.backends.cpu.kernels.playback import (
    FLOATS,
    FLOATS_APART,
    HEADER,
    WORDS,
    can_call,
    play,
)
from woodstar.runtime.backends.variables import Variables, Watched, owner, plain
from woodstar.traces import jit

UNHEEDING_S = 0.25  # after this long Python has a turn, bell or no bell, to tell of progress
_RINGING = np.ones(1, np.int64)
_END = -1  # in place of a layer: the mark at which playing must stop


@cache
def _entry_point(compiled: Any) -> tuple[int, list[bool], bool]:
    """A kernel's address, which of its arguments are floats, and whether a tape can call it."""
    (result,) = compiled.overloads.values()
    function = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
    kinds = result.signature.args
    return function, [kind.name == "float64" for kind in kinds], can_call(kinds)


class CpuTape(Variables):
    """See `base.Tape`."""

    def __init__(self, arena: Arena) -> None:
        super().__init__()
        self._arena = arena
        self._entries = array("q")
        self._stops: dict[int, int] = {}  # by place, the layer that begins there
        self._outside: list[Callable[[], object]] = []  # other arrays that were passed

    def record(self, run: Callable[[], None], carried: Sequence[Floats]) -> None:
        jit.recording.tape = self
        try:
            self.mark(0)
            run()
            self.mark(_END)
        finally:
            jit.recording.tape = None
        # An array that did not outlive the step was made by NumPy, from who knows what.
        self._constants = [outside() for outside in self._outside]
        self.playable &= not any(constant is None for constant in self._constants)
        self._tape = np.pad(self._entries, (0, WORDS))  # since each call reads that many
        self._end = max(self._stops)
        self._find_carried(carried)
        del self._entries, self._outside

    def unwatched(self, x: NDArray[Any]) -> NDArray[Any]:
        return self._arena.borrow(x)

    def mark(self, layer: int) -> None:
        self._stops[len(self._entries)] = layer
        self._entries.extend((0, HEADER, layer == _END, *[0] * (FLOATS - 1)))

    def move_carried(self, carried: Sequence[Floats]) -> None:
        starts = np.array([part.ctypes.data for part in carried], np.int64)
        places, parts, offsets = self._carried
        self._tape[places] = starts[parts] + offsets

    def play(self, between_layers: Callable[[int], None], bell: NDArray[np.int64] | None) -> None:
        at, bell = 0, _RINGING if bell is None else bell
        while (at := play(self._tape, at, bell, UNHEEDING_S)) != self._end:
            between_layers(self._stops[at])
            at += HEADER

    # The backend calls the rest while the step is recorded.

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = prod(shape) * dtype.itemsize
        return self._arena.take(size).view(dtype).reshape(shape).view(Watched)

    def call_kernel(self, compiled: Any, arguments: Sequence[Any]) -> Any:
        (function, are_floats, is_callable), arguments = _entry_point(compiled), plain(arguments)
        floats: list[int] = []
        words: list[int] = []
        for is_float, value in zip(are_floats, arguments, strict=True):
            if isinstance(value, np.ndarray):
                self._note(value)
                # Numba's form: two pointers that only Python needs, and then the description.
                words += 0, 0, value.size, value.itemsize, value.ctypes.data
                words += *value.shape, *value.strides
            elif is_float:
                (floats if FLOATS_APART else words).extend(
                    struct.unpack("q", struct.pack("d", value))
                )
            else:
                words.append(int(value))
        self.playable &= is_callable and len(floats) <= FLOATS and len(words) <= WORDS
        header = function, HEADER + len(words), *(floats + [0] * FLOATS)[:FLOATS]
        self._entries.extend((*header, *words))
        return compiled(*arguments)

    def _note(self, view: NDArray[Any]) -> None:
        if view.size and not self._arena.lent(whole := owner(view)):
            self._outside.append(weakref.ref(whole))

    def _find_carried(self, carried: Sequence[Floats]) -> None:
        """Which words point into a part of the carried state, and how far."""
        spans = sorted((part.ctypes.data, part.nbytes, index) for index, part in enumerate(carried))
        starts, found = [start for start, _, _ in spans], []
        for place in np.flatnonzero(self._tape >= starts[0]).tolist() if spans else ():
            word = self._entries[place]
            start, size, index = spans[bisect_right(starts, word) - 1]
            if word < start + size:
                found.append((place, index, word - start))
        self._carried = np.array(found, np.int64).reshape(-1, 3).T
