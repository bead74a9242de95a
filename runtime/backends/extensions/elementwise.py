"""Products and sums of activations."""

from typing import Literal, Protocol, TypeAlias

from woodstar.runtime.backends.base import Array, Norm

Activation: TypeAlias = Literal["none", "sigmoid", "silu"]


class Elementwise(Protocol):
    """`x` is [rows, width] or [rows, heads, width], and any result has its shape."""

    def multiply(
        self,
        x: Array,
        factors: Array,
        activation: Activation = "none",
        *,
        norm: Norm | None = None,
        out: Array | None = None,
        add_to: Array | None = None,
    ) -> Array:
        """norm(x) * activation(factors): a new array, `out` (which may be `x`) or added in place.

        `factors` has the axes of `x`, and any of them may have length 1. The norm has no bias.
        """

    def add(self, x: Array, add_to: Array, scale: float = 1.0) -> None:
        """add_to += scale * x."""
