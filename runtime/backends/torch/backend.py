"""The backend's operations in plain PyTorch, written to be read.

All arithmetic is float32 at either precision; `fast` only narrows the stored rows. Weights stay in
their checkpoint's format and are widened a few rows at a time, so memory follows the plan. Unlike
the kernels, it does not promise the same bits at every batch size.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from math import inf, prod
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from woodstar.kv.layout import PAGE, Plane, StateLayout
from woodstar.pager.tensors import SCALES
from woodstar.runtime.backends.base import (
    SWIGLU,
    ExpertShape,
    Floats,
    Gate,
    Ints,
    Norm,
    Placement,
    Precision,
    ResidentExpert,
    Router,
    Routes,
    Stored,
)
from woodstar.runtime.backends.scaled import dequantise_scaled

_WORKING_FLOATS = 2**20  # the most weights or attention scores that are held at once
_SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


@dataclass(frozen=True)
class Matrix:
    parts: tuple[Stored, ...]
    bias: Tensor | None


@dataclass(frozen=True)
class Cache:
    layout: StateLayout
    pages: Tensor
    positions: Tensor
    sequences: Tensor
    page_tables: Tensor

    def plane(self, plane: Plane) -> Tensor:
        """A view [pages, PAGE, heads, width]."""
        start = self.layout.offsets[plane]
        columns = self.pages[:, start : start + plane.heads * PAGE * plane.width]
        return columns.view(-1, plane.heads, PAGE, plane.width).transpose(1, 2)

    def history(self, plane: Plane, rows: Tensor, indices: Tensor) -> Tensor:
        """Some of the stored rows of one sequence: [indices, heads, width]."""
        positions = (indices + 1) * plane.every - 1
        pages = self.page_tables[self.sequences[rows[0]], positions // PAGE]
        return self.plane(plane)[pages, positions % PAGE].float()

    def runs(self, plane: Plane, heads: int, window: int = 0) -> Iterator[tuple[Tensor, ...]]:
        """A few rows of one sequence, the stored rows in their reach, and the distances back."""
        latest = (self.positions + 1) // plane.every - 1
        for sequence in set(self.sequences.tolist()):
            own = (self.sequences == sequence).nonzero()[:, 0]
            scores_a_row = heads * (int(latest[own[-1]]) + 2)
            for rows in torch.split(own, max(_WORKING_FLOATS // scores_a_row, 1)):
                start = max(int(latest[rows[0]]) + 1 - window, 0) if window else 0
                indices = torch.arange(start, int(latest[rows[-1]]) + 1)
                yield rows, indices, latest[rows, None] - indices


def _best(scores: Tensor, count: int) -> Tensor:
    """The indices of each row's highest scores, with ties going to the lowest index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _some_rows(stored: Stored, start: int, stop: int) -> Stored:
    rows, scales = prod(stored.shape[:-1]), stored.scales
    if scales is not None:
        block = SCALES[stored.format][1]
        scales = scales.reshape(-(-rows // block), -1)[start // block : -(-stop // block)].ravel()
    data = stored.data.reshape(rows, -1)[start:stop].ravel()
    return Stored(stored.format, (stop - start, stored.shape[-1]), data, scales)


def _soften(x: Tensor, limit: float) -> Tensor:
    return limit * torch.tanh(x / limit) if limit else x


class TorchBackend:
    def __init__(self, precision: Precision) -> None:
        self.precision = precision

    @property
    def arithmetic(self) -> str:
        return f"torch {torch.__version__} cpu {self.precision}"

    def close(self) -> None:
        """It holds nothing to release."""

    def extension(self, name: str) -> Any:
        return import_module(f"{__package__}.extensions.{name}").Operations(self)

    def array(self, values: Floats) -> Tensor:
        return torch.tensor(values)

    def numpy(self, x: Tensor) -> Floats:
        return x.numpy()

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape)

    def dequantise(self, stored: Stored) -> Floats:
        if stored.scales is not None:
            return dequantise_scaled(stored)
        rows = stored.data.reshape(prod(stored.shape[:-1]), -1)
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[stored.format])
        return np.array(values, np.float32).reshape(stored.shape)

    def matrix(self, *parts: Stored, bias: Tensor | None = None, exact: bool = False) -> Matrix:
        return Matrix(parts, bias)

    def _multiply(self, x: Tensor, stored: Stored) -> Tensor:
        outputs, inputs = stored.shape
        step = max(_WORKING_FLOATS // inputs // 128, 1) * 128  # whole blocks of scales
        product = torch.empty(len(x), outputs)
        for start in range(0, outputs, step):
            weights = self.dequantise(_some_rows(stored, start, min(start + step, outputs)))
            product[:, start : start + step] = x @ torch.from_numpy(weights).T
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
        (stored,) = matrix.parts
        heads, outputs, _ = stored.shape
        for head in range(heads):
            own = _some_rows(stored, head * outputs, (head + 1) * outputs)
            out[:, head] = self._multiply(x[:, head], own)

    def swiglu(self, gate_up: Tensor, gate: Gate = SWIGLU) -> Tensor:
        g, u = gate_up.clamp(max=gate.limit).chunk(2, dim=-1)
        u = _soften(u.clamp(min=-gate.limit), gate.soft_up_limit)
        return _soften(g, gate.soft_gate_limit) * torch.sigmoid(gate.alpha * g) * (u + gate.offset)

    def rope(
        self, x: Tensor, turns: Tensor, *, interleaved: bool, out: Tensor | None = None
    ) -> None:
        cos, sin = turns[:, None].chunk(2, dim=-1)
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        (x if out is None else out).copy_(torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1))

    def cache(self, layout: StateLayout, pages: NDArray[Any], placement: Placement) -> Cache:
        indices = (placement.positions, placement.sequences, placement.page_tables)
        return Cache(layout, torch.from_numpy(pages), *(torch.tensor(i).long() for i in indices))

    def store(self, cache: Cache, plane: Plane, x: Tensor) -> None:
        pages = cache.page_tables[cache.sequences, cache.positions // PAGE]
        cache.plane(plane)[pages, cache.positions % PAGE] = x.to(cache.pages.dtype)

    def attend(
        self,
        cache: Cache,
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
        add_to: Tensor | None = None,
    ) -> Tensor:
        count, heads, _ = queries.shape
        mixed = torch.zeros(count, heads, value_width) if add_to is None else add_to
        totals = torch.empty(count, heads) if log_totals is None else log_totals
        if add_to is None:
            totals[:] = -inf if sinks is None else sinks
        for rows, indices, distances in cache.runs(keys, heads, window):
            if not len(indices):
                continue
            visible = (distances >= 0) & (distances < (window or inf))
            if selected is not None:  # the padding, -1, marks a spare last column
                chosen = torch.zeros(len(rows), len(indices) + 1, dtype=torch.bool)
                chosen[torch.arange(len(rows))[:, None], selected[rows]] = True
                visible &= chosen[:, :-1]
            grouped = torch.unflatten(queries[rows], 1, (keys.heads, -1))
            scores = torch.einsum("rghw,pgw->rghp", grouped, cache.history(keys, rows, indices))
            scores = scores.flatten(1, 2) * scale
            if distance_bias is not None:
                reach = distances.clamp(0, distance_bias.shape[2])[:, None].expand_as(scores)
                scores += functional.pad(distance_bias[rows], (0, 1)).gather(2, reach)
            scores = torch.cat(
                [totals[rows, :, None], scores.where(visible[:, None], -inf)], dim=-1
            )
            totals[rows], shares = scores.logsumexp(dim=-1), scores.softmax(dim=-1).nan_to_num()
            grouped = torch.unflatten(shares[..., 1:], 1, (keys.heads, -1))
            stored = cache.history(values, rows, indices)[..., :value_width]
            added = torch.einsum("rghp,pgw->rghw", grouped, stored).flatten(1, 2)
            mixed[rows] = mixed[rows] * shares[..., :1] + added
        return mixed

    def select(
        self, cache: Cache, queries: Tensor, weights: Tensor, keys: Plane, top_k: int
    ) -> Tensor:
        selected = torch.full((len(queries), top_k), -1, dtype=torch.int32)
        for rows, indices, distances in cache.runs(keys, queries.shape[1]):
            matches = torch.relu(queries[rows] @ cache.history(keys, rows, indices)[:, 0].T)
            scores, visible = torch.einsum("rh,rhp->rp", weights[rows], matches), distances >= 0
            best = _best(scores.where(visible, -inf), top_k).sort().values
            selected[rows, : best.shape[1]] = best.where(visible.gather(1, best), -1).int()
        return selected

    def route(self, x: Tensor, router: Router, given: Ints | None = None) -> Routes:
        scores = _SCORINGS[router.scoring](self.linear(x, router.matrix))
        merit = scores if router.bias is None else scores + router.bias
        grouped = torch.unflatten(merit, 1, (router.groups, -1))
        group_merit = grouped.topk(router.group_score_terms).values.sum(dim=-1)
        barred = torch.ones_like(group_merit, dtype=torch.bool)
        barred.scatter_(1, _best(group_merit, router.top_groups), False)
        experts = _best(grouped.masked_fill(barred[..., None], -inf).flatten(1), router.top_k)
        if given is not None:
            experts = torch.tensor(given).long()
        weights = scores.gather(1, experts)
        if router.normalise:
            weights /= weights.sum(dim=-1, keepdim=True) + 1e-20
        return Routes(experts.int().contiguous().numpy(), weights * router.scale)

    def experts(
        self,
        x: Tensor,
        routes: Routes,
        shape: ExpertShape,
        waves: Iterable[Sequence[ResidentExpert]],
        *,
        add_to: Tensor,
        scale: float = 1.0,
    ) -> None:
        shapes = [(shape.inner, shape.hidden)] * 2 + [(shape.hidden, shape.inner)]
        chosen = torch.from_numpy(routes.experts)
        # Added in float64, so that the order in which experts arrive all but never shows.
        total = torch.zeros(x.shape, dtype=torch.float64)
        for wave in waves:
            for resident in wave:
                buffers, scales = resident.buffers, resident.buffers[3:] or [None] * 3
                gate, up, down = map(Stored, shape.formats, shapes, buffers, scales)
                biases = shape.gate_up_bias, shape.down_bias
                first_bias, last_bias = (b if b is None else b[resident.expert] for b in biases)
                routed = (chosen == resident.expert).nonzero()
                for some in torch.split(routed, max(_WORKING_FLOATS // max(shapes[0]), 1)):
                    rows, ranks = some.T
                    both = self.linear(x[rows], self.matrix(gate, up, bias=first_bias))
                    if shape.interleaved:
                        both = torch.cat([both[:, 0::2], both[:, 1::2]], dim=1)
                    y = self.linear(
                        self.swiglu(both, shape.gate), self.matrix(down, bias=last_bias)
                    )
                    total.index_add_(0, rows, (y * routes.weights[rows, ranks, None]).double())
        add_to += total.mul_(scale)
