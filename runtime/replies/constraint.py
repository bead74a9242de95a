"""Holds a sample to a request's rules, token by token.

Invariant: grammar and parser agree on what a marker is. Both work on text, so the control tokens
that spell a format's markers count as text here, and no other control token can be sampled.
"""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from woodstar.runtime.replies.formats import Opening, ReplyFormat
from woodstar.runtime.replies.grammar import Rules, grammar
from woodstar.runtime.replies.parser import ReplyParser
from woodstar.runtime.sampling import Constraint
from woodstar.runtime.text import Tokenizer
from woodstar.runtime.text.shield import Shield
from woodstar.traces.errors import WoodstarError

_LIMITS = LLParserLimits(max_lexer_states=20_000, max_grammar_size=100_000, verbose_errors=False)
_LEAD = "\x02"  # takes the space that some tokenizers put before a text, and merges with nothing


class Unenforceable(WoodstarError):
    """A schema that llguidance refuses, at once or part way through a reply."""


class _Vocabulary:
    """A tokenizer in the form that llguidance takes."""

    def __init__(self, tokenizer: Tokenizer, format: ReplyFormat) -> None:
        controls = {id: tokenizer.decode([id]) for id in tokenizer.control_ids | tokenizer.stop_ids}
        self.markers = {
            id: text.encode()
            for id, text in controls.items()
            if format.spells(text) and id not in tokenizer.stop_ids
        }
        self.special_token_ids = sorted(controls.keys() - self.markers.keys())
        self.eos_token_id, self.bos_token_id = min(tokenizer.stop_ids), None
        self.tokens = [tokenizer.token_bytes(id) for id in range(tokenizer.size)]
        self._tokenizer = tokenizer
        self._shield = Shield(controls[id] for id in self.special_token_ids)
        self._lead = len(tokenizer.encode_shielded(_LEAD))

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_shielded(_LEAD + self._shield(text))[self._lead :]


@dataclass(frozen=True)
class Compiled:
    """A request's rules, ready to run. Each call makes one sample's constraint."""

    make: Callable[[], Constraint]
    sample_bytes: int

    def __call__(self) -> Constraint:
        return self.make()

    def held_bytes(self, samples: int) -> int:
        """The most memory that the constraints of this many samples hold together."""
        return samples * self.sample_bytes


class Constraints:
    """Made once for a model, since it holds a second form of the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, format: ReplyFormat) -> None:
        self._tokenizer, self._format = tokenizer, format
        self._trie: LLTokenizer | None = None
        if tokenizer.size and tokenizer.stop_ids:
            self._vocabulary = _Vocabulary(tokenizer, format)
            stops = sorted(tokenizer.stop_ids)
            self._trie = LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=stops)
            self._vocabulary.tokens.clear()

    def compile(self, opening: Opening, rules: Rules) -> Compiled | None:
        """What makes each sample's constraint, or None if the rules leave the model free."""
        span = self._format.reasoning
        budget = rules.thinking_budget if span and opening in ("free", "reasoning") else None
        if budget is None and not rules.need_grammar:
            return None
        if self._trie is None:
            raise WoodstarError(f"{self._tokenizer.name} has no stop token to end such a reply")
        matcher, markers = None, self._vocabulary.markers
        if rules.need_grammar:
            lark = grammar(self._format, opening, rules)
            matcher = LLMatcher(self._trie, lark, log_level=0, limits=_LIMITS)
            _Guided(matcher, markers).mask()  # raises now if the grammar cannot be run

        def constraint() -> Constraint:
            guided = _Guided(matcher.deep_copy(), markers) if matcher else None
            if guided and budget is None:
                return guided
            assert span and budget is not None
            parser, ending = ReplyParser(self._format, opening), self._vocabulary(span.end.rstrip())
            return _Budgeted(guided, self._tokenizer, parser, budget, ending)

        return Compiled(constraint, (256 << 10) + 64 * len(repr(rules)) if matcher else 0)


class _Guided:
    def __init__(self, matcher: LLMatcher, markers: dict[int, bytes]) -> None:
        self._matcher, self._markers = matcher, markers

    def mask(self) -> NDArray[np.bool_]:
        matcher = self._matcher
        bias = matcher.compute_logit_bias()
        if matcher.is_error():
            cause = re.sub(r"^at \S+ ", "", matcher.get_error().splitlines()[0])
            raise Unenforceable(f"the schema cannot be enforced: {cause[:300]}")
        allowed = np.frombuffer(bias, np.uint8).astype(np.bool_)
        # Where two markers begin alike, llguidance would have what they share spelled out.
        if forced := matcher.compute_ff_bytes():
            begun = (id for id, text in self._markers.items() if text.startswith(forced))
            if whole := [id for id in begun if matcher.validate_tokens([id])]:
                allowed[:] = False
                allowed[whole] = True
        return allowed

    def advance(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)


class _Budgeted:
    """Writes the `ending` of the reasoning once that has taken `budget` tokens."""

    def __init__(
        self,
        inner: _Guided | None,
        tokenizer: Tokenizer,
        parser: ReplyParser,
        budget: int,
        ending: list[int],
    ) -> None:
        self._inner, self._parser, self._left = inner, parser, budget
        self._stream, self._ending = tokenizer.stream(), deque(ending)

    def mask(self) -> NDArray[np.bool_] | None:
        allowed = self._inner.mask() if self._inner else None
        if self._left > 0 or self._parser.place != "reasoning" or not self._ending:
            return allowed
        if allowed is not None and not allowed[self._ending[0]]:  # in the middle of a character
            return allowed
        token = self._ending.popleft()
        return np.eye(1, token + 1, token, np.bool_).ravel()

    def advance(self, token: int) -> None:
        if self._inner:
            self._inner.advance(token)
        self._left -= self._parser.place == "reasoning"
        self._parser.push(self._stream.push(token))
