"""Runs a step's plan through the model, as one ragged batch. It knows no request or sequence."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import accumulate, pairwise

import numpy as np

from woodstar.kv.keys import token_of
from woodstar.kv.pool import PagePool
from woodstar.pager.pager import Pager
from woodstar.runtime.audio.frames import Frame
from woodstar.runtime.backends.base import Array, Floats, Placement, T
from woodstar.runtime.memory.plan import MOST_BATCH
from woodstar.runtime.models import Batch, Model
from woodstar.runtime.models.compiled import Replay
from woodstar.runtime.models.heads.head import SHORTLIST
from woodstar.runtime.models.journal import MOST_ROWS
from woodstar.runtime.models.preference import Preference
from woodstar.runtime.scheduling.step import Bell, Chunk, StepOutput, StepPlan
from woodstar.traces.events import Reroute, Span

SHORTLISTED = 0.75  # A head keeps to its shortlist if that holds this share of the latest tokens.


class _GivenUp(Exception):
    pass


class Runner:
    def __init__(self, model: Model, pager: Pager, pool: PagePool, layers: int) -> None:
        self._model, self._pager, self._pool, self._layers = model, pager, pool, layers
        self._preference: Preference | None = None
        # The same views for the same slot, which tells a compiled step that nothing has moved.
        self._carried = lru_cache(MOST_BATCH)(pool.carried)
        # For a head, by request and sample: a position, and the last residuals from there on.
        self._hidden: dict[tuple[int, int], tuple[int, Array]] = {}
        self._spans: tuple[Span, ...] = ()  # of the latest plan
        # That plan, if it can be run again by playing alone, and the output that it then has.
        self._again: tuple[StepPlan, Replay, StepOutput] | None = None

    def prefer_cached(self, preference: Preference) -> None:
        self._preference = preference
        self._model.prefer(preference)

    def run(self, plan: StepPlan, go_on: Callable[[float], bool], bell: Bell) -> StepOutput:
        """`go_on` is asked before layers, with the share done, and always while the `bell` is set.

        A failure is in the output.
        """

        def between_layers(layer: int) -> None:
            if not go_on(layer / self._layers):
                raise _GivenUp

        try:
            if self._again and self._again[0] is plan:
                _, replay, output = self._again
                for row, chunk in enumerate(plan):
                    replay.ids[row], replay.positions[row] = chunk.keys[0], chunk.start
                    replay.earlier[row] = chunk.earlier
                if replay.suits():
                    self._step(replay.play, between_layers, bell)
                    return output
            self._again, batch = None, self._batch(plan)
            batch.between_layers, batch.bell = between_layers, bell
            return self._forward(plan, batch)
        except _GivenUp:
            return StepOutput.nothing(plan)
        except Exception as error:
            return StepOutput.nothing(plan, error)

    def _forward(self, plan: StepPlan, batch: Batch) -> StepOutput:
        model, drafts, recordings = self._model, batch.drafts, self._model.recordings
        if self._preference:
            # A prompt's chunk reads nearly every expert, so streams beside it lose none.
            self._preference.begin_step(active=batch.decodes and not self._pager.fits)
        self._spans = tuple(Span(c.request, c.phase, len(c.keys) + drafts) for c in plan)
        logits = self._step(model.forward, batch)
        if batch.hidden:
            self._keep_hidden(plan, batch)
        ends = accumulate([chunk.wanted + drafts for chunk in plan], initial=0)
        output = StepOutput(
            [len(chunk.keys) for chunk in plan],
            [logits[start:stop] for start, stop in pairwise(ends)],
        )
        if not self._preference and (replay := model.replay(batch)):
            self._again = plan, replay, output
        return output._replace(
            accept_drafts=partial(model.accept, batch),
            recorded=model.recordings > recordings,
            rerouted=self._report_reroutes(plan, self._preference) if self._preference else (),
        )

    def _step(self, work: Callable[..., T], *arguments: object) -> T:
        self._pager.begin_step(self._spans)
        try:
            result = work(*arguments)
        except BaseException:
            self._pager.end_step(finished=False)
            raise
        self._pager.end_step()
        return result

    def _report_reroutes(self, plan: StepPlan, preference: Preference) -> list[int]:
        """Returns the indices of the chunks that had routes changed."""
        rerouted, rows = [], 1 + len(plan[0].drafts)
        for index, chunk in enumerate(plan if preference.active else ()):
            routes, changed = preference.counted(slice(index * rows, (index + 1) * rows))
            self._pager.hooks.emit(Reroute(chunk.request, chunk.phase, routes, changed))
            rerouted += [index] if changed else []
        return rerouted

    def predict(self, chunk: Chunk, count: int, recent: list[int]) -> list[int]:
        """The head's guesses at the tokens after a chunk of one row. Each is a pass of no rows."""
        shortlist = sum(key < SHORTLIST for key in recent) >= SHORTLISTED * len(recent)
        batch, tokens = self._batch([chunk]), list[int]()
        for _ in range(count):
            self._pager.begin_step([Span(chunk.request, chunk.phase, 1)])
            try:
                logits = self._model.predict(batch, own=bool(tokens), shortlist=shortlist)
            finally:
                self._pager.end_step(finished=False)
            tokens.append(int(logits.argmax()))
            batch.ids[0] = tokens[-1]
            batch.placement.positions[0] += 1
        return tokens

    def _keep_hidden(self, plan: StepPlan, batch: Batch) -> None:
        for index, chunk in enumerate(plan):
            self._hidden.pop(owner := (chunk.request, chunk.sample), None)
            self._hidden[owner] = chunk.start + len(chunk.keys) - 1, batch.hidden[index]
        while sum(len(rows) for _, rows in self._hidden.values()) > MOST_BATCH + MOST_ROWS:
            del self._hidden[next(iter(self._hidden))]

    def _hidden_before(self, plan: StepPlan) -> Iterator[tuple[int, Array]]:
        """A sample that has yet to run goes on from its request's first."""
        for index, chunk in enumerate(plan):
            for sample in (chunk.sample, 0):
                position, rows = self._hidden.get((chunk.request, sample), (0, ()))
                if 0 <= (row := chunk.start - 1 - position) < len(rows):
                    yield index, rows[row : row + 1]
                    break

    def _batch(self, plan: StepPlan) -> Batch:
        ids: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        wanted: list[int] = []
        embeddings: dict[int, Floats] = {}
        frames: dict[int, bytes] = {}
        snapshots = {}
        carried, earlier, drafts, decodes = [], [], len(plan[0].drafts), True
        tables = np.zeros((len(plan), max([len(chunk.pages) for chunk in plan])), np.int32)
        for sequence, chunk in enumerate(plan):
            first, count = len(ids), len(chunk.keys) + drafts
            span = range(chunk.start, chunk.start + count)
            if chunk.phase == "prefill":  # A decoded row is a sampled id, and no more.
                given, keys, decodes = chunk.embeddings, enumerate(chunk.keys, first), False
                embeddings |= {row: given[at] for row, at in enumerate(span, first) if at in given}
                frames |= {row: key.codes for row, key in keys if isinstance(key, Frame)}
                for length, slot in chunk.snapshots.items():
                    snapshots[first + length - chunk.start] = self._carried(slot)
            ids += *map(token_of, chunk.keys), *chunk.drafts
            positions += span
            sequences += [sequence] * count
            wanted += range(first + count - chunk.wanted - drafts, first + count)
            tables[sequence, : len(chunk.pages)] = chunk.pages
            carried.append(self._carried(chunk.slot))
            earlier.append(chunk.earlier)
        placement = Placement(np.array(positions, np.int32), np.array(sequences, np.int32), tables)
        return Batch(
            ids=np.array(ids, np.int32),
            placement=placement,
            pages=self._pool.array,
            wanted=np.array(wanted, np.int32),
            embeddings=embeddings,
            frames=frames,
            carried=carried,
            snapshots=snapshots,
            earlier=earlier,
            hidden=dict(self._hidden_before(plan)) if self._hidden else {},
            drafts=drafts,
            decodes=decodes,
        )
