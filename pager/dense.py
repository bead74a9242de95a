"""Dense layers that the budget cannot keep. They take turns in a small ring of buffers.

A layer's tensors always come back to the same addresses, which stay mapped for as long as anyone
holds them, so a backend describes each matrix once. Its bytes are right only between the
`turn_to` for its layer and the next one. A buffer is refilled only once no read touches it.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.accounting import Steps
from woodstar.pager.disk import Disk, Load
from woodstar.pager.formats.tensors import Extent
from woodstar.pager.slots import lay_out, span_of
from woodstar.traces.events import DENSE
from woodstar.traces.system import OS_PAGE, Region

DenseExtents: TypeAlias = Mapping[int, Collection[Extent]]  # by layer

BUFFERS = 2  # one is computed from while the other fills
OVERSIZED = 1.25  # times the median layer
_GOLDEN = 0.6180339887  # The fractional parts of its multiples are evenly spread.


class Paging(NamedTuple):
    """What paging these layers would do."""

    layers: tuple[int, ...]
    saved_bytes: int
    read_bytes: int  # in every step


def pagings(extents: DenseExtents) -> Iterator[Paging]:
    """The choices of layers to page, from none to all. Each saves more, and reads more.

    Paged layers are spread among resident ones, whose turns give the disk time. Oversized layers
    come last, since a buffer is as large as its largest.
    """
    sizes = {layer: span_of(own) for layer, own in extents.items()}
    usual = OVERSIZED * median(sizes.values() or [0])
    order = sorted(sizes, key=lambda layer: (max(sizes[layer], usual), layer * _GOLDEN % 1))
    yield (best := Paging((), 0, 0))
    for count in range(2, len(order) + 1):
        shared = [[sizes[layer] for layer in own] for own in _dealt(order[:count]) if len(own) > 1]
        read = sum(map(sum, shared))
        if (saved := read - sum(map(max, shared))) > best.saved_bytes:
            yield (best := Paging(tuple(sorted(order[:count])), saved, read))


def _dealt(layers: Collection[int]) -> list[list[int]]:
    """Each buffer's layers."""
    return [sorted(layers)[first::BUFFERS] for first in range(min(BUFFERS, len(layers)))]


@dataclass(slots=True)
class _Buffer:
    layers: list[int]
    region: Region
    load: Load | None = None  # of the layer that it holds, or will

    def next_from(self, layer: int) -> int:
        return next((own for own in self.layers if own >= layer), self.layers[0])


class Ring:
    def __init__(self, extents: DenseExtents, disk: Disk, steps: Steps) -> None:
        self._disk, self._steps = disk, steps
        self.reading_embeddings = steps.reading_embeddings
        self._buffers = [
            _Buffer(layers, Region(max(span_of(extents[layer]) for layer in layers), huge=True))
            for layers in _dealt(extents)
        ]
        self._pieces = {
            layer: dict(zip(extents[layer], lay_out(extents[layer], buffer.region, 0), strict=True))
            for buffer in self._buffers
            for layer in buffer.layers
        }
        self.size = sum(len(buffer.region.array) for buffer in self._buffers)

    def __len__(self) -> int:
        return len(self._pieces)

    def __contains__(self, layer: int) -> bool:
        return layer in self._pieces

    def place(self, layer: int, extent: Extent) -> NDArray[np.uint8]:
        """Where these bytes lie during the layer's turn."""
        piece = self._pieces[layer][extent]
        return piece.region.array[
            piece.start + extent.offset % OS_PAGE : piece.start + piece.length
        ]

    def turn_to(self, layer: int) -> None:
        """Wait until this layer is in memory, and read ahead into the buffers that it leaves free.

        Any layer may follow any other. Past the last one, the next step's first are read.
        """
        coming = {buffer.next_from(layer): buffer for buffer in self._buffers}
        nearest_first = sorted(coming, key=lambda own: (own < layer, own))
        loads = {own: self._fill(coming[own], own) for own in nearest_first}
        if load := loads.get(layer):
            steps = self._steps
            self._disk.promote(load, steps.number, steps.spans[0])
            try:
                steps.wait(self._disk, load, steps.spans[0])
            finally:
                if load.finished and not load.arrived:  # the next turn tries again
                    coming[layer].load = None

    def close(self) -> None:
        """Call once the disk is closed."""
        for buffer in self._buffers:
            buffer.region.release(0, len(buffer.region.array))

    def _fill(self, buffer: _Buffer, layer: int) -> Load:
        if buffer.load and buffer.load.layer == layer:
            return buffer.load
        if buffer.load:  # If a step stopped short, the last layer may still be arriving.
            self._disk.cancel(buffer.load)
            self._disk.wait(buffer.load)
        steps, pieces = self._steps, list(self._pieces[layer].values())
        buffer.load = Load(layer, DENSE, steps.number, steps.spans[0], "ahead", True, pieces)
        self._disk.submit([buffer.load])
        return buffer.load
