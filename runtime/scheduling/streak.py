"""Streams that decode on within their pages. There is nothing to decide, so their plan is kept.

A token's weights pass through every cache, which makes each line of Python between two steps
several times slower than it would be in a loop. A streak runs few of them.
"""

import sys
from time import perf_counter

from woodstar.kv.keys import MOST_EARLIER
from woodstar.kv.layout import PAGE
from woodstar.runtime.scheduling.limits import Drafting
from woodstar.runtime.scheduling.roster import Roster
from woodstar.runtime.scheduling.step import StepPlan

LONGEST_S = 0.5  # since only a step that is planned anew looks at the budget


class Streak:
    """`plan` has one row for every live sequence. Any command ends the streak.

    Snapshots fall where pages end, so none is taken within it.
    """

    def __init__(self, plan: StepPlan, roster: Roster, drafting: Drafting | None) -> None:
        self.plan, self._running, self._drafting = plan, roster.running, drafting
        self._streams = list(map(roster.sequence_of, plan))
        self._left = min(PAGE - 1 - chunk.start % PAGE for chunk in plan)
        self._ends_at = perf_counter() + LONGEST_S
        states = [roster.running[sequence] for sequence in self._streams]
        self._members = list(zip(plan, self._streams, states, strict=True))
        for state in states:
            state.reserve(1 + self._left)

    def step_on(self) -> bool:
        """After a commit, move the plan one position on, or return False if it no longer serves."""
        if not self._left or len(self._running) < len(self.plan) or perf_counter() > self._ends_at:
            return False
        self._left -= 1
        for chunk, sequence, state in self._members:
            chunk.start += 1
            if len(state.keys) != chunk.start or sequence.group.paused:
                return False
            chunk.keys, chunk.earlier = sequence.answer.tokens[-1:], state.keys[-MOST_EARLIER:]
        try:  # If drafts would pay, the planner works out how many there is room for.
            return not (self._drafting and self._drafting.choose(self._streams, most=sys.maxsize))
        except Exception:  # A user's constraint may raise. The planner asks again, and tells them.
            return False
