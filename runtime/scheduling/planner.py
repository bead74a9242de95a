"""Shares a step's rows among the sequences that have room: tokens, prompts and drafts."""

from itertools import repeat, starmap

from woodstar.kv.keys import MOST_EARLIER
from woodstar.kv.state import State
from woodstar.runtime.scheduling.limits import Budget, Drafting, Limits
from woodstar.runtime.scheduling.reuse import Reuse
from woodstar.runtime.scheduling.roster import Roster
from woodstar.runtime.scheduling.sequence import Sequence
from woodstar.runtime.scheduling.step import Chunk, StepPlan

SNAPSHOT_INTERVAL = 1024  # the most positions between snapshots of carried state


def at_snapshot(state: State) -> bool:
    return len(state.keys) % SNAPSHOT_INTERVAL == 0


class Planner:
    def __init__(
        self,
        roster: Roster,
        limits: Limits,
        budget: Budget,
        reuse: Reuse,
        drafting: Drafting | None,
    ) -> None:
        self.decoding = False  # whether the last step has streams alone
        self.prompts_held = False  # whether it left prompts out, for a restore
        self._roster, self._limits, self._budget, self._reuse = roster, limits, budget, reuse
        self._running, self._drafting = roster.running, drafting
        self._carried = bool(reuse.pool.layout.carried)

    def plan(self, ready: list[Sequence], prompts_held: bool) -> StepPlan:
        self.prompts_held = prompts_held
        try:
            rows = self._share_rows(ready)
            if self._drafting and self.decoding:
                return self._with_drafts(self._drafting, list(rows))
            return list(starmap(self._chunk, rows.items()))
        except Exception as error:  # making room moves experts, and so may fail as a read does
            for sequence in ready:
                self._roster.end(sequence.group, error)
            return []

    def _share_rows(self, ready: list[Sequence]) -> dict[Sequence, int]:
        """A row for each stream, then a chunk of prompts, shortest first.

        Prompts wait a moment for a restore, so that its request shares their step and its reads.
        """
        unfed = {sequence: len(sequence) - len(self._running[sequence]) for sequence in ready}
        rows = {each: 1 for each in ready if each.answer.tokens and unfed[each] == 1}
        prompts = [] if self.prompts_held else [each for each in ready if each not in rows]
        self.decoding = bool(rows) and not prompts
        scoring = any(sequence.group.next_logits is not None for sequence in prompts)
        if prompts:
            limit = self._limits.chunk_beside_streams if rows else self._limits.chunk
            room = max(self._budget.most_rows(len(rows) + limit, scoring) - len(rows), 1)
            for sequence in sorted(prompts, key=unfed.__getitem__):
                if count := min(room, sequence.group.chunk, unfed[sequence]):
                    rows[sequence] = count
                    room -= count
        if rows:
            self._budget.prepare(sum(rows.values()), scoring)
        if self._carried and self._reuse.enabled:
            rows |= {s: self._reserve_snapshots(s, rows[s]) for s in prompts if s in rows}
        return rows

    def _with_drafts(self, drafting: Drafting, streams: list[Sequence]) -> StepPlan:
        """Drafts take only pages that are free, so they never cost another sequence its state."""
        if not (count := drafting.choose(streams, min(map(self._most_drafts, streams)))):
            return list(map(self._chunk, streams, repeat(1)))
        states, free = [self._running[each] for each in streams], self._reuse.pool.free_pages
        while count and sum(state.pages_needed(1 + count) for state in states) > free:
            count -= 1
        for state in states:
            self._budget.reserve(state, 1 + count)
        plan = list(map(self._chunk, streams, repeat(1)))
        return drafting.propose(plan, count) if count else plan

    def _most_drafts(self, sequence: Sequence) -> int:
        """No step gives more tokens than may be said or reported, or passes over a snapshot."""
        group = sequence.group
        most = min(sequence.answer.room, group.request.backlog - group.untaken) - 1
        return min(most, -len(sequence) % SNAPSHOT_INTERVAL) if self._carried else most

    def _reserve_snapshots(self, sequence: Sequence, count: int) -> int:
        """How many positions to feed. A chunk ends early only at a snapshot that has no room.

        Each chunk reads the experts again, so snapshots are taken inside it where they can be.
        """
        state, pool = self._running[sequence], self._reuse.pool
        start, end = len(state), len(state) + count
        for mark in sorted({*sequence.marks, *range(0, end, SNAPSHOT_INTERVAL)}):
            if start < mark < end:
                self._reuse.tree.evict(pool.layout.carried_pages - pool.free_pages)
                if not self._budget.reserve_snapshot(state, mark):
                    return mark - start
        return count

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        group, state, answer = sequence.group, self._running[sequence], sequence.answer
        start = len(state.keys)
        end = start + count
        if group.next_logits is None:
            wanted = int(end == len(sequence) and not answer.finish_reason)
        else:
            wanted = min(max(end - group.next_logits, 0), count)
        decodes = bool(answer.tokens) and count == wanted
        return Chunk(
            *sequence.age,
            "decode" if decodes else "prefill",
            start,
            sequence.keys(start, end),
            state.keys[-MOST_EARLIER:],
            wanted,
            {} if decodes else group.request.embeddings,  # A plan may outlive its request.
            state.pages.copy(),
            state.slot,
            state.coming_snapshots.copy(),
        )
