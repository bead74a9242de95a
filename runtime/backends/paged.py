"""`Experts` that the pager brings into RAM, and a backend computes from where they land."""

from collections.abc import Collection, Iterator, Sequence

from woodstar.pager.pager import Pager
from woodstar.runtime.backends.base import (
    Array,
    Backend,
    ExpertShape,
    Ints,
    Pending,
    ResidentExpert,
    Routes,
)


class PagedExperts:
    def __init__(self, backend: Backend, pager: Pager) -> None:
        self._backend, self._pager = backend, pager
        self.wants_lookahead = pager.wants_lookahead

    def start(self, shape: ExpertShape, x: Array, routes: Routes, rows: Ints | None) -> Pending:
        self._backend.host(self._fetch, shape.layer, routes.experts, rows, routes.elsewhere)
        return Pending(self._backend.expert_sums, x, routes, shape, self)

    def lookahead(self, layer: int, predicted: Ints) -> None:
        self._backend.host(self._pager.lookahead, layer, predicted)

    def __iter__(self) -> Iterator[Sequence[ResidentExpert]]:
        """The waves of the layer that was started last."""
        return self._waves

    def _fetch(self, layer: int, routes: Ints, rows: Ints | None, above: Collection[int]) -> None:
        self._waves = self._pager.fetch(layer, routes, rows, above)
