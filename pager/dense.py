"""Dense layers that the budget cannot keep. They take turns in a small ring of buffers.

A layer's tensors always come back to the same addresses, which stay mapped for as long as anyone
holds them, so a backend describes each matrix once. Its bytes are right only between the
`turn_to` for its layer and the next one. A buffer is refilled only once no read touches it.
"""

from collections.abc import Collection, Iterator, Mapping
from operator import itemgetter
from statistics import median
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from woodstar.pager import kernels
from woodstar.pager.formats.tensors import Extent
from woodstar.pager.kernels.read_records import NONE, ReadFailed
from woodstar.pager.reads import ReadQueue, Source, span_of
from woodstar.traces.events import DENSE
from woodstar.traces.system import Region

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


def sources(extents: DenseExtents) -> list[Source]:
    """The ring's loads, for the read queue."""
    return [Source(layer, DENSE, own) for layer, own in extents.items()]


class Ring:
    """Its `sources` are the queue's loads from `first_load` on."""

    def __init__(self, extents: DenseExtents, reads: ReadQueue, first_load: int) -> None:
        self._extents, self._reads = extents, reads
        self._loads = {layer: load for load, layer in enumerate(extents, first_load)}
        self._layers = _dealt(extents)
        self._regions = [
            Region(max(span_of(extents[layer]) for layer in layers), huge=True)
            for layers in self._layers
        ]
        self._buffers = [np.array([region.address, NONE]) for region in self._regions]
        self._kernels = kernels.load("ring") if extents else None
        self.size = sum(len(region.array) for region in self._regions)

    def __len__(self) -> int:
        return len(self._loads)

    def __contains__(self, layer: int) -> bool:
        return layer in self._loads

    def place(self, layer: int, extent: Extent) -> NDArray[np.uint8]:
        """Where these bytes lie during the layer's turn."""
        buffer = next(index for index, layers in enumerate(self._layers) if layer in layers)
        start = self._reads.starts(self._loads[layer])[list(self._extents[layer]).index(extent)]
        return self._regions[buffer].array[start : start + extent.length]

    def turn_to(self, layer: int) -> None:
        """Wait until this layer is in memory, and read ahead into the buffers that it leaves free.

        Any layer may follow any other. Past the last one, the next step's first are read.
        """
        if not self._kernels:
            return
        coming = {
            next((own for own in layers if own >= layer), layers[0]): buffer
            for layers, buffer in zip(self._layers, self._buffers, strict=True)
        }
        nearest_first = sorted(coming, key=lambda own: (own < layer, own))
        near, far = ((coming[own], self._loads[own]) for own in itemgetter(0, -1)(nearest_first))
        try:
            self._kernels.turn(self._reads.address, *near, *far, layer in self._loads)
        except ReadFailed:
            self._reads.check()

    def close(self) -> None:
        """Call once the queue is closed."""
        for region in self._regions:
            region.release(0, len(region.array))
