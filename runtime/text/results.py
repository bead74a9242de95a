"""Pairs tool calls with their results, whatever a client's trimming and interruptions left of them.

Invariant: each call is followed by exactly one result, in the calls' order, and no text is lost. A
result moves only among the messages since the last answer, so earlier prompts keep their start.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import groupby

from woodstar.runtime.text.turns import RESULT_TAGS, Turn

NO_RESULT = "(The call has no result.)"


def pair_results(chat: Iterable[Turn]) -> list[Turn]:
    """A result that answers no call becomes a user's turn, and a call with none gets a note."""
    paired: list[Turn] = []
    answers: list[Turn] = []
    for is_answer, run in groupby(chat, lambda turn: turn["role"] == "assistant"):
        if is_answer:
            answers = list(run)
        else:
            others = [{k: v for k, v in turn.items() if k != "tool_calls"} for turn in run]
            paired += _exchange(answers, others)
            answers = []
    return paired + list(_exchange(answers, []))


def results_from_user(chat: Iterable[Turn]) -> Iterator[Turn]:
    opening, closing = RESULT_TAGS
    for is_result, turns in groupby(chat, lambda turn: turn["role"] == "tool"):
        if is_result:
            results = (f"{opening}\n{turn['content']}\n{closing}" for turn in turns)
            yield {"role": "user", "content": "\n".join(results)}
        else:
            yield from turns


def _exchange(answers: list[Turn], others: list[Turn]) -> Iterator[Turn]:
    """Some clients send one reply as several messages, and the results of all after the last."""
    named = {_id(turn, "tool_call_id") for turn in others if turn["role"] == "tool"}
    last = len(answers) - 1
    first = next((at for at, answer in enumerate(answers) if named & set(_ids(answer))), last)
    for answer in answers[:first]:
        yield answer
        yield from _results(_ids(answer), [])
    if answers:
        yield (reply := _joined(answers[first:]))
    yield from _results(_ids(reply) if answers else [], others)


def _results(ids: list[str], others: list[Turn]) -> Iterator[Turn]:
    """One result for each id, and then the other turns. Results with no id go by their order."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, turn in enumerate(others):
        if turn["role"] == "tool":
            places[_id(turn, "tool_call_id")].append(place)
    found = [places[id].popleft() if places[id] else None for id in ids]
    # Calls that came with no id cannot be named, so any result may be theirs.
    spare = places[""] if all(ids) else deque(sorted(p for left in places.values() for p in left))
    found = [spare.popleft() if place is None and spare else place for place in found]
    for at in found:
        yield {"role": "tool", "content": NO_RESULT} if at is None else others[at]
    taken = set(found)
    yield from results_from_user(turn for place, turn in enumerate(others) if place not in taken)


def _joined(answers: list[Turn]) -> Turn:
    if len(answers) == 1:
        return answers[0]
    said, thought = (
        "\n\n".join(filter(None, (answer.get(key) for answer in answers)))
        for key in ("content", "reasoning_content")
    )
    calls = [call for answer in answers for call in answer.get("tool_calls", ())]
    reasoning = {"reasoning_content": thought, "thinking": thought} if thought else {}
    return {**answers[0], "content": said, "tool_calls": calls, **reasoning}


def _ids(answer: Turn) -> list[str]:
    return [_id(call, "id") for call in answer.get("tool_calls", ())]


def _id(holder: Turn, key: str) -> str:
    return "" if holder.get(key) is None else str(holder[key])
