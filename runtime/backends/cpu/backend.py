"""The backend's operations on NumPy arrays. Each is one compiled call."""

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from woodstar.kv.layout import Plane, StateLayout
from woodstar.pager.waves import ExpertWaves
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
    selects_all,
)
from woodstar.runtime.backends.cpu.arena import Arena
from woodstar.runtime.backends.cpu.codegen.library import Library, Target, Unit
from woodstar.runtime.backends.cpu.codegen.rows import ROUTINES
from woodstar.runtime.backends.cpu.kernels import (
    attention,
    experts,
    indexer,
    matmul,
    pages,
    routing,
    rowwise,
)
from woodstar.runtime.backends.cpu.kernels.pages import CACHE
from woodstar.runtime.backends.cpu.kernels.thread_pool import ThreadPool
from woodstar.runtime.backends.cpu.kv_view import CpuKvView, Planes
from woodstar.runtime.backends.cpu.sizes import MAX_EXPERTS
from woodstar.runtime.backends.cpu.tape import CpuTape
from woodstar.runtime.backends.cpu.weights import CpuMatrix, Formats, gate_settings
from woodstar.traces import jit

_FLOAT, _INT = np.dtype(np.float32), np.dtype(np.int32)
_ABSENT, _NO_ROWS, _NO_HEADS = (np.empty((0,) * axes, _FLOAT) for axes in (1, 2, 3))
_EVERY_POSITION = np.empty((0, 0), np.int32)


