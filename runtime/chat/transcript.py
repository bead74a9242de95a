"""A conversation as plain data: its ids, and where each message begins in them.

Some ids have no words on record: those of a store export, of Colibri's turns, or of a file that
was copied without its companion. They cannot be written again, so no edit reaches into them or
before them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

from woodstar.kv.conversation.companion import UNRECORDED, Turn

RAW = "raw"  # the key that marks a user's message as sent with no template

# What a template is shown in place of unrecorded turns. Only the ids that follow it are used.
STAND_IN = ({"role": "user", "content": "?"}, {"role": "assistant", "content": "."})


@dataclass(frozen=True)
class Exchange:
    """A user's message and the model's answer, each with the ids up to the next turn."""

    index: int  # of `asked`, among the transcript's turns
    asked: Turn
    answered: Turn
    question_ids: list[int]
    answer_ids: list[int]

    @property
    def question(self) -> Any:
        """Text, or a list of parts."""
        return self.asked.message["content"]

    @property
    def answer(self) -> str:
        return str(self.answered.message["content"])


@dataclass(frozen=True)
class Transcript:
    """Never changed in place. With no ids it may still hold the system prompt to begin with."""

    ids: list[int]
    turns: list[Turn]

    @classmethod
    def new(cls, system: str | None) -> Self:
        return cls([], [] if system is None else [Turn({"role": "system", "content": system}, 0)])

    @classmethod
    def saved(cls, ids: list[int], turns: Sequence[Turn]) -> Self:
        """What a file holds, with a turn for any ids that come before its first message."""
        unrecorded = turns[0].start if turns else len(ids)
        head = [Turn({"role": UNRECORDED, "content": ""}, 0)] if unrecorded else []
        return cls(ids, [*head, *turns])

    @property
    def system(self) -> list[Turn]:
        """The turn of the system prompt, if there is one."""
        return [turn for turn in self.turns[:1] if turn.message["role"] == "system"]

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [_message(turn) for turn in self.turns if not _is_unrecorded(turn)]

    @property
    def history(self) -> list[dict[str, Any]]:
        """The messages as a template should see them."""
        shown = (STAND_IN if _is_unrecorded(turn) else [_message(turn)] for turn in self.turns)
        return [message for messages in shown for message in messages]

    @cached_property
    def exchanges(self) -> list[Exchange]:
        return [
            Exchange(index, asked, answered, self._ids_of(index), self._ids_of(index + 1))
            for index, (asked, answered) in enumerate(pairwise(self.turns))
            if (asked.message["role"], answered.message["role"]) == ("user", "assistant")
        ]

    @property
    def unrecorded(self) -> list[int]:
        """All the ids that have no transcript."""
        indices = (index for index, turn in enumerate(self.turns) if _is_unrecorded(turn))
        return [id for index in indices for id in self._ids_of(index)]

    @cached_property
    def fixed(self) -> "Transcript":
        """What no edit may change: the system prompt, and all up to the last unrecorded id."""
        ends = [index + 1 for index, turn in enumerate(self.turns) if _is_unrecorded(turn)]
        return self.before(ends[-1]) if ends else Transcript([], self.system)

    @property
    def editable(self) -> list[Exchange]:
        return [each for each in self.exchanges if each.index >= len(self.fixed.turns)]

    def before(self, index: int) -> "Transcript":
        """The conversation as it stood before the turn at `index`."""
        return Transcript(self.ids[: self._start(index)], self.turns[:index])

    def with_answer(self, text: str, ids: Iterable[int]) -> "Transcript":
        answered = Turn({"role": "assistant", "content": text}, len(self.ids))
        return Transcript([*self.ids, *ids], [*self.turns, answered])

    def followed_by(self, other: "Transcript", index: int) -> "Transcript":
        """This, and then the turns of `other` from `index` on, id for id."""
        start = other._start(index)
        shift = len(self.ids) - start
        moved = [Turn(turn.message, turn.start + shift) for turn in other.turns[index:]]
        return Transcript(self.ids + other.ids[start:], self.turns + moved)

    def _start(self, index: int) -> int:
        return self.turns[index].start if index < len(self.turns) else len(self.ids)

    def _ids_of(self, index: int) -> list[int]:
        return self.ids[self._start(index) : self._start(index + 1)]


def _is_unrecorded(turn: Turn) -> bool:
    return bool(turn.message["role"] == UNRECORDED)


def _message(turn: Turn) -> dict[str, Any]:
    return {key: value for key, value in turn.message.items() if key != RAW}
