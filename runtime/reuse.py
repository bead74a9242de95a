"""Where state waits between requests: the prefix cache, callers' branches, and the disk.

All of it is a cache. State is written through to the store when it leaves a sample, so dropping it
from RAM costs a load, and losing it altogether costs a prefill. Only the compute thread calls.
"""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

from woodstar.kv.keys import common_prefix, token_of
from woodstar.kv.pool import PagePool
from woodstar.kv.prefix import PrefixCache
from woodstar.kv.resume import Transfer
from woodstar.kv.state import State
from woodstar.kv.store import Store
from woodstar.runtime.events import Divergence
from woodstar.runtime.request import Branch, Request
from woodstar.runtime.text import Tokenizer

log = logging.getLogger("woodstar")

_KEPT_SNAPSHOTS = 3  # by a state: before and after its prompt's last id, and its turn's end
_QUOTED = 12  # tokens of each side in a divergence report


class Reuse:
    def __init__(self, pool: PagePool, store: Store | None, enabled: bool, idle_pages: int) -> None:
        """The cache keeps `idle_pages`, or the latest sequence if that is longer."""
        self.pool, self.enabled = pool, enabled
        self.cache = PrefixCache(pool)
        self.branches: dict[Branch, None] = {}  # those that have state, oldest first
        self.problems: deque[str] = deque(maxlen=1)  # of background saves, for the next result
        self._store, self._idle_pages = store, idle_pages
        self._writer = ThreadPoolExecutor(1, "woodstar-writer")
        self._writes: deque[Future[Transfer]] = deque()  # each holds a state until it is done

    def match(self, request: Request, keys: list[int]) -> State:
        """A new state with the longest prefix that RAM holds, leaving a position to feed."""
        state = self.cache.match(keys) if request.logits is None else State(self.pool)
        if request.source and (kept := request.source.state):
            # Tainted keys match here alone: a request inherits its source's embeddings.
            whole = keys[: len(kept)] == kept.keys
            shared = len(kept) if whole else common_prefix(kept.keys, keys)
            twin = kept.fork()
            if twin.truncate(min(shared, len(keys) - 1)) > len(state):
                state, twin = twin, state
            twin.release()
        return state

    def load(self, request: Request, state: State, keys: list[int]) -> None:
        """Extend a state, which has reserved room for `keys`, with what the disk holds of them."""
        loads = [request.conversation.load(state, keys, request.id)] if request.conversation else []
        if self._store and request.logits is None:
            loads.append(self._store.restore(state, keys, request.id))
        request.warnings += [done.problem for done in loads if done.problem]

    def divergence(self, keys: list[int], cached: int, tokenizer: Tokenizer) -> Divergence | None:
        found = self.cache.divergence(keys)
        if found is None or found.position < cached:
            return None
        known, prompt = (
            tokenizer.decode(map(token_of, side[:_QUOTED]))
            for side in (found.cached, keys[found.position : found.position + _QUOTED])
        )
        return Divergence(found.position, known, prompt)

    def publish(self, request: Request, state: State, *, save: bool = False) -> None:
        """Snapshot a state and offer it to other requests. What it lets go of is saved first."""
        state.snapshot()
        if self.enabled:
            self.cache.insert(state)
        if save or len(state.snapshots) > _KEPT_SNAPSHOTS:
            self.save(request, state)
        state.drop_snapshots(_KEPT_SNAPSHOTS)
        if state.snapshots:  # or a long prompt's would take the experts' memory
            self._trim(self._spare(state))

    def save(self, request: Request, state: State) -> None:
        """Have the store write a fork of the state, unless a named file will."""
        if self._store and state and not request.conversation:
            write = self._writer.submit(self._write, self._store, state.fork(), request.id)
            request.saves.append(self._watch(write))

    def retire(self, request: Request, state: State, branch: Branch | None = None) -> None:
        """Take over a state that has left its sample."""
        state.truncate(len(state))  # gives back what it had reserved
        self.publish(request, state, save=True)
        spare = self._spare(state)
        if branch and state:
            self.keep(branch, state)
        else:
            state.release()
        self._trim(spare)

    def commit(self, request: Request) -> None:
        """Hand an ended request to its `commit`, on the writer's thread."""
        if commit := request.commit:
            kept = request.target and request.target.state
            state = kept.fork() if kept else State(self.pool)

            def write() -> Transfer:
                try:
                    return commit(request, state)
                finally:
                    state.release()

            request.committed = self._watch(self._writer.submit(write))

    def keep(self, branch: Branch, state: State | None) -> None:
        """Put `state` in place of what the branch held."""
        if branch.state is not None:
            branch.state.release()
            del self.branches[branch]
        branch.state = state
        if state is not None:
            self.branches[branch] = None

    def free(self, pages: int) -> bool:
        """Give up idle state, cheapest loss first, until the pool has that many free pages."""
        while self.pool.free_pages < pages:
            if self.cache.evict(pages - self.pool.free_pages):
                continue
            if self._writes:
                wait([self._writes.popleft()])
            elif self.branches:
                self.keep(next(iter(self.branches)), None)
            else:
                return False
        return True

    def flusher(self) -> Callable[[], object]:
        """A call, for another thread, that waits for the writes that have begun."""
        return partial(wait, list(self._writes))

    def close(self) -> None:
        self._writer.shutdown()
        for branch in list(self.branches):
            self.keep(branch, None)
        self.cache.clear()

    def _spare(self, latest: State) -> int:
        snapshots = _KEPT_SNAPSHOTS * self.pool.layout.carried_pages
        return max(self._idle_pages, len(latest.pages) + snapshots)

    def _trim(self, spare: int) -> None:
        if self.pool.used_pages > spare:
            self.cache.evict(self.cache.idle_pages - spare)

    def _watch(self, write: Future[Transfer]) -> Future[Transfer]:
        while self._writes and self._writes[0].done():
            self._writes.popleft()
        self._writes.append(write)
        return write

    def _write(self, store: Store, state: State, request: int) -> Transfer:
        try:
            done = store.save(state, request)
        except Exception as error:  # nobody awaits this, and a failed save fails no request
            done = Transfer(problem=f"the store could not save: {error!r}")
        finally:
            state.release()
        if done.problem:
            log.warning(done.problem)
            self.problems.append(done.problem)
        return done
