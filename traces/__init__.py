"""Accounting: events, hooks to subscribe to them, totals and the trace file."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from woodstar.traces.hooks import Hooks

__all__ = ["Hooks"]


def __getattr__(name: str) -> object:
    # Everything imports `errors` from this folder, and `--help` must not wait for NumPy.
    if name == "Hooks":
        from woodstar.traces.hooks import Hooks

        return Hooks
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
