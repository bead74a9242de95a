"""Whose state it is. The runtime says what weights and arithmetic are; here they are only names."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

UNKNOWN = ""  # as weights or arithmetic: rows made elsewhere, or by more than one of them


@dataclass(frozen=True, slots=True)
class Identity:
    """What decides the bits of a state, besides its layout and what was fed."""

    weights: str
    arithmetic: str
    model: str = field(default="", compare=False)  # a name to show to people


class Match(Enum):
    """How saved state relates to the model that is running."""

    EXACT = auto()  # the same weights and arithmetic
    CLOSE = auto()  # the same weights, and other arithmetic
    UNSURE = auto()  # the weights may or may not be the same
    OTHER = auto()  # the weights differ


class Origin(Protocol):
    """The model that is running. The same weights can go by many names, which only it can judge."""

    def current(self) -> Identity:
        """What to save with state that has been computed by now."""

    def compare(self, saved: Identity, saved_ns: int) -> Match:
        """`saved_ns` is a time at which state was saved under that identity."""
