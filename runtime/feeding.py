"""The one place where positions are fed, and so the one place where they are recorded.

A key enters a state's record only after every layer has taken it in. If the step fails or is
cancelled, each state falls back to what is still valid.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from woodstar.kv.keys import token_of
from woodstar.kv.state import State
from woodstar.pager.pager import Pager
from woodstar.runtime.audio.frames import Frame
from woodstar.runtime.backends.base import Floats, Placement
from woodstar.runtime.models import Batch, Model
from woodstar.runtime.models.batch import Parts
from woodstar.traces.events import Phase, Span


@dataclass(frozen=True, slots=True)
class Feed:
    """The next positions of one sequence. Its state has reserved them."""

    request: int
    phase: Phase
    state: State
    keys: list[int]
    wanted: int  # how many of the last positions give logits
    embeddings: Mapping[int, Floats]  # by position in the sequence


def feed(model: Model, pager: Pager, feeds: list[Feed], checkpoint: Callable[[], None]) -> Floats:
    """Feed all in one ragged batch. Returns the wanted logits, in order."""
    ids: list[int] = []
    positions: list[int] = []
    sequences: list[int] = []
    wanted: list[int] = []
    embeddings: dict[int, Floats] = {}
    frames: dict[int, bytes] = {}
    snapshots: dict[int, Parts] = {}
    tables = np.zeros((len(feeds), max(len(each.state.pages) for each in feeds)), np.int32)
    for sequence, each in enumerate(feeds):
        span = range(len(each.state), len(each.state) + len(each.keys))
        if given := each.embeddings:
            embeddings |= {row: given[at] for row, at in enumerate(span, len(ids)) if at in given}
        frames |= {r: k.codes for r, k in enumerate(each.keys, len(ids)) if isinstance(k, Frame)}
        for length, parts in each.state.coming_snapshots.items():
            snapshots[len(ids) + length - span.start] = parts
        ids += map(token_of, each.keys)
        positions += span
        sequences += [sequence] * len(span)
        wanted += range(len(ids) - each.wanted, len(ids))
        tables[sequence, : len(each.state.pages)] = each.state.pages
    batch = Batch(
        ids=np.array(ids, np.int32),
        placement=Placement(np.array(positions, np.int32), np.array(sequences, np.int32), tables),
        pages=feeds[0].state.pool.array,
        wanted=np.array(wanted, np.int32),
        embeddings=embeddings,
        frames=frames,
        carried=[each.state.carried for each in feeds],
        snapshots=snapshots,
        checkpoint=checkpoint,
    )
    try:
        pager.begin_step([Span(each.request, each.phase, len(each.keys)) for each in feeds])
        try:
            logits = model.forward(batch)
        finally:
            pager.end_step()
    except BaseException:
        for each in feeds:
            each.state.rollback()
        raise
    for each in feeds:
        each.state.record(each.keys)
    return logits
