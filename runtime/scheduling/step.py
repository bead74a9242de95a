"""What the scheduler and the runner say to each other. A plan is plain data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from woodstar.traces.events import Phase

Floats: TypeAlias = NDArray[np.float32]
Bell: TypeAlias = NDArray[np.int64]  # one word, which any thread may set to get a step's attention


@dataclass(slots=True)
class Chunk:
    """The next positions of one sequence: one in decode, and many in prefill."""

    request: int
    sample: int
    phase: Phase
    start: int  # the position of the first key
    keys: list[int]
    earlier: list[int]  # the last few keys before those
    wanted: int  # how many of the last positions give logits
    embeddings: Mapping[int, Floats]  # by position, fed in place of the token
    pages: list[int]  # the sequence's page table, with room for these positions
    slot: int | None  # its carried state, which the step updates in place
    snapshots: Mapping[int, int]  # by length, a slot to copy the carried state to on the way
    drafts: Sequence[int] = ()  # guesses at the ids after `keys`; each gives one more row of logits


# If the very same list is run again, only `start`, `keys` and `earlier` have changed in its chunks.
StepPlan: TypeAlias = list[Chunk]


class StepOutput(NamedTuple):
    """Each list has an entry for each chunk. A step that was given up accepts no row."""

    accepted: list[int]  # how many of the chunk's first keys are to be kept
    logits: list[Floats]  # [wanted + drafts, vocabulary]
    error: Exception | None = None
    # Takes a chunk, by its index, and how many of its drafts are to enter its carried state.
    accept_drafts: Callable[[int, int], None] = lambda index, count: None
    recorded: bool = False  # whether the step was recorded for playing, which takes far longer
    rerouted: Collection[int] = ()  # the chunks, by index, that had routes changed

    @classmethod
    def nothing(cls, plan: StepPlan, error: Exception | None = None) -> "StepOutput":
        return cls([0] * len(plan), [np.empty((0, 0), np.float32)] * len(plan), error)
