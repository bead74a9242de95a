"""A loaded model: the one loop that every family runs."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from woodstar.kv.layout import Plane, StateLayout
from woodstar.pager.dense import Ring
from woodstar.runtime.backends.base import (
    Array,
    Backend,
    Experts,
    Floats,
    Ints,
    Placement,
    Precision,
)
from woodstar.runtime.models.batch import Batch, check_ids
from woodstar.runtime.models.compiled import CompiledSteps, Function, Replay
from woodstar.runtime.models.decoder import Decoder
from woodstar.runtime.models.heads import Head
from woodstar.runtime.models.journal import Journal
from woodstar.runtime.models.predicting import Predicting
from woodstar.runtime.models.preference import Preference
from woodstar.runtime.models.step import Step, Tile


def state_layout(decoder: Decoder, head: Head | None, precision: Precision) -> StateLayout:
    layout = decoder.state_layout(precision)
    return head.state_layout(layout) if head else layout


class Model:
    """It holds no sequence's state: that is all in the batch."""

    def __init__(
        self,
        decoder: Decoder,
        backend: Backend,
        experts: Experts,
        ring: Ring | None,
        head: Head | None = None,
    ) -> None:
        self._decoder, self._backend, self._experts, self._ring = decoder, backend, experts, ring
        self.layout = state_layout(decoder, head, backend.precision)
        self._head = head and Predicting(head, decoder, backend, experts, self.layout)
        self._compiled = CompiledSteps(backend.new_tape) if backend.new_tape else None
        self._journal, self._looked_ahead = Journal(backend), False

    @property
    def recordings(self) -> int:
        """How many steps have been recorded so far."""
        return self._compiled.recordings if self._compiled else 0

    def prefer(self, preference: Preference) -> None:
        """Have every router choose through it. Call this before the first step."""
        for mixture in self._decoder.mixtures:
            mixture.preference = preference

    def forward(self, batch: Batch) -> Floats:
        """Store the state of every row, and return logits [wanted rows, vocabulary].

        If it raises, the batch's positions hold nothing of use; earlier positions are untouched.
        If the batch `decodes`, the logits last only until the next call of this or of `predict`.
        """
        backend, compiled, head = self._backend, self._compiled, self._head
        self._begin(batch)
        looks_ahead, earlier = self._experts.wants_lookahead(), head.earlier(batch) if head else []
        self._looked_ahead = looks_ahead
        if not (compiled and compiled.suits(batch)):
            logits, x = self._run(batch, earlier, looks_ahead)
        elif backend.records_tables:
            logits, x = compiled.run(self._run, batch, earlier, looks_ahead)
            logits = logits if batch.decodes else logits.copy()
        else:
            layers = partial(compiled.run, self._run_layers)
            logits, x = self._run(batch, earlier, looks_ahead, layers)
        if head:
            head.keep(batch, x)
        return backend.numpy(logits) if len(logits) else np.empty(logits.shape, np.float32)

    def replay(self, batch: Batch) -> Replay | None:
        """Of a batch that has just run, if it only decodes and its tape holds all of `forward`."""
        is_whole = self._backend.records_tables and not self._head
        if not (self._compiled and is_whole and batch.decodes and not batch.drafts):
            return None
        wants, looked_ahead = self._experts.wants_lookahead, self._looked_ahead
        suited = self._compiled.suits(batch)
        return self._compiled.replay(lambda: wants() == looked_ahead) if suited else None

    def predict(self, batch: Batch, *, own: bool, shortlist: bool) -> Floats:
        """The head's logits for the token after a batch of one row. See `Predicting.predict`."""
        assert self._head
        self._begin(batch)
        return self._head.predict(batch, own=own, shortlist=shortlist)

    def accept(self, batch: Batch, sequence: int, drafts: int) -> None:
        """After `forward`, take that many of a sequence's drafted rows into its carried state."""
        if drafts and self.layout.carried:
            rows = next(rows for rows, own in batch.placement.runs() if own == sequence)
            accepted = slice(first := rows.stop - batch.drafts, first + drafts)
            self._journal.accept(batch.carried[sequence], accepted, batch.placement.positions)

    def _begin(self, batch: Batch) -> None:
        batch.check(self.layout, self._decoder.hidden)
        self._backend.begin_step(batch.pages, batch.placement, batch.carried)

    def _run(
        self,
        batch: Batch,
        earlier: Sequence[Array],
        looks_ahead: bool,
        layers: Function | None = None,
    ) -> list[Array]:
        """Returns the logits and the last residual. `earlier` is for a head."""
        decoder, backend, inputs = self._decoder, self._backend, self._inputs(batch)
        if self._head:
            tokens = backend.empty(len(batch.ids), decoder.hidden)
            backend.copy(inputs[0][:, : decoder.hidden], tokens)
        (x,) = (layers or self._run_layers)(batch, inputs, looks_ahead)
        del inputs  # which hold every row of a long step
        if self._head:
            self._head.follow(batch, tokens, x, earlier)
        if not len(batch.wanted):
            return [backend.empty(0, decoder.vocabulary), x]
        return [decoder.logits(backend, x if len(x) == len(batch.wanted) else x[batch.wanted]), x]

    def _inputs(self, batch: Batch) -> list[Array]:
        """The first residual, and the values from each n-gram table. All are read together."""
        decoder, backend, ngrams = self._decoder, self._backend, self._decoder.ngrams
        asked = ngrams.ask(backend, batch) if ngrams else []
        x = decoder.embed(backend, batch.ids, batch.embeddings)
        if decoder.audio:
            decoder.audio.embed(backend, batch.frames, x)
        return [x, *ngrams.look_up(backend, batch, asked)] if ngrams else [x]

    def _run_layers(self, batch: Batch, inputs: Sequence[Array], looks_ahead: bool) -> list[Array]:
        """Returns the residual stream of the wanted rows, or of all rows if a head needs them."""
        blocks, (x, *looked_up) = self._decoder.blocks, inputs
        parts = self._backend, self._experts, self.layout
        step = Step(*parts, batch, x, looks_ahead, self._journal, looked_up)
        drops = step.has_unwanted and not self._head
        for layer, block in enumerate(blocks):
            batch.between_layers(layer)
            if self._ring:
                self._ring.turn_to(layer)
            if block is blocks[-1] and block.drops_unwanted and drops:
                block.finish(step)
            else:
                block(step)
        if self._ring:
            self._ring.turn_to(len(blocks))
        if drops and step.has_unwanted:
            step.keep_wanted()
        return [step.x]

    def first_rows(self, ids: Ints, positions: Ints) -> dict[Plane, Floats]:
        """What layer 0 stores for a few ids at these positions: [rows, heads, width], unrounded.

        They depend on nothing else, so they test saved state against the weights with no expert.
        """
        if ids.ndim != 1 or ids.shape != positions.shape or not ids.size:
            raise ValueError("each of one or more ids needs a position")
        decoder, backend, ids = self._decoder, self._backend, ids.astype(np.int32)
        check_ids(ids, decoder.vocabulary)
        placement = Placement(positions, np.zeros_like(ids), np.empty((1, 0), np.int32))
        tile = Tile(backend, decoder.embed(backend, ids, {}), placement, slice(0, len(ids)))
        if self._ring:
            self._ring.turn_to(0)
        rows = decoder.blocks[0].attention.stored_rows(tile)
        return {plane: backend.numpy(values) for plane, values in rows.items()}
