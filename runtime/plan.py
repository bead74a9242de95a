"""The memory plan: how one budget is divided, worked out from a checkpoint's headers."""

from dataclasses import dataclass
from pathlib import Path

from woodstar.runtime.options import DEFAULT_MODEL, Options


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Sizes are in bytes. budget = runtime_bytes + dense_bytes + shared_bytes."""

    model: str
    family: str
    budget: int
    smallest_budget: int
    runtime_bytes: int  # interpreter, kernels, tokenizer, fixed scratch and slack
    dense_bytes: int  # weights that stay resident
    shared_bytes: int  # experts have all of this that KV and a step's scratch are not using
    expert_bytes: int  # all routed experts
    cache_share: float  # the share of them that is cached while there is little KV
    position_bytes: int  # KV for one token
    context: int
    model_context: int
    chunk: int
    threads: int
    reader: str  # "mmap" or "direct"
    token_bytes: int  # expert weights that one token uses
    token_read_bytes: int  # expected reads for a decoded token, if routing were uniform

    def tokens_per_second(self, disk_rate: float) -> float:
        """The decode speed to expect from a disk that reads `disk_rate` bytes a second."""
        raise NotImplementedError


def plan_model(model: str | Path = DEFAULT_MODEL, options: Options | None = None) -> Plan:
    """Plan without reading or downloading weights. Refuses a budget that is too small."""
    raise NotImplementedError
