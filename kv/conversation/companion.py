"""What a named conversation keeps beside its rows, since COLIKV1 has no room for it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from woodstar.kv.format.header import Header
from woodstar.kv.identity import UNKNOWN, Identity

SUFFIX = ".meta"
UNRECORDED = "unrecorded"  # the role of a turn that stands for ids with no transcript


@dataclass(frozen=True, slots=True)
class Turn:
    message: dict[str, Any]
    start: int  # where the turn begins in the conversation's keys

    def __post_init__(self) -> None:
        role, content = self.message.get("role"), self.message.get("content")
        has_parts = role == "user" and isinstance(content, list)
        if not (isinstance(role, str) and (has_parts or isinstance(content, str))):
            raise ValueError("a message needs a role and content")


@dataclass(frozen=True, slots=True)
class Companion:
    header: Header
    identity: Identity = field(default_factory=lambda: Identity(UNKNOWN, UNKNOWN))
    keys: list[int] = field(default_factory=list)  # all that was said, with or without rows
    turns: list[Turn] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)  # one for each record
    snapshots: dict[int, int] = field(default_factory=dict)  # length -> checksum of the values
    routes: list[list[int]] = field(default_factory=list)  # of the last answers, for the pager
    version: Literal[1] = 1

    def __post_init__(self) -> None:
        starts = [0, *(turn.start for turn in self.turns), len(self.keys)]
        if starts != sorted(starts):
            raise ValueError("turns must start in order, inside the conversation")
        if len(self.checksums) > len(self.keys):
            raise ValueError("there are more rows than keys")
        if not -(1 << 31) <= min(self.keys, default=0) <= max(self.keys, default=0) < 1 << 96:
            raise ValueError("a key is out of range")
        if not all(0 <= checksum < 1 << 64 for checksum in self.snapshots.values()):
            raise ValueError("a snapshot's checksum is out of range")
