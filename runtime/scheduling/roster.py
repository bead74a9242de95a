"""Where each live sequence stands, and how it leaves: preempted, finished or ended early."""

from bisect import insort
from collections.abc import Callable
from operator import attrgetter
from time import perf_counter

from woodstar.kv.state import State
from woodstar.runtime.events import Finished, FinishReason, Token
from woodstar.runtime.scheduling.limits import Drafting
from woodstar.runtime.scheduling.messages import Report
from woodstar.runtime.scheduling.reuse import Reuse
from woodstar.runtime.scheduling.sequence import Sequence, SequenceGroup
from woodstar.runtime.scheduling.step import Chunk
from woodstar.traces.events import Event, RequestEnd

by_age = attrgetter("age")


class Roster:
    """The scheduler's parts share its collections, so these are only ever changed in place."""

    def __init__(
        self, reuse: Reuse, emit: Callable[[Event], None], drafting: Drafting | None
    ) -> None:
        self._reuse, self._emit, self._drafting = reuse, emit, drafting
        self.groups: dict[int, SequenceGroup] = {}  # by request
        self.reports: list[tuple[int, Report]] = []  # for callers; the compute thread sends them
        self.pressing = False  # whether any of them is more than a token
        self.waiting: list[Sequence] = []  # oldest first
        self.restoring: dict[Sequence, State] = {}  # their states are lent to the reader
        self.running: dict[Sequence, State] = {}

    def sequence_of(self, chunk: Chunk) -> Sequence:
        return self.groups[chunk.request].sequences[chunk.sample]

    def report(self, group: SequenceGroup, report: Report) -> None:
        group.untaken += 1
        self.pressing |= type(report) is not Token
        self.reports.append((group.request.id, report))

    def preempt(self, sequence: Sequence) -> None:
        self._retire(sequence)
        insort(self.waiting, sequence, key=by_age)

    def finish_if_done(self, sequence: Sequence) -> None:
        if reason := sequence.answer.finish_reason:
            self._finish(sequence, reason)
            if all(each.choice for each in sequence.group.sequences):
                self.end(sequence.group)

    def end(self, group: SequenceGroup, error: Exception | None = None) -> None:
        """Let go of a request that is finished, cancelled or failed. What it computed is kept."""
        id, outcome, first = group.request.id, group.outcome, group.sequences[0]
        if id not in self.groups:
            return
        group.cancelled, outcome.error = True, outcome.error or error
        for sequence in group.sequences:
            if sequence not in self.restoring:
                self._finish(sequence, None if outcome.error else "cancelled")
        if any(sequence in self.restoring for sequence in group.sequences):
            return  # The scheduler ends it again once the restore is over.
        outcome.ended_at = perf_counter()
        if not outcome.error:
            self._reuse.save_answer(group)
        while self._reuse.problems:
            outcome.warnings.append(self._reuse.problems.pop())
        del self.groups[id]
        count = sum(len(sequence.answer.tokens) for sequence in group.sequences)
        reason = first.choice.finish_reason if first.choice and not outcome.error else "error"
        self._emit(RequestEnd(id, count, reason, first.answer.tokens))
        self.report(group, outcome)

    def _finish(self, sequence: Sequence, reason: FinishReason | None) -> None:
        """Hand a sequence's state over for reuse, and its answer to the caller if it has one."""
        group = sequence.group
        if sequence in self.running:
            self._retire(sequence, group.target if sequence.index == 0 else None)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        if reason and not sequence.choice:
            sequence.choice = sequence.answer.choice(reason)
            self.report(group, Finished(sequence.choice))

    def _retire(self, sequence: Sequence, branch: int | None = None) -> None:
        self._reuse.retire(sequence.group, self.running.pop(sequence), branch)
        if self._drafting:
            self._drafting.forget(sequence)
