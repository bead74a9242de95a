"""Runs a prediction head: after each step to keep its rows, and between steps for drafts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from woodstar.kv.layout import StateLayout
from woodstar.runtime.backends.base import Array, Backend, Experts, Floats
from woodstar.runtime.models.batch import Batch
from woodstar.runtime.models.compiled import CompiledSteps
from woodstar.runtime.models.decoder import Decoder
from woodstar.runtime.models.heads import Head
from woodstar.runtime.models.step import Step


class Predicting:
    def __init__(
        self, head: Head, decoder: Decoder, backend: Backend, experts: Experts, layout: StateLayout
    ) -> None:
        self._head, self._decoder, self._backend = head, decoder, backend
        self._experts, self._layout, self._unknown = experts, layout, backend.zeros(1, head.width)
        new_tape = backend.records_tables and backend.new_tape
        self._compiled = CompiledSteps(new_tape) if new_tape else None

    def earlier(self, batch: Batch) -> list[Array]:
        """For each sequence, the last residual before its rows."""
        sequences = range(len(batch.placement.page_tables))
        return [batch.hidden.get(sequence, self._unknown) for sequence in sequences]

    def follow(self, batch: Batch, tokens: Array, x: Array, earlier: Sequence[Array]) -> None:
        """Store the head's rows for a step whose embeddings and last residual are these."""
        backend, before = self._backend, self._backend.empty(*x.shape)
        for rows, sequence in batch.placement.runs():
            backend.copy(earlier[sequence], before[rows][:1])
            backend.copy(x[rows][:-1], before[rows][1:])
        for tile in self._step(batch, before).tiles:
            self._head.join(backend, tokens[tile.rows], tile.x)
            self._head.store(tile)

    def keep(self, batch: Batch, x: Array) -> None:
        """Renew `batch.hidden` from a step's last residual."""
        for rows, sequence in batch.placement.runs():
            batch.hidden[sequence] = self._backend.empty(1 + batch.drafts, x.shape[1])
            self._backend.copy(x[rows.stop - 1 - batch.drafts : rows.stop], batch.hidden[sequence])

    def predict(self, batch: Batch, *, own: bool, shortlist: bool) -> Floats:
        """The logits after a batch of one row. Its hidden state becomes the head's `own`.

        Both last only until the model's next step, or the next call.
        """
        run = partial(self._compiled.run, self._run) if self._compiled else self._run
        logits, batch.hidden[0] = run(batch, self.earlier(batch), own, shortlist)
        return self._backend.numpy(logits)[0]  # type: ignore[no-any-return]

    def _run(
        self, batch: Batch, earlier: Sequence[Array], own: bool, shortlist: bool
    ) -> list[Array]:
        backend, head = self._backend, self._head
        tokens = self._decoder.embed(backend, batch.ids, {})[:, : self._decoder.hidden]
        backend.copy(earlier[0], x := backend.empty(1, head.width))
        head.join(backend, tokens, x, own=own)
        head.block(self._step(batch, x))
        return [head.logits(backend, x, shortlist=shortlist), x]

    def _step(self, batch: Batch, x: Array) -> Step:
        batch = replace(batch, snapshots={}, drafts=0)
        return Step(self._backend, self._experts, self._layout, batch, x, False, None)
