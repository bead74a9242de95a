"""The backend's operations in plain PyTorch, written to be read.

All arithmetic is float32 at either precision; `fast` only narrows the stored rows. Weights stay in
their checkpoint's format and are widened a few rows at a time, so memory follows the plan. Unlike
the kernels, it does not promise the same bits at every batch size.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import chain
from math import inf
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from woodstar.kv.layout import Carried, Plane, StateLayout
from woodstar.runtime.backends.base import (
    SWIGLU,
    ExpertShape,
    Floats,
    Gate,
    Ints,
    Norm,
    Placement,
    Precision,
    Router,
    Routes,
    Stored,
    T,
    Tape,
    Waves,
)
from woodstar.runtime.backends.torch.device import on_host
from woodstar.runtime.backends.torch.formats import Packed, expert_matrices
from woodstar.runtime.backends.torch.pages import TorchKvView
from woodstar.runtime.backends.torch.sizes import WORKING_FLOATS

SUM_UNITS = 2.0**30  # Experts' outputs are rounded to this grid, as in the CPU's kernels.
_ATTENDING_ROWS = 64  # at a time, so that little is computed above the causal diagonal
_SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


@dataclass(frozen=True)
class Matrix:
    parts: tuple[Packed, ...]
    bias: Tensor | None
    exact: bool = False


def _best(scores: Tensor, count: int) -> Tensor:
    """The indices of each row's highest scores, with ties going to the lowest index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


def rank_positions(scores: Tensor, out: Tensor) -> None:
    """Each row's best visible positions in ascending order, then -1 up to the scores' width."""
    places, last = _best(scores, out.shape[1]), scores.shape[1]
    places = places.masked_fill(scores.gather(1, places) == -inf, last).sort().values
    out[:, : places.shape[1]] = places.masked_fill(places == last, -1)


def packed(stored: Stored, place: Callable[[NDArray[np.uint8]], Tensor]) -> Packed:
    scales = None if stored.scales is None else place(stored.scales)
    return Packed(stored.format, stored.shape, place(stored.data), scales, stored.factor)


def _soften(x: Tensor, limit: float) -> Tensor:
    return limit * torch.tanh(x / limit) if limit else x


