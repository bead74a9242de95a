"""A request and its samples, as the scheduler sees them.

Once submitted they belong to the compute thread. The caller's thread only takes from `events` and
sets `cancelled`, so neither needs a lock.
"""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter

from woodstar.kv.conversation import Conversation
from woodstar.kv.resume import Transfer
from woodstar.kv.state import State
from woodstar.runtime.backends.base import Floats
from woodstar.runtime.events import Choice, Event, Finished, FinishReason, Started, Token
from woodstar.runtime.sampler import Sampler, StopStrings
from woodstar.runtime.sampling import Constraint, Sampling
from woodstar.runtime.text import Tokenizer

BACKLOG = 64  # tokens of each sample that may wait for a caller before its request pauses


@dataclass(eq=False)
class Branch:
    """State that a caller keeps between requests. It is a cache: pressure may take it away."""

    state: State | None = None


@dataclass(eq=False, kw_only=True)
class Request:
    id: int
    keys: list[int]  # the prompt
    sampling: Sampling  # with the checkpoint's defaults filled in
    max_tokens: int
    embeddings: Mapping[int, Floats] = field(default_factory=dict)
    constraint: Callable[[], Constraint] | None = None
    source: Branch | None = None  # state to start from
    target: Branch | None = None  # takes the first sample's last state
    conversation: Conversation | None = None  # a file to load from, in place of the store's
    commit: Callable[["Request", State], Transfer] | None = None  # run by the writer at the end
    logits: deque[Floats] | None = None  # takes the logits of every position of the prompt

    samples: list["Sample"] = field(default_factory=list)
    events: deque[Event] = field(default_factory=deque)
    cancelled: bool = False
    done: bool = False
    error: Exception | None = None
    started: Started | None = None
    committed: Future[Transfer] | None = None
    saves: list[Future[Transfer]] = field(default_factory=list)  # to the store
    chunk: int = 0  # the most of its prompt in one step
    scored: int = 0  # positions whose logits have gone to `logits`
    warnings: list[str] = field(default_factory=list)
    submitted_at: float = field(default_factory=perf_counter)
    started_at: float = 0.0
    prefilled_at: float = 0.0
    ended_at: float = 0.0

    @property
    def settled(self) -> bool:
        return self.done and (self.committed is None or self.committed.done())

    @property
    def paused(self) -> bool:
        return len(self.events) >= BACKLOG * len(self.samples) or bool(self.logits)


class Sample:
    """One sequence: the prompt, then its own tokens. Whatever its state lacks is fed next."""

    def __init__(self, request: Request, index: int, tokenizer: Tokenizer) -> None:
        self.request, self.index = request, index
        self.tokens: list[int] = []
        self.choice: Choice | None = None
        self.marks: set[int] = set()  # lengths at which carried state is worth a snapshot
        sampling = request.sampling
        constraint = request.constraint() if request.constraint else None
        self._sampler = Sampler(sampling, index, request.keys, constraint)
        self._stop_ids = frozenset() if sampling.ignore_eos else tokenizer.stop_ids
        self._stops = StopStrings(sampling.stop)
        self._stream = tokenizer.stream()
        self._logprobs: list[float] = []
        self._pieces: list[str] = []

    @property
    def length(self) -> int:
        return len(self.request.keys) + len(self.tokens)

    def keys(self, start: int = 0, stop: int | None = None) -> list[int]:
        prompt = self.request.keys
        end = None if stop is None else max(stop - len(prompt), 0)
        return prompt[start:stop] + self.tokens[max(start - len(prompt), 0) : end]

    def advance(self, logits: Floats) -> None:
        """Sample the next token, and finish if it is the last."""
        token, logprob, top = self._sampler.sample(logits)
        self.tokens.append(token)
        self._logprobs.append(logprob)
        stopped = token in self._stop_ids
        last = stopped or len(self.tokens) == self.request.max_tokens
        text = "" if stopped else self._stream.push(token)
        text = self._stops.push(text + self._stream.flush() if last else text)
        self._pieces.append(text + self._stops.held if last else text)
        self.request.events.append(Token(self.index, token, self._pieces[-1], logprob, top))
        if stopped or self._stops.matched:
            self.finish("stop")
        elif last:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        text, stop = "".join(self._pieces), self._stops.matched
        self.choice = Choice(self.index, text, self.tokens, self._logprobs, reason, stop)
        self.request.events.append(Finished(self.choice))
