"""The scheduler's own record of a request and its sequences. No other thread sees it."""

from woodstar.runtime.events import Choice
from woodstar.runtime.scheduling.messages import Ended, Request


class SequenceGroup:
    """The sequences of one request, which share its prompt."""

    def __init__(self, request: Request, chunk: int) -> None:
        self.request = request
        self.sequences = [Sequence(self, index) for index in range(len(request.answers))]
        self.chunk = chunk  # the most of its prompt in one step
        self.target = request.target  # None once the caller has forgotten that branch
        self.next_logits = request.logits_from  # None once the caller has all that it wants
        self.cached: int | None = None  # the length of the known prefix, once that is found
        self.untaken = 0  # reports that the caller has yet to take
        self.cancelled = False
        self.outcome = Ended()

    @property
    def paused(self) -> bool:
        return self.untaken >= self.request.backlog


class Sequence:
    """The prompt, then one sample's tokens. Whatever its state lacks of them is fed next."""

    def __init__(self, group: SequenceGroup, index: int) -> None:
        self.group, self.index, self.answer = group, index, group.request.answers[index]
        self.age = group.request.id, index
        self.choice: Choice | None = None  # set when it has finished
        self.marks: set[int] = set()  # lengths at which carried state is worth a snapshot

    def __len__(self) -> int:
        return len(self.group.request.keys) + len(self.answer.tokens)

    def keys(self, start: int = 0, stop: int | None = None) -> list[int]:
        prompt = self.group.request.keys
        end = None if stop is None else max(stop - len(prompt), 0)
        return prompt[start:stop] + self.answer.tokens[max(start - len(prompt), 0) : end]

    def through_first_wanted(self) -> list[int]:
        """Its keys up to the first whose logits are needed. All but that last may be reused."""
        first = self.group.next_logits
        return self.keys(0, None if first is None else first + 1)
