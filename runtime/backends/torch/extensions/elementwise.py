"""The reference for `backends.extensions.elementwise`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from woodstar.runtime.backends.base import Norm
from woodstar.runtime.backends.extensions.elementwise import Activation, Elementwise
from woodstar.runtime.backends.torch.backend import TorchBackend

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": torch.positive,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
}


class Operations(Elementwise):
    def __init__(self, backend: TorchBackend) -> None:
        self._backend = backend

    def multiply(
        self,
        x: Tensor,
        factors: Tensor,
        activation: Activation = "none",
        *,
        norm: Norm | None = None,
        out: Tensor | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        y = (self._backend.norm(x, norm) if norm else x) * _ACTIVATIONS[activation](factors)
        if add_to is not None:
            return add_to.add_(y)
        return y if out is None else out.copy_(y)

    def add(self, x: Tensor, add_to: Tensor, scale: float = 1.0) -> None:
        add_to.add_(x, alpha=scale)