class CpuBackend:
    records_tables = True

    def __init__(
        self,
        precision: Precision,
        threads: int,
        target: Target,
        libraries: Mapping[Unit, Library],
        arithmetic: str,
        load_extension: Callable[[str], ModuleType],
    ) -> None:
        self.precision, self.arithmetic = precision, arithmetic
        self._formats = Formats(target, libraries, exact=precision == "f32")
        rows = libraries[Unit()]
        self._page_loops = {
            "float16": (libraries[Unit("F16")]["multiply"], rows["mix_halves"]),
            "float32": (libraries[Unit("F32")]["multiply"], rows["mix_floats"]),
        }
        self._pool = ThreadPool(threads, {name: rows[name] for name in ROUTINES})
        self.leader = self._pool.leader
        self._extension = functools.cache(lambda name: load_extension(name).Operations(self))
        self.new_tape: Callable[[], Tape] | None = functools.partial(CpuTape, Arena())
        self._planes: dict[int, Planes] = {}  # by the id of the layout, which they keep
        self._expert = functools.cache(self._formats.expert)
        self._routers: dict[int, tuple[int, NDArray[Any], Router]] = {}  # by id, so each is kept

    def close(self) -> None:
        self._pool.close()

    def extension(self, name: str) -> Any:
        return self._extension(name)

    def begin_step(self, *state: object) -> None:
        """It computes on state where it lies."""

    def copy_state(self, source: Floats, target: Floats) -> None:
        target[:] = source

    def array(self, values: Floats) -> Floats:
        suits = values.dtype == _FLOAT and values.flags.carray  # contiguous, aligned and writable
        return values if suits else np.array(values, _FLOAT, order="C")

    def numpy(self, x: Floats) -> Floats:
        return x

    def empty(self, *shape: int) -> Floats:
        return jit.empty(shape, _FLOAT)

    def zeros(self, *shape: int) -> Floats:
        self.clear((x := self.empty(*shape)).reshape(1, -1))
        return x

    def clear(self, x: Floats) -> None:
        rowwise.clear_rows(x)

    def copy(self, source: Floats, target: Floats) -> None:
        rowwise.copy_rows(self.leader, source, target)

    def derive(self, function: Callable[..., T], *arguments: Any) -> T:
        tape: CpuTape | None = jit.recording.tape
        return tape.derive(function, arguments) if tape else function(*arguments)

    def dequantise(self, stored: Stored) -> Floats:
        return self._formats.dequantise(self.leader, stored)

    def look_up(self, table: Stored, rows: Ints) -> Floats:
        return self._formats.expand(self.leader, table, rows, self.empty(len(rows), table.shape[1]))

    def matrix(self, *parts: Stored, bias: Floats | None = None, exact: bool = False) -> CpuMatrix:
        return self._formats.matrix(parts, bias, exact)

    def norm(self, x: Floats, norm: Norm, out: Floats | None = None) -> Floats:
        out = self.empty(*x.shape) if out is None else out
        source, target = (x, out) if x.ndim == 3 else (x[:, None], out[:, None])
        bias = _ABSENT if norm.bias is None else norm.bias
        rowwise.norm(self.leader, source, norm.weight, bias, norm.eps, target)
        return out

    def linear(
        self,
        x: Floats,
        matrix: CpuMatrix,
        *,
        norm: Norm | None = None,
        add_to: Floats | None = None,
        scale: float = 1.0,
    ) -> Floats:
        if norm is not None and norm.bias is not None:
            x, norm = self.norm(x, norm), None
        weight, eps = (_ABSENT, 0.0) if norm is None else (norm.weight, norm.eps)
        out = self.empty(len(x), matrix.outputs) if add_to is None else add_to
        parts, count = matrix.address, matrix.count
        matmul.linear(self.leader, x, parts, count, weight, eps, scale, add_to is not None, out)
        return out

    def linear_heads(self, x: Floats, matrix: CpuMatrix, out: Floats) -> None:
        matmul.linear_heads(self.leader, x, matrix.address, out)

    def swiglu(self, gate_up: Floats, gate: Gate = SWIGLU, *, interleaved: bool = False) -> Floats:
        out = self.empty(len(gate_up), gate_up.shape[1] // 2)
        rowwise.swiglu(self.leader, gate_settings(gate), gate_up, interleaved, out)
        return out

    def rope(
        self, x: Floats, turns: Floats, *, interleaved: bool, out: Floats | None = None
    ) -> None:
        rowwise.rope(self.leader, x, turns, interleaved, x if out is None else out)

    def cache(self, layout: StateLayout, pages: NDArray[Any], placement: Placement) -> CpuKvView:
        planes = self._planes.get(id(layout)) or self._planes.setdefault(id(layout), Planes(layout))
        record = jit.empty((1,), CACHE)
        return CpuKvView(record, planes, pages, placement, *self._page_loops[layout.dtype])

    def store(self, cache: CpuKvView, plane: Plane, x: Floats) -> None:
        pages.store(self.leader, cache.address, cache.planes[plane], x)

    def attend(
        self,
        cache: CpuKvView,
        queries: Floats,
        keys: Plane,
        values: Plane,
        *,
        scale: float,
        value_width: int,
        selected: Ints | None = None,
        window: int = 0,
        distance_bias: Floats | None = None,
        sinks: Floats | None = None,
        log_totals: Floats | None = None,
        out: Floats | None = None,
        add_to: Floats | None = None,
    ) -> Floats:
        rows, heads, _ = queries.shape
        out = out if add_to is None else add_to
        out = self.empty(rows, heads, value_width) if out is None else out
        if selected is None or self.derive(
            selects_all, cache.positions, keys.every, selected.shape[1]
        ):
            selected = _EVERY_POSITION
        attention.attend(
            self.leader,
            cache.address,
            cache.planes[keys],
            cache.planes[values],
            queries,
            scale,
            selected,
            window,
            _NO_HEADS if distance_bias is None else distance_bias,
            _ABSENT if sinks is None else sinks,
            _NO_ROWS if log_totals is None else log_totals,
            add_to is not None,
            self.empty(2 * rows * heads),
            out,
        )
        return out

    def select(
        self, cache: CpuKvView, queries: Floats, weights: Floats, keys: Plane, top_k: int
    ) -> Ints:
        out = jit.empty((len(queries), top_k), _INT)
        indexer.select(self.leader, cache.address, cache.planes[keys], queries, weights, out)
        return out

    def route(self, x: Floats, router: Router, given: Ints | None = None) -> Routes:
        return self.route_and_score(x, router, given)[0]

    def route_and_score(
        self, x: Floats, router: Router, given: Ints | None = None
    ) -> tuple[Routes, Floats]:
        """Also returns every expert's score, [rows, experts], without the bias."""
        address = (self._routers.get(id(router)) or self._describe_router(router))[0]
        shape, logits = (len(x), router.top_k), self.empty(len(x), router.matrix.outputs)
        chosen, weights = jit.empty(shape, _INT), self.empty(*shape)
        if given is not None:
            chosen = self.derive(_checked_experts, given, logits.shape[1])
        routing.route(self.leader, x, address, logits, given is not None, chosen, weights)
        return Routes(chosen, weights), logits

    def _describe_router(self, router: Router) -> tuple[int, NDArray[Any], Router]:
        count, bias = router.matrix.outputs, router.bias
        if (
            count > MAX_EXPERTS
            or count % router.groups
            or not 0 < router.top_groups <= router.groups
        ):
            raise ValueError("the router's groups don't divide its experts")
        if bias is not None and (bias.shape != (count,) or not bias.flags.c_contiguous):
            raise ValueError("the router's bias does not match its experts")
        fields = (
            *(router.matrix.address, router.matrix.count, 0 if bias is None else bias.ctypes.data),
            *(routing.SCORINGS.index(router.scoring), router.normalise),
            *(router.groups, router.top_groups, router.group_score_terms, router.scale),
        )
        record = np.array([fields], routing.ROUTER)
        return self._routers.setdefault(id(router), (record.ctypes.data, record, router))

    def expect_experts(self, shape: ExpertShape, waves: Waves) -> None:
        experts.expect(self.leader, self._expert(shape).address, cast(ExpertWaves, waves).address)

    def expert_sums(
        self, x: Floats, routes: Routes, shape: ExpertShape, waves: Waves
    ) -> NDArray[np.float64]:
        layer = self._expert(shape)
        sums, source = jit.empty(x.shape, np.dtype(np.float64)), cast(ExpertWaves, waves).address
        chosen, weights, elsewhere = routes
        experts.add_waves(
            self.leader, x, chosen, weights, layer.address, source, not elsewhere, sums
        )
        return sums

    def add_sums(self, sums: NDArray[np.float64], scale: float, add_to: Floats) -> None:
        experts.finish(self.leader, sums, scale, add_to)


def _checked_experts(given: Ints, count: int) -> Ints:
    if given.size and not 0 <= given.min() <= given.max() < count:
        raise ValueError("route: a given expert does not exist")
    return np.ascontiguousarray(given, np.int32)
