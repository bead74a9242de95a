"""The memory that a request holds, as far as it can be known before it runs."""

from typing import NamedTuple

from woodstar.runtime.server.logprobs import IN_MEMORY_BYTES
from woodstar.runtime.server.prompts import Job
from woodstar.runtime.server.scoring import row_type
from woodstar.runtime.server.wire import CHUNK_CHARACTERS

MOST_PROMPTS_AT_ONCE = 32

# Allowances, each above what was measured.
PROMPT_TOKEN_BYTES, ANSWER_TOKEN_BYTES = 56, 192
SAMPLE_BYTES, CHOICE_BYTES = 12 << 10, 4 << 10  # in the engine, and in the writer
SCORE_BYTES, ALTERNATIVE_BYTES = 220, 150  # as the engine returns them, before they are packed


class Footprint(NamedTuple):
    held: int  # from its arrival
    running: int  # more, once it runs
    prompts_at_once: int


def footprint(job: Job, body_bytes: int, capacity: int) -> Footprint:
    """A request's prompts run together as far as a quarter of `capacity` allows."""
    request, samples, top = job.request, job.request.sampling.n, job.request.sampling.top_logprobs
    tokens = sum(map(len, job.prompts))
    held = 2 * body_bytes + PROMPT_TOKEN_BYTES * tokens + CHOICE_BYTES * samples * len(job.prompts)
    running = SAMPLE_BYTES * samples + (job.constraint.held_bytes(samples) if job.constraint else 0)
    written = IN_MEMORY_BYTES + 4 * CHUNK_CHARACTERS if request.logprobs else 0
    if request.scores_prompts:
        written += row_type(top).itemsize * tokens
        running += (SCORE_BYTES + ALTERNATIVE_BYTES * top) * max(map(len, job.prompts))
    at_once = max(min(len(job.prompts), MOST_PROMPTS_AT_ONCE, capacity // 4 // running), 1)
    return Footprint(held, written + at_once * running, at_once)
