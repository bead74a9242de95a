"""Runs a step's plan through the model, as one ragged batch. It knows no request or sequence."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np

from woodstar.kv.keys import token_of
from woodstar.kv.pool import PagePool
from woodstar.pager.pager import Pager
from woodstar.runtime.audio.frames import Frame
from woodstar.runtime.backends.base import Array, Floats, Placement
from woodstar.runtime.memory.plan import MOST_BATCH
from woodstar.runtime.models import Batch, Model
from woodstar.runtime.models.batch import unheeding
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
        self._latest: tuple[StepPlan, Batch] | None = None
        self._spans: tuple[Span, ...] = ()  # of the latest plan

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

        model, pager, recordings = self._model, self._pager, self._model.recordings
        try:
            batch = self._prepare(plan)
            if self._preference:
                # A prompt's chunk reads nearly every expert, so streams beside it lose none.
                self._preference.begin_step(active=batch.decodes and not pager.fits)
            pager.begin_step(self._spans)
            try:
                batch.between_layers, batch.bell = between_layers, bell
                logits = model.forward(batch)
            except BaseException:
                pager.end_step(finished=False)
                raise
            finally:
                batch.between_layers = unheeding  # A batch that is kept must not keep the caller.
            pager.end_step()
        except _GivenUp:
            return StepOutput.nothing(plan)
        except Exception as error:
            return StepOutput.nothing(plan, error)
        if batch.hidden:
            self._keep_hidden(plan, batch)
        accepted, split, row = [], [], 0
        for chunk in plan:
            accepted.append(len(chunk.keys))
            split.append(logits[row : (row := row + chunk.wanted + batch.drafts)])
        rerouted = self._report_reroutes(plan, self._preference) if self._preference else ()
        accept, recorded = partial(model.accept, batch), model.recordings > recordings
        return StepOutput(accepted, split, None, accept, recorded, rerouted)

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
            batch.step_on(0, tokens[-1], chunk.start + len(tokens), chunk.earlier)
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

    def _prepare(self, plan: StepPlan) -> Batch:
        """A plan that is run again keeps its batch."""
        if self._latest and self._latest[0] is plan:
            batch = self._latest[1]
            for row, chunk in enumerate(plan):
                batch.step_on(row, chunk.keys[0], chunk.start, chunk.earlier)
            if self._hidden:
                batch.hidden = dict(self._hidden_before(plan))
            return batch
        batch = self._batch(plan)
        self._latest = (plan, batch) if batch.decodes else None
        self._spans = tuple(Span(c.request, c.phase, len(c.keys) + batch.drafts) for c in plan)
        return batch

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
