"""Picks each stream's likeliest drafter, and has the governor say how far to trust them."""

from collections.abc import Callable
from time import perf_counter
from typing import TypeAlias

from woodstar.runtime.drafting.drafter import Drafter
from woodstar.runtime.drafting.governor import Governor, StepShape
from woodstar.runtime.scheduling.sequence import Sequence
from woodstar.runtime.scheduling.step import StepPlan

Source: TypeAlias = Callable[[Sequence], Drafter]


class Drafting:
    """See `limits.Drafting`. All streams of a step draft alike, so few shapes are recorded."""

    def __init__(self, sources: list[Source], shape: StepShape, most_rows: int) -> None:
        self.sources = sources
        self.governors = {
            streams: Governor(shape, streams, most_rows // streams - 1)
            for streams in range(1, most_rows // 2 + 1)
        }
        self._most_rows = most_rows
        self._drafters: dict[Sequence, list[Drafter]] = {}
        self._chosen: list[Drafter] = []
        self._began = 0.0

    def choose(self, streams: list[Sequence], most: int) -> int:
        self._began = perf_counter()
        most = min(most, self._most_rows // len(streams) - 1)
        self._chosen, chances = [], []
        for sequence in streams if most > 0 else ():
            if sequence not in self._drafters:
                self._drafters[sequence] = [source(sequence) for source in self.sources]
            best: list[float] = []
            for drafter in self._drafters[sequence]:
                if (own := drafter.chances(most)) and own[:1] > best[:1]:
                    best, chosen = own, drafter
            if best:
                chances.append(best)
                self._chosen.append(chosen)
        if len(chances) < len(streams):
            return 0
        token_s = sum(drafter.token_s for drafter in self._chosen)
        return self.governors[len(streams)].choose(chances, token_s)

    def propose(self, plan: StepPlan, count: int) -> StepPlan:
        for chunk, drafter in zip(plan, self._chosen, strict=True):
            chunk.drafts = drafter.propose(chunk, count)
        self._began = perf_counter()
        return plan

    def observe(self, plan: StepPlan) -> None:
        if governor := self.governors.get(len(plan)):
            governor.observe(len(plan[0].drafts), perf_counter() - self._began)

    def forget(self, sequence: Sequence) -> None:
        self._drafters.pop(sequence, None)
