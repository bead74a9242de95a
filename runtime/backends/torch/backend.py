"""The backend's operations in plain PyTorch, written to be read.

All arithmetic is float32 at either precision; `fast` only narrows the stored rows. Weights stay in
their checkpoint's format and are widened a few rows at a time, so memory follows the plan. Unlike
the kernels, it does not promise the same bits at every batch size.
"""

from collections.abc import Iterable, Iterator, Sequence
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
from woodstar.runtime.backends.base import (
    ExpertShape,
    Floats,
    Norm,
    Placement,
    Precision,
    ResidentExpert,
    Router,
    Routes,
    Stored,
)

_WORKING_FLOATS = 2**20  # the most weights or attention scores that are held at once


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

    def history(self, plane: Plane, rows: Tensor) -> Tensor:
        """All that the last of one sequence's rows can see: [positions, heads, width]."""
        length = int(self.positions[rows[-1]]) + 1
        table = self.page_tables[self.sequences[rows[0]], : -(-length // PAGE)]
        return self.plane(plane)[table].flatten(0, 1)[:length].float()

    def runs(self, heads: int) -> Iterator[tuple[Tensor, Tensor]]:
        """A few rows of one sequence at a time, and which positions [rows, positions] they see."""
        for sequence in set(self.sequences.tolist()):
            own = (self.sequences == sequence).nonzero()[:, 0]
            scores_a_row = heads * (int(self.positions[own[-1]]) + 1)
            for rows in torch.split(own, max(_WORKING_FLOATS // scores_a_row, 1)):
                positions = self.positions[rows]
                yield rows, torch.arange(int(positions[-1]) + 1) <= positions[:, None]


def _best(scores: Tensor, count: int) -> Tensor:
    """The indices of each row's highest scores, with ties going to the lowest index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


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
        rows = stored.data.reshape(prod(stored.shape[:-1]), -1)
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[stored.format])
        return np.array(values, np.float32).reshape(stored.shape)

    def matrix(self, *parts: Stored, bias: Tensor | None = None, exact: bool = False) -> Matrix:
        return Matrix(parts, bias)

    def _multiply(self, x: Tensor, stored: Stored) -> Tensor:
        outputs, inputs = stored.shape
        rows, step = stored.data.reshape(outputs, -1), max(_WORKING_FLOATS // inputs, 1)
        product = torch.empty(len(x), outputs)
        for start in range(0, outputs, step):
            some = rows[start : start + step]
            weights = self.dequantise(Stored(stored.format, (len(some), inputs), some.reshape(-1)))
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
        for head, data in enumerate(stored.data.reshape(stored.shape[0], -1)):
            out[:, head] = self._multiply(x[:, head], Stored(stored.format, stored.shape[1:], data))

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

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
    ) -> Tensor:
        mixed = torch.empty(*queries.shape[:2], value_width)
        for rows, visible in cache.runs(queries.shape[1]):
            if selected is not None:  # the padding, -1, marks a spare last column
                chosen = torch.zeros(len(rows), visible.shape[1] + 1, dtype=torch.bool)
                chosen[torch.arange(len(rows))[:, None], selected[rows]] = True
                visible &= chosen[:, :-1]
            grouped = torch.unflatten(queries[rows], 1, (keys.heads, -1))
            scores = torch.einsum("rghw,pgw->rghp", grouped, cache.history(keys, rows)) * scale
            shares = scores.masked_fill(~visible[:, None, None], -inf).softmax(dim=-1)
            stored = cache.history(values, rows)[..., :value_width]
            mixed[rows] = torch.einsum("rghp,pgw->rghw", shares, stored).flatten(1, 2)
        return mixed

    def select(
        self, cache: Cache, queries: Tensor, weights: Tensor, keys: Plane, top_k: int
    ) -> Tensor:
        selected = torch.full((len(queries), top_k), -1, dtype=torch.int32)
        for rows, visible in cache.runs(queries.shape[1]):
            matches = torch.relu(queries[rows] @ cache.history(keys, rows)[:, 0].T)
            scores = torch.einsum("rh,rhp->rp", weights[rows], matches)
            best = _best(scores.masked_fill(~visible, -inf), top_k).sort().values
            selected[rows, : best.shape[1]] = best.where(visible.gather(1, best), -1).int()
        return selected

    def route(self, x: Tensor, router: Router) -> Routes:
        logits = self.linear(x, router.matrix)
        scores = logits.softmax(dim=-1) if router.scoring == "softmax" else logits.sigmoid()
        merit = scores if router.bias is None else scores + router.bias
        grouped = torch.unflatten(merit, 1, (router.groups, -1))
        group_merit = grouped.topk(router.group_score_terms).values.sum(dim=-1)
        barred = torch.ones_like(group_merit, dtype=torch.bool)
        barred.scatter_(1, _best(group_merit, router.top_groups), False)
        experts = _best(grouped.masked_fill(barred[..., None], -inf).flatten(1), router.top_k)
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
                gate, up, down = map(Stored, shape.formats, shapes, resident.buffers)
                routed = (chosen == resident.expert).nonzero()
                for some in torch.split(routed, max(_WORKING_FLOATS // max(shapes[0]), 1)):
                    rows, ranks = some.T
                    inner = self.swiglu(self.linear(x[rows], self.matrix(gate, up)))
                    total[rows] += self._multiply(inner, down) * routes.weights[rows, ranks, None]
        add_to += total.mul_(scale)
