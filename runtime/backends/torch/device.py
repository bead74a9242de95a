"""Where torch computes, and how bytes get there."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from woodstar.runtime.backends.torch.sizes import STAGING_BUFFERS, STAGING_BYTES
from woodstar.traces.errors import WoodstarError


def on_host(values: NDArray[Any]) -> Tensor:
    """The same memory. Unlike `from_numpy`, it takes the read-only mapping of a checkpoint."""
    return from_dlpack(values)


def free_bytes(device: str) -> int:
    """A GPU's free memory. It raises for a GPU that torch cannot use."""
    if not torch.get_device_module(device).is_available():
        raise WoodstarError(
            f"torch {torch.__version__} finds no {device} device: check the driver and the build "
            "of torch, or use --device cpu"
        )
    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()


@contextmanager
def limited_allocator(device: str, size: int) -> Iterator[None]:
    """Have torch fail an allocation on a GPU that would pass `size`, should the plan be wrong."""
    gpu = torch.get_device_module(device)
    total = gpu.mem_get_info()[1] if device == "cuda" else gpu.recommended_max_memory()
    gpu.set_per_process_memory_fraction(size / total)
    try:
        yield
    finally:
        gpu.empty_cache()
        gpu.set_per_process_memory_fraction(1.0)


class Uploader:
    """Copies through a ring of pinned buffers on a side stream, so that compute goes on meanwhile.

    Only CUDA has those. Elsewhere streams and events do nothing, and each copy ends at once.
    """

    def __init__(self, device: str) -> None:
        self._pinned = device == "cuda"
        self._streams: Any = torch.cuda if self._pinned else torch.cpu
        self._side = self._streams.Stream()
        self._buffers = deque(
            (torch.zeros(STAGING_BYTES, dtype=torch.uint8, pin_memory=self._pinned), self.mark())
            for _ in range(STAGING_BUFFERS)
        )

    def mark(self) -> Any:
        """An event that follows all the work given to the current stream so far."""
        event = self._streams.Event()
        event.record()
        return event

    def upload(self, pairs: Iterable[tuple[NDArray[Any], Tensor]], after: Any) -> None:
        """Copy bytes to their targets once the event `after` has passed.

        The sources are free on return, and compute that is queued later sees the targets filled.
        """
        with self._streams.stream(self._side):
            self._side.wait_event(after)
            for source, target in pairs:
                pieces = (torch.split(each, STAGING_BYTES) for each in (on_host(source), target))
                for piece, place in zip(*pieces, strict=True):
                    buffer, drained = self._buffers[0]
                    drained.synchronize()
                    place.copy_(buffer[: len(piece)].copy_(piece), non_blocking=self._pinned)
                    drained.record()
                    self._buffers.rotate()
        self._streams.current_stream().wait_stream(self._side)
