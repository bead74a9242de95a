"""The operations that models are written in.

An `Array` is the backend's own float32 array, with one row for each token fed. Its last axis is
contiguous; models may slice it and split an axis with `reshape`, and do all arithmetic through
the backend. Every operation treats a row the same way whatever its neighbours are.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from math import inf
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from woodstar.kv.layout import Carried, Plane, StateLayout

T = TypeVar("T")
Array: TypeAlias = Any
Matrix: TypeAlias = Any  # resident weights, from `Backend.matrix`
KvView: TypeAlias = Any  # one step's view of the KV pages, from `Backend.cache`
Sums: TypeAlias = Any  # [rows, hidden] of routed experts' outputs, which `+` adds without rounding
Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int32]
Precision: TypeAlias = Literal["fast", "f32"]


@dataclass(frozen=True, slots=True)
class Stored:
    """Weights in their checkpoint's format: [outputs, inputs] or [heads, outputs, inputs]."""

    format: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]  # flat and contiguous, at any alignment
    scales: NDArray[np.uint8] | None = None  # likewise, for the formats in `tensors.SCALES`
    factor: float = 1.0  # of every weight


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS normalisation, or layer normalisation when it has a bias."""

    weight: Array
    eps: float
    bias: Array | None = None


@dataclass(frozen=True, slots=True)
class Router:
    """How a layer picks experts. Ties go to the lowest index."""

    matrix: Matrix  # made with exact=True
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"]
    normalise: bool  # whether the chosen scores are divided by their sum
    scale: float = 1.0
    bias: Array | None = None  # added to the scores for choosing, not for weighting
    groups: int = 1
    top_groups: int = 1
    group_score_terms: int = 1  # a group scores the sum of this many of its best experts


class Routes(NamedTuple):
    experts: Ints  # [rows, top_k], best first; only `Experts` may read it
    weights: Array  # [rows, top_k]
    elsewhere: Collection[int] = ()  # experts to leave out, since another place computes them


@dataclass(frozen=True, slots=True)
class Gate:
    """g * sigmoid(alpha * g) * (u + offset), with g at most `limit` and u within it either way.

    A soft limit s that is not 0 replaces its factor f, outside the sigmoid, with s * tanh(f / s).
    `cubic` * g ** 3 is added inside the sigmoid, which is how GELU is approximated.
    """

    limit: float = inf
    alpha: float = 1.0
    offset: float = 0.0
    soft_gate_limit: float = 0.0
    soft_up_limit: float = 0.0
    cubic: float = 0.0


SWIGLU = Gate()


@dataclass(frozen=True, slots=True, eq=False)
class ExpertShape:
    """What all routed experts of one layer share."""

    hidden: int
    inner: int
    formats: tuple[str, str, str]  # gate [inner, hidden], up [inner, hidden], down [hidden, inner]
    gate: Gate = SWIGLU
    interleaved: bool = False  # "gate" and "up" are the halves of one matrix whose rows alternate
    gate_up_bias: Array | None = None  # [experts, 2 * inner], in the order of those rows
    down_bias: Array | None = None  # [experts, hidden]
    factors: Floats | None = None  # [experts, 3], of each matrix's weights; on the host
    layer: int = 0


class ResidentExpert(Protocol):
    """An expert that the pager holds in memory: its gate, up and down weights, then any scales.

    Transposed gate and up weights are one buffer, since each of its rows holds some of both.
    """

    @property
    def expert(self) -> int: ...
    @property
    def buffers(self) -> Sequence[Array]: ...


# Each wave is valid until the next is asked for. The CPU backend takes only the pager's own, which
# compiled code can ask too.
Waves: TypeAlias = Iterable[Sequence[ResidentExpert]]


class Pending(partial[Sums]):
    """What is left to do for a layer's experts. Finish it once, before the next layer starts."""

    finish = partial.__call__


