"""Replays of one recording over several budgets and policies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from woodstar.pager.replay import BOUND, Outcome, replay
from woodstar.pager.routings import Routing
from woodstar.runtime.options import format_size, parse_size
from woodstar.tools.reports.tables import Rows
from woodstar.traces.errors import WoodstarError

SHARES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)
POLICIES = ("default", "lru", "lfu", BOUND)


@dataclass(frozen=True)
class Budget:
    label: str
    capacities: Mapping[int, int]  # the expert cache's size from each step on

    @property
    def capacity(self) -> int:
        return self.capacities[max(self.capacities)]


@dataclass(frozen=True)
class Trial:
    budget: Budget
    share: float  # of all experts
    policy: str
    outcome: Outcome

    def as_json(self, disk_rates: Sequence[float]) -> dict[str, Any]:
        outcome = self.outcome
        return {
            "budget": self.budget.label,
            "capacity": self.budget.capacity,
            "share": self.share,
            "policy": self.policy,
            "hit_rate": outcome.hit_rate,
            "decode_hit_rate": outcome.decode_hit_rate,
            **asdict(outcome),
            "ceilings": [
                {"disk_bytes_per_s": rate, "tokens_per_s": outcome.tokens_per_second(rate)}
                for rate in disk_rates
            ],
        }


def cache_budget(routing: Routing, size: str) -> Budget:
    """`size` is the expert cache's, as `4GiB` or as `25%` of all experts."""
    try:
        share = float(size.strip().removesuffix("%")) / 100 if "%" in size else None
        capacity = (
            parse_size(size) if share is None else round(share * routing.geometry.full_capacity)
        )
    except (OverflowError, ValueError):
        raise WoodstarError(f"{size!r} is not a share: write one like 25%") from None
    return Budget(f"cache {format_size(capacity)}", {0: capacity})


def ram_budget(routing: Routing, size: str) -> Budget:
    """All that `size` adds to the recorded budget goes to the expert cache."""
    recorded = routing.settings.get("budget")
    if not isinstance(recorded, int) or not routing.capacities:
        raise WoodstarError("This recording has no RAM budget: give the cache's size with --cache")
    if routing.dense_bytes:
        raise WoodstarError(
            "This run paged dense layers, which other budgets would change: "
            "see `woodstar plan`, or give the expert cache's size with --cache"
        )
    largest, offered = max(routing.capacities.values()), routing.settings.get("shared_bytes")
    if largest >= routing.geometry.full_capacity and isinstance(offered, int):
        recorded -= max(0, offered - largest)  # what the run left unused
    extra = parse_size(size) - recorded
    capacities = {step: capacity + extra for step, capacity in routing.capacities.items()}
    smallest = routing.geometry.smallest_capacity
    if largest + extra < smallest:
        least = format_size(recorded - largest + smallest)
        raise WoodstarError(f"{size} leaves no room for experts: this run needs {least}")
    capacities = {step: max(capacity, smallest) for step, capacity in capacities.items()}
    return Budget(f"RAM {format_size(parse_size(size))}", capacities)


def usual_budgets(routing: Routing) -> list[Budget]:
    geometry = routing.geometry
    shares = [s for s in SHARES if s * geometry.full_capacity >= geometry.smallest_capacity]
    budgets = [cache_budget(routing, f"{share:%}") for share in shares]
    if routing.capacities:
        budgets.append(Budget("as recorded", routing.capacities))
    return sorted(budgets, key=lambda budget: budget.capacity)


def sweep(routing: Routing, budgets: Sequence[Budget], policies: Sequence[str]) -> Iterator[Trial]:
    for budget in budgets:
        share = min(1.0, budget.capacity / routing.geometry.full_capacity)
        for policy in policies:
            yield Trial(budget, share, policy, replay(routing, budget.capacities, policy))


def hit_rate(outcome: Outcome) -> float:
    """The hit rate of decode, or of prefill if the recording has no decode."""
    return outcome.decode_hit_rate if outcome.decode_tokens else outcome.hit_rate


def trial_rows(trials: Sequence[Trial], disk_rates: Sequence[float]) -> Rows:
    """A row for each budget: every policy's hit rate, then what the first policy would read."""
    policies = list(dict.fromkeys(trial.policy for trial in trials))
    speeds = (f"tok/s at {rate / 1e9:.3g} GB/s" for rate in disk_rates)
    rows: Rows = [["Budget", "Share", *policies, "Read a token", *speeds]]
    for start in range(0, len(trials), len(policies)):
        group = trials[start : start + len(policies)]
        first, tokens = group[0], group[0].outcome.decode_tokens
        ceilings = (first.outcome.tokens_per_second(rate) for rate in disk_rates)
        rows.append(
            [
                first.budget.label,
                f"{first.share:.0%}",
                *(f"{hit_rate(trial.outcome):.1%}" for trial in group),
                format_size(first.outcome.decode_bytes / tokens) if tokens else "-",
                *(f"{ceiling:,.1f}" if ceiling else "-" for ceiling in ceilings),
            ]
        )
    return rows
