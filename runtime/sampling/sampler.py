"""Picks tokens from logits.

A sample's tokens depend on its logits, its settings, the seed and its index, and on nothing else
in the batch.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from random import Random

import numpy as np
from numpy.typing import NDArray

from woodstar.kv.keys import token_of
from woodstar.runtime.backends.base import Floats
from woodstar.runtime.events import Score
from woodstar.runtime.sampling import kernels
from woodstar.runtime.sampling.params import Constraint, Sampling
from woodstar.traces.errors import WoodstarError

_COLDEST = 1e-5  # Below this temperature, the likeliest token is taken.
_DAMAGED = "the model's logits are not finite: its weights may be damaged"
_NO_MASK = np.empty(0, np.bool_)


def largest(values: Floats, count: int) -> list[int]:
    """Indices of the `count` largest finite values, unordered. Ties go to the lowest index."""
    found = np.empty(count, np.int64)
    return found[: kernels.load("drawing").largest(values, found)].tolist()  # type: ignore[no-any-return]


class _Scratch(threading.local):
    """What a thread's samplers use in turn, since making arrays for each token is slow."""

    top, spare = np.empty(0, np.int64), np.empty(0, np.float32)

    def for_drawing(self, count: int, top_k: int) -> tuple[NDArray[np.int64], Floats]:
        if len(self.top) < count:
            columns = kernels.load("drawing").COLUMNS
            self.top, self.spare = np.empty(count, np.int64), np.empty(2 * count + columns, "f4")
        return self.top[: top_k if top_k < count else 0], self.spare


_scratch = _Scratch()


def score(logits: Floats, token: int, top: int) -> Score:
    """A token's logprob, with the `top` likeliest."""
    if not math.isfinite(total := kernels.load("drawing").normaliser(logits)):
        raise WoodstarError(_DAMAGED)
    return Score(token, logits.item(token) - total, _likeliest(logits, top, total) if top else ())


def _likeliest(logits: Floats, count: int, total: float) -> tuple[tuple[int, float], ...]:
    pairs = [(i, logits.item(i) - total) for i in sorted(largest(logits, count))]
    return tuple(sorted(pairs, key=lambda pair: -pair[1]))


class Sampler:
    """The sampling state of one sample."""

    def __init__(
        self,
        sampling: Sampling,
        index: int,
        prompt: Sequence[int],
        constraint: Constraint | None = None,
    ) -> None:
        self._sampling = sampling
        self._constraint = constraint
        self.forced: Callable[[], list[int]] = getattr(constraint, "forced", list)
        self._repetition = sampling.repetition_penalty or 1.0
        # For each distinct token of the prompt, how many came after its last use.
        ages = {
            token_of(key): len(prompt) - 1 - at
            for at, key in enumerate(prompt if self._repetition != 1 else ())
        }
        self._prompt, self._ages = np.fromiter(ages, np.intp), np.fromiter(ages.values(), np.intp)
        self._said: list[int] = []
        self._counts: Counter[int] = Counter()  # of the answer's tokens within the window
        self._random = Random(
            None if sampling.seed is None else f"{int(sampling.seed) % 2**64} {index}"
        )
        temperature = 1.0 if sampling.temperature is None else sampling.temperature
        self._top_k = 1 if temperature < _COLDEST else sampling.top_k or 0
        top_p = 1.0 if sampling.top_p is None else sampling.top_p
        self._shape = float(max(temperature, _COLDEST)), float(top_p), float(sampling.min_p or 0)
        self._penalises = bool(
            self._repetition != 1 or sampling.presence_penalty or sampling.frequency_penalty
        )
        self._adjusts = self._penalises or bool(sampling.logit_bias)
        self._draw: Callable[..., tuple[int, float, float]] | None = None

    def sample(self, logits: Floats) -> Score:
        """Only one thread may call it, and always with as many logits."""
        if not self._draw:
            self._draw = kernels.load("drawing").draw
            self._room = _scratch.for_drawing(len(logits), self._top_k)
        scores = self._adjusted(logits) if self._adjusts else logits
        mask = None if self._constraint is None else self._constraint.mask()
        allowed = _NO_MASK if mask is None else np.ascontiguousarray(mask, np.bool_)
        seed = self._random.getrandbits(63)
        token, logit, total = self._draw(
            logits, scores, mask is not None, allowed, *self._shape, seed, *self._room
        )
        if token < 0:
            none = "the constraint, penalties and logit_bias leave no token to choose"
            raise WoodstarError(none if math.isfinite(total) else _DAMAGED)
        if self._penalises:
            self._count(token)
        if self._constraint is not None:
            self._constraint.advance(token)
        top = self._sampling.top_logprobs
        return Score(token, logit - total, _likeliest(logits, top, total) if top else ())

    def _count(self, token: int) -> None:
        self._counts[token] += 1
        if (window := self._sampling.penalty_window) is not None:
            self._said.append(token)
            if len(self._said) > window:
                self._counts -= Counter([self._said[-window - 1]])

    def _adjusted(self, logits: Floats) -> Floats:
        """A copy of the logits, under penalties and bias."""
        sampling, scores = self._sampling, logits.copy()
        if self._penalises:
            said = np.fromiter(self._counts, np.intp)
            prompt, window = self._prompt, sampling.penalty_window
            prompt = prompt if window is None else prompt[self._ages < window - len(self._said)]
            seen = np.concatenate([prompt, said])
            before = scores[seen]
            scores[seen] = np.where(
                before > 0, before / self._repetition, before * self._repetition
            )
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[said] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if bias := sampling.logit_bias:
            scores[list(bias)] += np.fromiter(bias.values(), np.float32)
        return scores
