"""The passes over a vocabulary. Each is linear, and nothing sorts it.

Weights are laid out in rows of `COLUMNS` and added column by column, which vectorises and has one
order on every CPU. `spare` is room for the values of a call, and for one more such row.
"""

import math
from typing import Annotated, TypeAlias

import numpy as np
from numba import types
from numpy.typing import NDArray

from woodstar.runtime.backends.cpu.kernels.emitted import exp
from woodstar.traces.jit import (
    Addresses,
    Vector,
    address,
    floats,
    inner,
    integers,
    kernel,
    on_stack,
    ordered,
)

Values: TypeAlias = Annotated[NDArray[np.float32], types.Array(types.float32, 1, "C", True)]
Mask: TypeAlias = Annotated[NDArray[np.bool_], types.Array(types.boolean, 1, "C", True)]

COLUMNS = 256
_columns = on_stack(4 * COLUMNS)
_BLOCK = 64  # values that the search for the largest passes over at once
_BARRED = -0x800000  # the bits of minus infinity
_INDICES = 2**32  # A key is a rank times this, less the index, so ties go to the lowest.


@inner
def _highest(values: int, count: int) -> int:
    best = ordered(_BARRED)
    for i in range(count):
        best = max(best, ordered(integers(values)[i]))
    return best


@inner
def _peak(values: int, count: int) -> np.float32:
    return np.int32(ordered(_highest(values, count))).view(np.float32)


@inner
def _replace_least(heap: Addresses, key: int) -> None:
    at = 0
    while 2 * at + 1 < len(heap):
        left, right = 2 * at + 1, min(2 * at + 2, len(heap) - 1)
        child = right if heap[right] < heap[left] else left
        if heap[child] > key:
            break
        heap[at], at = heap[child], child
    heap[at] = key


@inner
def _select(values: int, count: int, found: Addresses) -> int:
    found[:] = empty = ordered(_BARRED) * _INDICES
    for start in range(0, count, _BLOCK):
        size = min(_BLOCK, count - start)
        if _highest(values + 4 * start, size) * _INDICES - start > found[0]:
            for index in range(start, start + size):
                key = ordered(integers(values)[index]) * _INDICES - index
                if key > found[0]:
                    _replace_least(found, key)
    kept = 0
    for key in found:
        if key != empty:
            found[kept] = -key % _INDICES
            kept += 1
    return kept


@kernel
def largest(values: Values, found: Addresses) -> int:
    """Fill `found` with the indices of the largest values, unordered, and return how many it has.

    Values of minus infinity are left out, since a constraint makes nearly all of them so.
    """
    return _select(address(values), len(values), found) if len(found) else 0


@inner
def _weigh(values: int, count: int, peak: np.float32, scale: float, weights: int) -> None:
    factor = np.float32(scale)
    if values == weights:  # LLVM vectorises a loop over two arrays only if they lie apart.
        for i in range(count):
            floats(weights)[i] = exp((floats(weights)[i] - peak) * factor)
    else:
        for i in range(count):
            floats(weights)[i] = exp((floats(values)[i] - peak) * factor)


@inner
def _sum_above(weights: int, count: int, floor: np.float32) -> float:
    """The sum of the weights above `floor`. Those of the columns are left after the weights."""
    columns, zero = floats(weights + 4 * count), np.float32(0)
    for i in range(min(count, COLUMNS)):
        columns[i] = 0
    for start in range(0, count, COLUMNS):
        row = floats(weights + 4 * start)
        for i in range(min(count - start, COLUMNS)):
            columns[i] += zero if row[i] <= floor else row[i]  # A NaN is kept.
    total = 0.0
    for i in range(min(count, COLUMNS)):
        total += columns[i]
    return total


@inner
def _walk(
    weights: int, first: int, count: int, step: int, floor: np.float32, left: float
) -> tuple[int, float]:
    """The index at which the weights above `floor` add up to `left`, and what was left there."""
    found, rest = first, left
    for index in range(first, count, step):
        if floats(weights)[index] > floor:
            found, rest = index, left
            left -= floats(weights)[index]
            if left < 0:
                break
    return found, rest


@inner
def _uniform(seed: int, number: int) -> float:
    """One of a seed's random numbers, by SplitMix64."""
    bits = np.uint64(seed) + np.uint64(number + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ bits >> np.uint64(31)) >> np.uint64(11)) / 2.0**53


@inner
def _draw_weighted(weights: int, count: int, top_p: float, min_p: float, seed: int) -> int:
    """Draw from the nucleus of weights whose largest is 1, by rejection.

    A rejected token rules out all that are no likelier, so a round halves the remaining mass on
    average, and what remains always holds the whole nucleus.
    """
    floor = zero = np.float32(0)
    mass, number = _sum_above(weights, count, floor), 0
    nucleus = top_p * mass
    while True:
        left = _uniform(seed, number) * mass
        column, left = _walk(weights + 4 * count, 0, min(count, COLUMNS), 1, zero, left)
        index, _ = _walk(weights, column, count, COLUMNS, floor, left)
        floor, number = floats(weights)[index], number + 1
        if top_p == 1 and floor >= min_p:
            return index
        mass = _sum_above(weights, count, floor)
        if not mass or (floor >= min_p and mass < nucleus):
            return index


@inner
def _normaliser(logits: int, count: int) -> float:
    """In the order of `_sum_above`, with no weight stored."""
    columns, peak = floats(_columns()), _peak(logits, count)
    for i in range(COLUMNS):
        columns[i] = 0
    for start in range(0, count, COLUMNS):
        row = floats(logits + 4 * start)
        for i in range(min(count - start, COLUMNS)):
            columns[i] += exp(row[i] - peak)
    total = 0.0
    for i in range(COLUMNS):
        total += columns[i]
    return float(peak) + math.log(total)


@kernel
def normaliser(logits: Values) -> float:
    """The log of the sum of their exponentials, which is not finite if the logits are damaged."""
    return _normaliser(address(logits), len(logits))


@kernel
def draw(
    logits: Values,
    scores: Values,
    masked: bool,
    mask: Mask,
    temperature: float,
    top_p: float,
    min_p: float,
    seed: int,
    top: Addresses,
    spare: Vector,
) -> tuple[int, float, float]:
    """A token by its `scores`, or -1 if the best is not finite; its logit; and the `normaliser`.

    A `top` that is not empty is for top-k.
    """
    at, count, weights = address(scores), len(scores), address(spare)
    if len(spare) < count + len(top) + COLUMNS or len(logits) != count:
        raise ValueError("draw: shapes differ")
    total = _normaliser(address(logits), count)
    if masked:
        at, count, barred = weights, min(count, len(mask)), np.float32(-np.inf)
        for i in range(count):
            score = scores[i]
            spare[i] = score if mask[i] else barred
    if len(top):
        weights, count = weights + 4 * count, _select(at, count, top)
        for i in range(count):
            floats(weights)[i] = floats(at)[top[i]]
        at = weights
    peak = _peak(at, count)
    if not math.isfinite(peak + total):  # The weights would be NaN, and every draw be rejected.
        return -1, 0.0, total
    _weigh(at, count, peak, 1 / temperature, weights)
    index = _draw_weighted(weights, count, top_p, min_p, seed)
    token = top[index] if len(top) else index
    return token, float(logits[token]), total
