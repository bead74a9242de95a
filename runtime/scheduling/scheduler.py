"""Forms each step from all live sequences, and takes in its outcome.

    plan = scheduler.schedule()
    output = runner.run(plan)
    scheduler.commit(plan, output)

A sequence waits, is admitted with the longest prefix that is known, and then runs. The oldest
always has room, since younger ones give theirs up, so pressure delays requests and fails none.
`Admission` gives out state and pages, the `Planner` shares a step's rows, and the `Roster` knows
where each sequence stands. Only the compute thread calls.
"""

import logging
from bisect import insort
from collections import abc
from collections.abc import Callable, Collection
from time import perf_counter

from woodstar.kv.keys import token_of
from woodstar.runtime.events import Prefilled
from woodstar.runtime.scheduling.admission import Admission
from woodstar.runtime.scheduling.limits import Budget, Drafting, Limits
from woodstar.runtime.scheduling.messages import (
    Cancel,
    Command,
    Forget,
    Fork,
    Report,
    Request,
    Taken,
)
from woodstar.runtime.scheduling.planner import Planner, at_snapshot
from woodstar.runtime.scheduling.reuse import Reuse
from woodstar.runtime.scheduling.roster import Roster, by_age
from woodstar.runtime.scheduling.sequence import Sequence, SequenceGroup
from woodstar.runtime.scheduling.step import Chunk, Floats, StepOutput, StepPlan
from woodstar.runtime.scheduling.streak import Streak
from woodstar.traces.events import Draft, Event, RequestStart

