"""Forms each step from all live samples, and runs it: admit, schedule, feed, sample.

Everything here runs on the compute thread; other threads only add to `inbox`. The oldest sample
always has room, since younger ones give theirs up, so pressure delays requests and fails none.
"""

from bisect import insort
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Literal

from woodstar.kv.keys import common_prefix, token_of
from woodstar.kv.layout import PAGE
from woodstar.kv.state import State
from woodstar.runtime.backends.base import Floats
from woodstar.runtime.events import Divergence, Prefilled, Started
from woodstar.runtime.feeding import Feed, feed
from woodstar.runtime.memory import Memory
from woodstar.runtime.models import Model
from woodstar.runtime.plan import LEAST_CHUNK, Plan
from woodstar.runtime.request import Branch, Request, Sample
from woodstar.runtime.reuse import Reuse
from woodstar.runtime.text import ChatFormat
from woodstar.runtime.watch import Abandoned, Watch
from woodstar.traces.events import KvReuse, Phase, RequestEnd, RequestStart

BURST_S = 0.05  # quick tokens go out a few at a time, since each trip to the event loop costs
SNAPSHOT_INTERVAL = 1024  # the most positions between snapshots of carried state
MARKED_TURNS = 2  # of a prompt's last, whose ends get a snapshot


class Scheduler:
    def __init__(
        self,
        model: Model,
        chat_format: ChatFormat,
        plan: Plan,
        memory: Memory,
        reuse: Reuse,
    ) -> None:
        self._model, self._chat_format, self._plan = model, chat_format, plan
        self._memory, self._reuse, self._emit = memory, reuse, memory.pager.hooks.emit
        self._carried = bool(reuse.pool.layout.carried)
        self._requests: list[Request] = []
        self._waiting: list[Sample] = []  # oldest first
        self._given_up: tuple[list[int], int] = [], 0  # a prompt, and its chunk for next time
        self.announce: Callable[[], object] = lambda: None  # tells callers of events in mid-step
        self.running: dict[Sample, State] = {}
        self.inbox: deque[Callable[[], None]] = deque()

    def add(self, request: Request) -> None:
        """Only the first sample is prefilled. The others are forked from it."""
        prompt, chunk = self._given_up
        request.chunk = chunk if request.keys == prompt else self._plan.most_chunk
        self._requests.append(request)
        insort(self._waiting, request.samples[0], key=_age)
        self._emit(RequestStart(request.id, len(request.keys), list(map(token_of, request.keys))))

    def keep(self, sample: Sample, branch: Branch) -> None:
        """Give the branch a fork of the sample's state, if it is running."""
        if state := self.running.get(sample):
            self._reuse.keep(branch, state.fork())

    def run(self) -> bool:
        """Work until callers have something to hear. Returns False if only they can go on."""
        began = previous = perf_counter()
        while (outcome := self._step()) == "streamed" and not self.inbox:
            now = perf_counter()
            if now + (now - previous) > began + BURST_S:
                break
            previous = now
        return outcome != "idle"

    def _step(self) -> Literal["idle", "streamed", "news"]:
        while self.inbox:
            self.inbox.popleft()()
        cancelled = [request for request in self._requests if request.cancelled]
        for request in cancelled:
            self._end(request)
        if self._admit() or cancelled:
            return "news"  # so that callers hear of it before a long step
        if not (ready := self._reserve()):
            self._memory.prepare(rows=0)
            return "idle" if all(sample.request.paused for sample in self._waiting) else "news"
        feeds: dict[Sample, Feed] = {}
        try:
            feeds = self._schedule(ready)  # which moves experts, and so may fail as a read does
            logits = self._feed(feeds)
        except Abandoned:
            self._note_impatience(feeds)
            return "news"
        except Exception as error:
            for request in {sample.request for sample in feeds or ready}:
                self._end(request, error)
            return "news"
        row = 0
        for sample, fed in feeds.items():
            try:
                self._advance(sample, fed, logits[row : (row := row + fed.wanted)])
            except Exception as error:
                self._end(sample.request, error)
        quiet = all(fed.phase == "decode" and each in self.running for each, fed in feeds.items())
        return "streamed" if quiet else "news"

    def _admit(self) -> bool:
        """Give state to waiting samples, oldest first, for as long as there is room."""
        changed = False
        for sample in self._waiting.copy():
            if sample.request.paused or sample.request.done or self._follows(sample):
                continue
            if sum(not other.request.paused for other in self.running) >= self._plan.batch:
                break
            try:
                if not self._start(sample):
                    break
            except Exception as error:
                self._end(sample.request, error)
            changed = True
        return changed

    def _follows(self, sample: Sample) -> bool:
        """Whether a running prefill is on its way through a page or more of this prompt."""
        keys, cache = sample.request.keys, self._reuse.cache
        if not self._reuse.enabled or sample.request.logits is not None:
            return False
        for other, state in self.running.items():
            leader = other.request
            if leader.started and not other.tokens and not leader.paused and state.exact:
                shared = common_prefix(leader.keys, keys[:-1])
                worthwhile = shared >= leader.started.cached_tokens + PAGE
                if worthwhile and shared > max(len(state), cache.lookup(keys)):
                    other.marks.add(shared)
                    return True
        return False

    def _start(self, sample: Sample) -> bool:
        """Find the longest known prefix and reserve the rest, unless others hold the room."""
        began, request, keys = perf_counter(), sample.request, sample.keys()
        state = self._reuse.match(request, keys)
        in_memory = len(state)
        paused = [other for other in self.running if other.request.paused]
        if not self._make_room(request, state, len(keys) - in_memory, paused) and self.running:
            state.release()
            return False
        self._waiting.remove(sample)
        self.running[sample] = state
        self._memory.reserve(state, len(keys) - in_memory)
        self._reuse.load(request, state, keys)
        if request.started is None:
            request.started_at = began
            divergence = self._reuse.divergence(keys, len(state), self._chat_format.tokenizer)
            request.started = Started(len(keys), len(state), len(state) - in_memory, divergence)
            request.events.append(request.started)
            self._emit(KvReuse(request.id, len(state)))
            if self._carried:
                sample.marks |= self._branch_points(keys, divergence)
        return True

    def _branch_points(self, keys: list[int], divergence: Divergence | None) -> set[int]:
        """Where later prompts are likely to leave this one.

        The same prompt again feeds its last id. Templates rewrite what follows the last turn once
        it is history, and users edit that turn. Where one prompt has branched, more may.
        """
        turn_ends = [at for at, key in enumerate(keys) if key in self._chat_format.turn_ends]
        return {len(keys) - 1, *turn_ends[-MARKED_TURNS:], divergence.position if divergence else 0}

    def _reserve(self) -> list[Sample]:
        """The samples that can run, each with room for all that it has yet to feed."""
        ready: list[Sample] = []
        rest = sorted(self.running, key=lambda sample: (sample.request.paused, _age(sample)))
        while rest and len(ready) < self._plan.batch and not rest[0].request.paused:
            sample = rest.pop(0)
            if (state := self.running.get(sample)) is None:
                continue
            count = sample.length - len(state)
            if not self._make_room(sample.request, state, count, rest) and ready:
                self._preempt(sample)
                break
            try:
                self._memory.reserve(state, count)
                ready.append(sample)
            except Exception as error:
                self._end(sample.request, error)
        return [sample for sample in ready if sample in self.running]

    def _make_room(self, request: Request, state: State, count: int, victims: list[Sample]) -> bool:
        """Free the pages for `count` more positions, preempting `victims` from the last."""
        while (pages := state.pages_needed(count)) and not self._reuse.free(pages):
            if self._reuse.pool.free_pages >= state.pages_needed(count):
                break  # whoever shared its last page has let go, so no copy is needed
            if len(state.snapshots) > 1:
                self._reuse.save(request, state)
                state.drop_snapshots(keep=1)
            elif victims:
                self._preempt(victims.pop())
            else:
                return False
        return True

    def _preempt(self, sample: Sample) -> None:
        self._reuse.retire(sample.request, self.running.pop(sample))
        insort(self._waiting, sample, key=_age)

    def _schedule(self, ready: list[Sample]) -> dict[Sample, Feed]:
        """A row for each stream, then a chunk of prompts, shortest first."""
        unfed = {sample: sample.length - len(self.running[sample]) for sample in ready}
        streams = [sample for sample in ready if sample.tokens and unfed[sample] == 1]
        counts = dict.fromkeys(streams, 1)
        prompts = sorted(
            (sample for sample in ready if sample not in counts), key=unfed.__getitem__
        )
        scoring = any(sample.request.logits is not None for sample in prompts)
        if prompts:
            chunk = self._plan.chunk_beside_streams if streams else self._plan.most_chunk
            room = max(self._memory.most_rows(len(streams) + chunk, scoring) - len(streams), 1)
            for sample in prompts:
                if count := min(room, sample.request.chunk, unfed[sample]):
                    counts[sample] = count
                    room -= count
        self._memory.prepare(sum(counts.values()), scoring)
        if self._carried and self._reuse.enabled:
            counts |= {s: self._reserve_snapshots(s, counts[s]) for s in prompts if s in counts}
        return {sample: self._next_feed(sample, count) for sample, count in counts.items()}

    def _reserve_snapshots(self, sample: Sample, count: int) -> int:
        """How many positions to feed. A chunk ends early only at a snapshot that has no room.

        Each chunk reads the experts again, so snapshots are taken inside it where they can be.
        """
        state, pool = self.running[sample], self._reuse.pool
        start, end = len(state), len(state) + count
        for mark in sorted({*sample.marks, *range(0, end, SNAPSHOT_INTERVAL)}):
            if start < mark < end:
                self._reuse.cache.evict(pool.layout.carried_pages - pool.free_pages)
                if not self._memory.reserve_snapshot(state, mark):
                    return mark - start
        return count

    def _next_feed(self, sample: Sample, count: int) -> Feed:
        request, state = sample.request, self.running[sample]
        end = len(state) + count
        if request.logits is not None:
            wanted = min(max(end - request.scored, 0), count)
        else:
            wanted = int(end == sample.length and request.max_tokens > 0)
        phase: Phase = "decode" if sample.tokens and count == wanted else "prefill"
        keys = sample.keys(len(state), end)
        return Feed(request.id, phase, state, keys, wanted, request.embeddings)

    def _feed(self, feeds: dict[Sample, Feed]) -> Floats:
        watch = Watch(feeds, self._plan.layers, self.announce)
        return feed(self._model, self._memory.pager, list(feeds.values()), watch)

    def _note_impatience(self, feeds: dict[Sample, Feed]) -> None:
        """A client that times out within a chunk and asks again must get further each time."""
        for sample, fed in feeds.items():
            if sample.request.cancelled and len(fed.keys) > LEAST_CHUNK:
                self._given_up = sample.request.keys, max(len(fed.keys) // 4, LEAST_CHUNK)

    def _advance(self, sample: Sample, fed: Feed, logits: Floats) -> None:
        """Take a sample past what it has just fed."""
        request, state = sample.request, fed.state
        if request.done:
            return
        prefilling = not sample.tokens
        if fed.phase == "prefill" or (self._carried and len(state) % SNAPSHOT_INTERVAL == 0):
            self._reuse.publish(request, state)
        if request.logits is not None:
            request.logits.append(logits)
            request.scored += len(logits)
        elif prefilling:
            request.events.append(Prefilled(len(state), sample.length))
        if len(state) < sample.length:
            return
        samples = request.samples if prefilling else [sample]
        if prefilling:
            request.prefilled_at = perf_counter()
            self.running |= {other: state.fork() for other in samples[1:]}
        for each in samples:
            if request.max_tokens:
                each.advance(logits[0])
            else:
                each.finish("length")
            if each.choice:
                self._retire(each)
        if sample.choice and all(each.choice for each in request.samples):
            self._end(request)

    def _retire(self, sample: Sample) -> None:
        request = sample.request
        if (state := self.running.pop(sample, None)) is not None:
            self._reuse.retire(request, state, request.target if sample.index == 0 else None)
        elif sample in self._waiting:
            self._waiting.remove(sample)

    def _end(self, request: Request, error: Exception | None = None) -> None:
        """Let go of a request that is finished, cancelled or failed. What it computed is kept."""
        request.ended_at, request.error = perf_counter(), error
        for sample in request.samples:
            self._retire(sample)
            if sample.choice is None and error is None:
                sample.finish("cancelled")
        if error is None:
            self._reuse.commit(request)
        while self._reuse.problems:
            request.warnings.append(self._reuse.problems.pop())
        self._requests.remove(request)
        first, count = request.samples[0], sum(len(sample.tokens) for sample in request.samples)
        reason = first.choice.finish_reason if first.choice and not error else "error"
        self._emit(RequestEnd(request.id, count, reason, first.tokens))
        request.done = True


def _age(sample: Sample) -> tuple[int, int]:
    return sample.request.id, sample.index