class Experts(Protocol):
    """Computes routed experts, wherever they are. Any split of them gives the same sums."""

    def start(self, shape: ExpertShape, x: Array, routes: Routes, rows: Ints | None) -> Pending:
        """Begin reads or uploads. `rows` says which of the step's rows `x` holds, if not all."""

    def wants_lookahead(self) -> bool:
        """Whether guesses would pay for themselves in the step that is about to run."""

    def lookahead(self, layer: int, predicted: Ints) -> None:
        """A guess at the next layer's `Routes.experts`, given between `start` and `finish`."""


@dataclass(frozen=True, slots=True)
class Placement:
    """Where rows lie in their sequences. A sequence's rows are adjacent and ascending."""

    positions: Ints  # [rows]
    sequences: Ints  # [rows], an index into `page_tables`
    page_tables: Ints  # [sequences, pages]

    def runs(self) -> Iterator[tuple[slice, int]]:
        """The rows of each sequence."""
        start = 0
        for sequence, members in groupby(self.sequences.tolist()):
            yield slice(start, start := start + len(list(members))), sequence


def selects_all(positions: Ints, every: int, top_k: int) -> bool:
    """Whether no row sees more than `top_k` rows of a plane, so that a selection is needless."""
    last: int = max(positions.tolist())
    return (last + 1) // every <= top_k


class Tape(Protocol):
    """The operations of one step, recorded so that they can run again with no Python."""

    playable: bool  # False if the layers did something that it could not record

    def variable(self, values: NDArray[Any]) -> NDArray[Any]:
        """A copy to record the step with. Write each later step's values into it."""

    def record(self, run: Callable[[], None], carried: Sequence[Floats]) -> None:
        """Run the step. `carried` lists the parts of its carried state."""

    def unwatched(self, x: Array) -> Array:
        """A variable or a result, for use between steps. Other tapes may overwrite a result."""

    def mark(self, layer: int) -> None:
        """Note that a layer begins."""

    def move_carried(self, carried: Sequence[Floats]) -> None:
        """Use these parts from now on."""

    def refresh(self) -> bool:
        """Derive everything again. Returns False if the step must be recorded anew."""

    def play(self, between_layers: Callable[[int], None], bell: NDArray[np.int64] | None) -> None:
        """`between_layers` is called before each layer. While a `bell` holds 0, it may be called
        only a few times a second.
        """