log = logging.getLogger("woodstar")


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        budget: Budget,
        reuse: Reuse,
        turn_ends: Collection[int],
        emit: Callable[[Event], None],
        drafting: Drafting | None = None,
    ) -> None:
        """`turn_ends` are the ids that end a turn of a chat."""
        self._roster = roster = Roster(reuse, emit, drafting)
        self._admission = Admission(roster, limits, budget, reuse, turn_ends, emit)
        self._planner = Planner(roster, limits, budget, reuse, drafting)
        self.groups, self.reports, self._running = roster.groups, roster.reports, roster.running
        self._waiting, self._restoring = roster.waiting, roster.restoring
        self._limits, self._budget, self._reuse = limits, budget, reuse
        self._emit, self._drafting = emit, drafting
        self._carried = bool(reuse.pool.layout.carried)
        self._given_up: tuple[list[int], int] = [], 0  # a prompt, and its chunk for next time
        self._streak: Streak | None = None

    def handle(self, command: Command) -> None:
        """Call between steps. Only a `Cancel` may also come in the middle of one."""
        self._streak = None
        match command:
            case Request(id=id, keys=keys):
                prompt, chunk = self._given_up
                group = SequenceGroup(command, chunk if keys == prompt else self._limits.chunk)
                self.groups[id] = group
                insort(self._waiting, group.sequences[0], key=by_age)  # the others fork from it
                self._emit(RequestStart(id, len(keys), list(map(token_of, keys))))
            case Cancel(id) if id in self.groups:
                self.groups[id].cancelled = True
            case Taken(id, reports) if id in self.groups:
                self.groups[id].untaken -= reports
            case Fork(id, sample, branch) if id in self.groups:
                if state := self._running.get(self.groups[id].sequences[sample]):
                    self._reuse.keep(branch, state.fork())
            case Forget(branch):
                self._reuse.forget(branch)
                for group in self.groups.values():
                    group.target = None if group.target == branch else group.target

    def schedule(self) -> StepPlan:
        """The next step. If it is empty and nothing was reported, `rest`."""
        if self._streak and self._streak.step_on():
            return self._streak.plan
        for group in [group for group in self.groups.values() if group.cancelled]:
            self._roster.end(group)
        ready, short_of_room = self._admission.reserve()
        # Prompts that waited for a restore go first, or a stream of arrivals could starve them.
        overdue = ready and self._planner.prompts_held
        if self._waiting and not (short_of_room or overdue) and self._admission.admit():
            ready, _ = self._admission.reserve()
        held = bool(self._restoring) and perf_counter() < self._admission.held_until
        plan = self._planner.plan(ready, held)
        has_all = len(plan) == len(self._running) and not self._waiting and not self._restoring
        steady = plan and has_all and self._planner.decoding and not plan[0].drafts
        self._streak = Streak(plan, self._roster, self._drafting) if steady else None
        return plan

    def commit(self, plan: StepPlan, output: StepOutput) -> None:
        """Record the ids of the accepted rows, and take each sequence past them.

        This is the one place where computed positions are recorded. The rest of a chunk is fed
        again, and carried state goes back to its last snapshot within what was accepted. Drafts are
        recorded only once the sampler has chosen them too.
        """
        fed, is_typical = [], not output.recorded
        for index, chunk in enumerate(plan):
            sequence, accepted = self._roster.sequence_of(chunk), output.accepted[index]
            state = self._running[sequence]
            if index in output.rerouted:
                state.mark_rerouted()
            if accepted:
                state.record(chunk.keys)
                if accepted < len(chunk.keys):
                    state.truncate(chunk.start + accepted)
            else:
                state.rollback()
                self._note_impatience(sequence.group, chunk)
                is_typical = False
            fed.append((index, chunk, sequence, accepted))
        for index, chunk, sequence, accepted in fed:
            if output.error:
                self._roster.end(sequence.group, output.error)
            elif accepted and sequence in self._running:
                try:
                    if chunk.phase == "decode":
                        self._decode(sequence, chunk.drafts, output, index)
                    else:
                        self._prefill(sequence, chunk, accepted, output.logits[index])
                except Exception as error:
                    self._roster.end(sequence.group, error)
        if self._drafting and self._planner.decoding and is_typical:
            self._drafting.observe(plan)

    def worth_finishing(self, plan: StepPlan) -> bool:
        """Whether giving up a running step would lose more than cancelled requests waste in it."""
        sequences = {self._roster.sequence_of(chunk): len(chunk.keys) for chunk in plan}
        wasted = sum(rows for sequence, rows in sequences.items() if sequence.group.cancelled)
        # Carried state is half written between layers, and would go back to its last snapshot.
        at_risk = sum(self._running[sequence].at_risk for sequence in sequences)
        return 2 * wasted <= sum(sequences.values()) + at_risk

    def report_progress(self, plan: StepPlan, share: float) -> None:
        """Tell the callers of prompts that this share of a running step is done."""
        for chunk in plan:
            sequence = self._roster.sequence_of(chunk)
            if not sequence.answer.tokens and not sequence.group.paused:
                done = chunk.start + int(share * len(chunk.keys))
                self._roster.report(sequence.group, Prefilled(done, len(sequence)))

    def take_reports(self) -> list[tuple[int, Report]]:
        taken = self.reports.copy()
        self.reports.clear()
        self._roster.pressing = False
        return taken

    def reports_can_wait(self) -> bool:
        """Whether they are only tokens, and the latest step that was planned only decodes."""
        return self._planner.decoding and not self._roster.pressing

    def rest(self) -> float | None:
        """After an empty plan: the seconds until `schedule` has more to do, even with no message.

        If there is nothing to wait for, the budget does its idle work: see `Memory.rest`.
        """
        if self._planner.prompts_held:
            return max(self._admission.held_until - perf_counter(), 0)
        try:
            return self._budget.rest()
        except Exception as error:  # no request depends on it, and the next step tries again
            log.warning("could not rearrange memory between requests: %s", error)
        return None

    def check(self) -> None:
        """Raise unless each page and slot has exactly the holders that it counts."""
        reuse = self._reuse
        if not self._restoring:
            reuse.tree.check([*self._running.values(), *reuse.branches.values(), *reuse.saving])

    def _note_impatience(self, group: SequenceGroup, chunk: Chunk) -> None:
        """A client that times out within a chunk and asks again must get further each time."""
        if group.cancelled and len(chunk.keys) > (least := self._limits.least_chunk):
            self._given_up = group.request.keys, max(len(chunk.keys) // 4, least)

    def _prefill(self, sequence: Sequence, chunk: Chunk, accepted: int, logits: Floats) -> None:
        """Take a sequence past the rows that it has just fed."""
        group, state = sequence.group, self._running[sequence]
        prefilling = not sequence.answer.tokens
        self._reuse.publish(group, state)
        if prefilling:
            self._roster.report(group, Prefilled(len(state), len(sequence)))
        if (first := group.next_logits) is not None and first < (end := chunk.start + accepted):
            self._roster.report(group, group.request.digest(first, logits[: end - first]))
            group.next_logits = end
        if len(state) < len(sequence):
            return
        if prefilling:
            group.outcome.prefilled_at, group.next_logits = perf_counter(), None
            self._running |= {other: state.fork() for other in group.sequences[1:]}
        for each in group.sequences if prefilling else [sequence]:
            if not each.answer.finish_reason:
                self._roster.report(group, each.answer.extend(logits[-1]))
            self._roster.finish_if_done(each)

    def _decode(
        self, sequence: Sequence, drafts: abc.Sequence[int], output: StepOutput, index: int
    ) -> None:
        """Sample from each row in turn, for as long as the sampler says what was drafted."""
        group, state, answer = sequence.group, self._running[sequence], sequence.answer
        logits, right = output.logits[index], 0
        while True:
            self._roster.report(group, answer.extend(logits[right]))
            if right == len(drafts) or answer.finish_reason or answer.tokens[-1] != drafts[right]:
                break
            right += 1
        if drafts:
            try:
                output.accept_drafts(index, right)
            except Exception:
                state.rollback()
                raise
            state.record(drafts[:right])
            self._emit(Draft(group.request.id, "decode", len(drafts), right))
        if self._carried and at_snapshot(state):
            self._reuse.publish(group, state)
        self._roster.finish_if_done(sequence)