class TorchBackend:
    new_tape: Callable[[], Tape] | None = None
    records_tables = False

    def __init__(self, precision: Precision, device: str = "cpu", threads: int = 0) -> None:
        """It computes from weights where they lie. `DeviceBackend` puts them on a `device`."""
        if threads:
            torch.set_num_threads(threads)
        self.precision, self.device = precision, device
        self._working = WORKING_FLOATS[device]

    @property
    def arithmetic(self) -> str:
        return f"torch {torch.__version__} {self.device} {self.precision}"

    def close(self) -> None:
        """It holds nothing."""

    def extension(self, name: str) -> Any:
        return import_module(f"{__package__}.extensions.{name}").Operations(self)

    def begin_step(
        self, pages: NDArray[Any], placement: Placement, carried: Sequence[Mapping[Carried, Floats]]
    ) -> None:
        """It computes on state where it lies."""

    def copy_state(self, source: Floats, target: Floats) -> None:
        target[:] = source

    def array(self, values: NDArray[Any]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def numpy(self, x: Tensor) -> Floats:
        return x.cpu().numpy()

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.device)

    def clear(self, x: Tensor) -> None:
        x.zero_()

    def copy(self, source: Tensor | Floats, target: Tensor) -> None:
        target.copy_(torch.as_tensor(source))

    def derive(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    def dequantise(self, stored: Stored) -> Floats:
        values = np.empty(stored.shape, np.float32)
        for rows, piece in packed(stored, on_host).pieces(WORKING_FLOATS["cpu"]):
            values.reshape(-1, stored.shape[-1])[rows] = piece.numpy()
        return values

    def look_up(self, table: Stored, rows: Ints) -> Tensor:
        count, width = table.shape
        data = table.data.reshape(count, -1)[rows].ravel()
        scales = None if table.scales is None else table.scales.reshape(count, -1)[rows].ravel()
        chosen = replace(table, shape=(len(rows), width), data=data, scales=scales)
        return self.array(self.dequantise(chosen))

    def matrix(self, *parts: Stored, bias: Tensor | None = None, exact: bool = False) -> Matrix:
        return Matrix(tuple(packed(part, on_host) for part in parts), bias, exact)

    def _multiply(self, x: Tensor, weights: Packed) -> Tensor:
        product = self.empty(len(x), weights.shape[0])
        for outputs, values in weights.pieces(self._working):
            product[:, outputs] = x @ values.T
        return product

    def norm(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        if norm.bias is None:
            y = functional.rms_norm(x, [x.shape[-1]], norm.weight, norm.eps)
        else:
            y = functional.layer_norm(x, [x.shape[-1]], norm.weight, norm.bias, norm.eps)
        return y if out is None else out.copy_(y)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        add_to: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        if norm is not None:
            x = self.norm(x, norm)
        products = [self._multiply(x, part) for part in matrix.parts]
        y = torch.cat(products, dim=1) if len(products) > 1 else products[0]
        if matrix.bias is not None:
            y += matrix.bias
        y *= scale
        return y if add_to is None else add_to.add_(y)

    def linear_heads(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        (weights,) = matrix.parts
        heads, outputs, _ = weights.shape
        for head in range(heads):
            own = weights.rows(head * outputs, (head + 1) * outputs)
            out[:, head] = self._multiply(x[:, head], own)

    def swiglu(self, gate_up: Tensor, gate: Gate = SWIGLU, *, interleaved: bool = False) -> Tensor:
        if interleaved:
            gate_up = torch.cat((gate_up[:, 0::2], gate_up[:, 1::2]), dim=-1)
        g, u = gate_up.clamp(max=gate.limit).chunk(2, dim=-1)
        u = _soften(u.clamp(min=-gate.limit), gate.soft_up_limit)
        slope = gate.alpha + gate.cubic * g * g if gate.cubic else gate.alpha
        return _soften(g, gate.soft_gate_limit) * torch.sigmoid(slope * g) * (u + gate.offset)

    def rope(
        self, x: Tensor, turns: Tensor, *, interleaved: bool, out: Tensor | None = None
    ) -> None:
        cos, sin = turns[:, None].chunk(2, dim=-1)
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        (x if out is None else out).copy_(torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1))

    def cache(self, layout: StateLayout, pages: NDArray[Any], placement: Placement) -> TorchKvView:
        return TorchKvView(layout, torch.from_numpy(pages), placement, self.device)

    def store(self, cache: TorchKvView, plane: Plane, x: Tensor) -> None:
        cache.store(plane, x)

    def attend(
        self,
        cache: TorchKvView,
        queries: Tensor,
        keys: Plane,
        values: Plane,
        *,
        scale: float,
        value_width: int,
        selected: Tensor | None = None,
        window: int = 0,
        distance_bias: Tensor | None = None,
        sinks: Tensor | None = None,
        log_totals: Tensor | None = None,
        out: Tensor | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        count, heads, _ = queries.shape
        mixed = add_to
        if mixed is None:
            mixed = self.zeros(count, heads, value_width) if out is None else out.zero_()
        totals = self.empty(count, heads) if log_totals is None else log_totals
        if add_to is None:
            totals[:] = -inf if sinks is None else sinks
        # The softmax goes on from block to block, so memory does not grow with the context.
        runs = cache.runs(keys, _ATTENDING_ROWS, window)
        for rows, indices in self._in_blocks(runs, heads, keys):
            distances = cache.distances(keys, rows, indices)
            visible = (distances >= 0) & (distances < (window or inf))
            if selected is not None:  # the padding, and other blocks' rows, mark spare end columns
                marks = (selected[rows].long() - indices.start + 1).clamp(0, len(indices) + 1)
                chosen = visible.new_zeros(len(visible), len(indices) + 2).scatter_(1, marks, True)
                visible &= chosen[:, 1:-1]
            grouped = torch.unflatten(queries[rows], 1, (keys.heads, -1))
            stored = cache.history(keys, rows, indices)
            scores = torch.einsum("rghw,pgw->rghp", grouped, stored).flatten(1, 2) * scale
            if distance_bias is not None:
                reach = distances.clamp(0, distance_bias.shape[2])[:, None].expand_as(scores)
                scores += functional.pad(distance_bias[rows], (0, 1)).gather(2, reach)
            scores = torch.cat(
                [totals[rows, :, None], scores.where(visible[:, None], -inf)], dim=-1
            )
            totals[rows], shares = scores.logsumexp(dim=-1), scores.softmax(dim=-1).nan_to_num()
            grouped = torch.unflatten(shares[..., 1:], 1, (keys.heads, -1))
            stored = stored if values == keys else cache.history(values, rows, indices)
            added = torch.einsum("rghp,pgw->rghw", grouped, stored[..., :value_width])
            mixed[rows] = mixed[rows] * shares[..., :1] + added.flatten(1, 2)
        return mixed

    def _in_blocks(
        self, runs: Iterable[tuple[slice, range]], heads: int, keys: Plane
    ) -> Iterator[tuple[slice, range]]:
        """Cut each run's reach, so that neither its scores nor its keys pass the working size."""
        for rows, indices in runs:
            floats = max((rows.stop - rows.start) * heads, keys.heads * keys.width)
            size = max(self._working // floats, 1)
            for start in range(0, len(indices), size):
                yield rows, indices[start : start + size]

    def select(
        self, cache: TorchKvView, queries: Tensor, weights: Tensor, keys: Plane, top_k: int
    ) -> Tensor:
        selected = queries.new_full((len(queries), top_k), -1, dtype=torch.int32)
        for rows, scores in self.index_scores(cache, queries, weights, keys):
            rank_positions(scores, selected[rows])
        return selected

    def index_scores(
        self, cache: TorchKvView, queries: Tensor, weights: Tensor, keys: Plane
    ) -> Iterator[tuple[slice, Tensor]]:
        """Some rows, and their scores of the keys in their reach: -inf where one is not visible."""
        most = max(self._working // (int(cache.placement.positions.max()) + 1), 1)
        for rows, indices in cache.runs(keys, min(most, _ATTENDING_ROWS)):
            scores = self.empty(rows.stop - rows.start, len(indices))
            for _, block in self._in_blocks([(rows, indices)], queries.shape[1], keys):
                matches = torch.relu(queries[rows] @ cache.history(keys, rows, block)[:, 0].T)
                scores[:, block.start : block.stop] = (weights[rows, None] @ matches)[:, 0]
            if indices:
                yield rows, scores.where(cache.distances(keys, rows, indices) >= 0, -inf)

    def route(self, x: Tensor, router: Router, given: Ints | None = None) -> Routes:
        scores = _SCORINGS[router.scoring](self.linear(x, router.matrix))
        merit = scores if router.bias is None else scores + router.bias
        grouped = torch.unflatten(merit, 1, (router.groups, -1))
        group_merit = grouped.topk(router.group_score_terms).values.sum(dim=-1)
        barred = torch.ones_like(group_merit, dtype=torch.bool)
        barred.scatter_(1, _best(group_merit, router.top_groups), False)
        experts = _best(grouped.masked_fill(barred[..., None], -inf).flatten(1), router.top_k)
        if given is not None:
            experts = self.array(given).long()
        weights = scores.gather(1, experts)
        if router.normalise:
            weights /= weights.sum(dim=-1, keepdim=True) + 1e-20
        return Routes(experts.int().contiguous().cpu().numpy(), weights * router.scale)

    def expect_experts(self, shape: ExpertShape, waves: Waves) -> None:
        """PyTorch cannot prefetch."""

    def expert_sums(self, x: Tensor, routes: Routes, shape: ExpertShape, waves: Waves) -> Tensor:
        # Sorted by expert and sent once, so that no expert makes the host wait for the device.
        chosen, top_k = routes.experts.ravel(), routes.experts.shape[1]
        order = chosen.argsort(kind="stable")
        chosen, places = chosen[order], self.array(order)
        most = max(self._working // max(shape.inner, shape.hidden), 1)
        total = self.zero_sums(x)
        for resident in chain.from_iterable(waves):
            buffers = [b if isinstance(b, Tensor) else on_host(b) for b in resident.buffers]
            gate_up, down = expert_matrices(shape, resident.expert, buffers)
            biases = shape.gate_up_bias, shape.down_bias
            first_bias, last_bias = (b if b is None else b[resident.expert] for b in biases)
            start, stop = chosen.searchsorted([resident.expert, resident.expert + 1]).tolist()
            for some in torch.split(places[start:stop], most):
                rows, ranks = some // top_k, some % top_k
                both = self.linear(x[rows], Matrix(gate_up, first_bias))
                gated = self.swiglu(both, shape.gate, interleaved=shape.interleaved)
                y = self.linear(gated, Matrix((down,), last_bias))
                shares = routes.weights[rows, ranks, None].to(total.dtype) * SUM_UNITS
                total.index_add_(0, rows, (y * shares).round_())
        return total

    def zero_sums(self, x: Tensor) -> Tensor:
        """Whole numbers of units, which float64 adds exactly. MPS has only float32."""
        dtype = torch.float32 if self.device == "mps" else torch.float64
        return torch.zeros(x.shape, dtype=dtype, device=self.device)

    def add_sums(self, sums: Tensor, scale: float, add_to: Tensor) -> None:
        add_to += sums.mul_(scale / SUM_UNITS)
