"""The fixed memory of recorded steps. All tapes share it, since only one plays at a time."""

import weakref
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woodstar.runtime.backends.variables import owner

_LINE = 64


class Arena:
    """A block is free again once no array refers to it, so each layer reuses the last one's."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)  # by size
        self._users = weakref.WeakValueDictionary[int, NDArray[np.uint8]]()  # by the block's id

    def take(self, size: int) -> NDArray[np.uint8]:
        blocks = self._blocks[rounded := 1 << (max(size, _LINE) - 1).bit_length()]
        block = next((block for block in blocks if id(block) not in self._users), None)
        if block is None:
            memory = np.zeros(rounded + _LINE, np.uint8)
            blocks.append(block := memory[-memory.ctypes.data % _LINE :])
        # Through a buffer, so that views of the result refer to it and not to the block.
        user = self._users[id(block)] = np.frombuffer(block.data, np.uint8, size)
        return user

    def borrow(self, view: NDArray[Any]) -> NDArray[Any]:
        """A plain view of the same memory, which does not keep its block from others."""
        whole = owner(view)
        memory = whole.base if self.lent(whole) else whole
        start = view.ctypes.data - whole.ctypes.data
        return np.ndarray(view.shape, view.dtype, memory, start, view.strides)

    def lent(self, whole: NDArray[Any]) -> bool:
        return self._users.get(id(getattr(whole.base, "obj", None))) is whole