class Backend(Protocol):
    precision: Precision
    new_tape: Callable[[], Tape] | None  # None if its steps cannot be recorded
    records_tables: bool  # whether a tape can also hold `look_up`, and a whole vocabulary's logits

    @property
    def arithmetic(self) -> str:
        """Names everything that decides the bits of a result. Saved state is keyed on it."""

    def close(self) -> None: ...

    def extension(self, name: str) -> Any:
        """Operations that only some families need, as `backends.extensions.NAME` declares them.

        They are the class `Operations` in this backend's `extensions.NAME`, compiled on first use.
        """

    def begin_step(
        self, pages: NDArray[Any], placement: Placement, carried: Sequence[Mapping[Carried, Floats]]
    ) -> None:
        """Name the state that a step will use, so that a device can fetch what it lacks."""

    def copy_state(self, source: Floats, target: Floats) -> None:
        """Copy a part of carried state inside a step, when only the backend has its values."""

    def array(self, values: Floats) -> Array: ...

    def numpy(self, x: Array) -> Floats: ...

    def empty(self, *shape: int) -> Array: ...

    def zeros(self, *shape: int) -> Array: ...

    def clear(self, x: Array) -> None:
        """Set [rows, width] to zero."""

    def copy(self, source: Array, target: Array) -> None:
        """Both are [rows, width]. The source may also be a part of the carried state."""

    def derive(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(*arguments)`, on the host, for what follows from a step's positions or ids.

        A recorded step calls it again each time. It is recorded anew if the result is an array of
        another shape, or any other value that has changed.
        """

    def dequantise(self, stored: Stored) -> Floats:
        """The exact float32 values, on the host, in the stored shape."""

    def look_up(self, table: Stored, rows: Ints) -> Array:
        """The exact values of those rows of a matrix in which each row has scales of its own."""

    def matrix(self, *parts: Stored, bias: Array | None = None, exact: bool = False) -> Matrix:
        """Stack parts, of any formats, along their outputs. Their data is kept, not copied.

        An `exact` matrix takes float32 activations at every precision.
        """

    def norm(self, x: Array, norm: Norm, out: Array | None = None) -> Array:
        """Normalise the last axis of [rows, width] or [rows, heads, width]. `out` may be `x`."""

    def linear(
        self,
        x: Array,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        add_to: Array | None = None,
        scale: float = 1.0,
    ) -> Array:
        """scale * (norm(x) @ matrix.T + bias): a new array, or added to `add_to` in place."""

    def linear_heads(self, x: Array, matrix: Matrix, out: Array) -> None:
        """out[:, h] = x[:, h] @ matrix[h].T, for x [rows, heads, inputs]."""

    def swiglu(self, gate_up: Array, gate: Gate = SWIGLU, *, interleaved: bool = False) -> Array:
        """The left half gates the right half, or each even column the one after it."""

    def rope(self, x: Array, turns: Array, *, interleaved: bool, out: Array | None = None) -> None:
        """Rotate [rows, heads, width] by `turns` [rows, width]: cosines, then sines.

        Pair j is read at (2j, 2j + 1) if `interleaved`, else at (j, j + width / 2). It is always
        written at (j, j + width / 2), to `out` or in place.
        """

    def cache(self, layout: StateLayout, pages: NDArray[Any], placement: Placement) -> KvView:
        """Bind rows to their places in `pages` [pages, elements], for use in every layer."""

    def store(self, cache: KvView, plane: Plane, x: Array) -> None:
        """Write x [rows, heads, width] at the rows' positions, or at those that end a block."""

    def attend(
        self,
        cache: KvView,
        queries: Array,
        keys: Plane,
        values: Plane,
        *,
        scale: float,
        value_width: int,
        selected: Array | None = None,
        window: int = 0,
        distance_bias: Array | None = None,
        sinks: Array | None = None,
        log_totals: Array | None = None,
        out: Array | None = None,
        add_to: Array | None = None,
    ) -> Array:
        """Causal attention over stored rows: [rows, heads, width] to [rows, heads, value_width].

        Values are the first `value_width` columns of their plane, which for MLA is the keys'.
        With `selected`, from `select`, a row attends to those before the first -1. With `window`,
        it attends to that many, ending with its own, and earlier pages in its table are not read.
        `distance_bias` [rows, heads, n] is added to the scaled scores of the latest n positions,
        its own first. `sinks` [heads] are scores of positions with no value.

        One softmax can span calls: `log_totals` [rows, heads] receives the log of its denominator,
        and a call that is also given the earlier result as `add_to` continues both in place.
        """

    def select(
        self, cache: KvView, queries: Array, weights: Array, keys: Plane, top_k: int
    ) -> Array:
        """For each row, the `top_k` visible positions by sum_h weights[h] * relu(queries[h] . key).

        Returns int32 [rows, top_k]: ascending, then -1 where fewer positions are visible.
        """

    def route(self, x: Array, router: Router, given: Ints | None = None) -> Routes:
        """With `given` [rows, top_k], those are the experts, and the router only weighs them."""

    def expect_experts(self, shape: ExpertShape, waves: Waves) -> None:
        """A hint that `expert_sums` will soon be called with these."""

    def expert_sums(self, x: Array, routes: Routes, shape: ExpertShape, waves: Waves) -> Sums:
        """The weighted sum of each row's experts, which `waves` yields once, in any order."""

    def add_sums(self, sums: Sums, scale: float, add_to: Array) -> None:
        """add_to += scale * sums, which is where they are rounded. `sums` is used up."""
