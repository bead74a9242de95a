"""Records a step as launches on fixed tensors, so that CUDA graphs can make them again.

The layers run once as they are written. Triton's launches, copies and plain torch's operations are
listed in order, with their tensors, which the tape keeps. Where the host has work to do, such as a
layer's misses, the list is cut, and each segment becomes one graph.

A graph holds no Python. So a step cannot be played if, outside those cuts, a value crosses between
the host and the device, or a shape depends on one. That is noticed while recording, and such a step
goes on running in Python.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from woodstar.runtime.backends.base import Floats
from woodstar.runtime.backends.gpu.link import Link, Work
from woodstar.runtime.backends.variables import Variables
from woodstar.traces import jit

_aten = torch.ops.aten
_UNPLAYABLE = {torch.Tag.data_dependent_output, torch.Tag.inplace_view}
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}


class _Cut(NamedTuple):
    """Launches, and what the host does after it has queued them."""

    launches: list[Work]
    then: Work
    layer: int  # in which the launches end


class _Operations(TorchDispatchMode):
    def __init__(self, note: Callable[..., None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._note(func, args, kwargs or {}, result)
        return result


class GraphTape(Variables):
    """See `base.Tape`. It is not kept for playing if its tensors take more than `room` bytes."""

    def __init__(self, link: Link, room: int) -> None:
        super().__init__()
        self.held_bytes = 0
        self.shared: dict[Hashable, Tensor] = {}  # temporaries that the layers use in turn
        self._link, self._room = link, room
        self._uploads: list[Work] = []
        self._cuts: list[_Cut] = []
        self._launches: list[Work] = []
        self._layer = 0
        self._played: list[tuple[Work | None, _Cut]] = []

    def variable(self, values: Any) -> Any:
        return values.clone() if isinstance(values, Tensor) else super().variable(values)

    def record(self, run: Callable[[], None], carried: Sequence[Floats]) -> None:
        jit.recording.tape = self
        try:
            with _Operations(self._note):
                run()
            self._cut(lambda: None)
        finally:
            jit.recording.tape = None
        if self.playable:  # Captured now, so that the first step that is played can be timed.
            graphs = iter(self._link.capture([cut.launches for cut in self._cuts if cut.launches]))
            self._played = [(next(graphs) if cut.launches else None, cut) for cut in self._cuts]
        else:
            self._uploads, self._cuts, self.shared, self.held_bytes = [], [], {}, 0

    def unwatched(self, x: Any) -> Any:
        return x if isinstance(x, Tensor) else np.asarray(x)

    def mark(self, layer: int) -> None:
        self._layer = layer

    def move_carried(self, carried: Sequence[Floats]) -> None:
        """Nothing moves, since each sequence is given the seat that the tape knows."""

    def play(self, between_layers: Callable[[int], None], bell: object) -> None:
        """It needs no bell, since the host has work in each layer anyway."""
        between_layers(layer := 0)
        for upload in self._uploads:
            upload()
        for graph, cut in self._played:
            if graph:
                graph()
            if cut.layer != layer:  # The device has work meanwhile.
                between_layers(layer := cut.layer)
            cut.then()

    # The backend calls the rest while the step is recorded.

    def on_device(self, work: Work) -> None:
        self._launches.append(work)
        with self.paused():
            work()

    def on_host(self, work: Work) -> None:
        self._cut(work)
        with self.paused():
            work()

    def upload(self, work: Work) -> None:
        """A variable's copy to the device, which comes before all launches."""
        self._uploads.append(work)

    @contextmanager
    def paused(self) -> Iterator[None]:
        jit.recording.tape = None
        try:
            yield
        finally:
            jit.recording.tape = self

    def _cut(self, then: Work) -> None:
        self._cuts.append(_Cut(self._launches if self.playable else [], then, self._layer))
        self._launches = []

    def _note(self, operation: Any, given: Any, named: Any, result: Any) -> None:
        if jit.recording.tape is not self or not self.playable:
            return
        inputs, outputs = _tensors((given, named)), _tensors(result)
        self.playable = self._stays_on_the_device(operation, inputs, outputs)
        known = {each.untyped_storage().data_ptr() for each in inputs}
        made = [each for each in outputs if each.untyped_storage().data_ptr() not in known]
        self.held_bytes += sum(each.untyped_storage().nbytes() for each in made)
        self.playable &= self.held_bytes <= self._room
        again = partial(operation, *given, **named)
        if operation._schema.is_mutable:
            self._launches.append(again)
        elif made and operation.overloadpacket not in _ALLOCATIONS:
            self._launches.append(partial(_refill, outputs, again))

    def _stays_on_the_device(
        self, operation: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> bool:
        tags = set(operation.tags)
        if operation.overloadpacket is _aten.lift_fresh:  # NumPy's values, or a constant
            return not inputs[0].ndim
        if operation.overloadpacket in (_aten.index, _aten.index_put_, _aten.index_put):
            if any(each.dtype == torch.bool for each in inputs[1:]):
                return False
        elif torch.Tag.dynamic_output_shape in tags:
            return False
        tensors = [*(each for each in inputs if each.ndim), *outputs]
        return not tags & _UNPLAYABLE and all(map(self._link.is_on_device, tensors))


def _tensors(values: object) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _refill(outputs: list[Tensor], operation: Work) -> None:
    for output, values in zip(outputs, _tensors(operation()), strict=True):
        output.copy_(values)
