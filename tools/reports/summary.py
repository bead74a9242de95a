"""A trace boiled down in one pass, in memory that does not grow with its length."""

from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woodstar.pager.routings import initial_capacity
from woodstar.traces.columns import Table, Tables
from woodstar.traces.events import (
    NO_REQUEST,
    PHASES,
    TABLE_ROWS,
    Phase,
    Read,
    RequestEnd,
    RequestStart,
    Resize,
    Stall,
    Step,
)
from woodstar.traces.file import MAX_LAYERS, Trace
from woodstar.traces.totals import REQUESTS_KEPT, Counts, Totals

LATENCY_EDGES_S = np.logspace(-6, 2, 8 * 20 + 1)
CAUSES = ("demand", "prefetch", "warm", "ahead")
STEPS_KEPT = 10_000  # the first ones of each phase, from which a report picks those that it draws


@dataclass(slots=True)
class Turn:
    """What a request's start and end say of it. One that has not ended has only the first."""

    started: float
    prompt_tokens: int
    completion_tokens: int | None = None
    finish_reason: str | None = None
    total_s: float | None = None


class Busy:
    """The time for which at least one read was in flight."""

    def __init__(self) -> None:
        self.seconds = self._until = 0.0

    def add(self, starts: NDArray[np.float64], ends: NDArray[np.float64]) -> None:
        order = np.argsort(starts)
        covered = np.maximum.accumulate(np.append(self._until, ends[order]))
        self.seconds += float((ends[order] - np.maximum(starts[order], covered[:-1])).clip(0).sum())
        self._until = float(covered[-1])


class Summary:
    def __init__(self, path: Path) -> None:
        self.trace, self.totals, self.events = Trace(path), Totals(), 0
        self.turns: dict[int, Turn] = {}  # by request
        self.rows = Counter[str]()  # by phase
        self.step_seconds: dict[str, dict[int, float]] = {"prefill": {}, "decode": {}}
        self.wait_by_layer = np.zeros(MAX_LAYERS)
        self._resized: int | None = None
        self.latencies = {cause: np.zeros(len(LATENCY_EDGES_S) - 1, np.int64) for cause in CAUSES}
        self._busy, self._busy_by_phase = Busy(), {str(phase): Busy() for phase in PHASES}
        self._depth_sum = 0
        for batch in self.trace.batches():
            self._add(batch)

    @property
    def phases(self) -> dict[str, Counts]:
        """The phases in which anything was computed, read or written."""
        phases = self.totals.by_phase.items()
        return {name: c for name, c in phases if c.seconds or c.reads or c.kv_bytes_written}

    @property
    def main_phase(self) -> Phase:
        """The one that took longer, of those with a finished step."""
        prefill, decode = self.totals.by_phase["prefill"], self.totals.by_phase["decode"]
        longer = (prefill.tokens > 0, prefill.seconds) > (decode.tokens > 0, decode.seconds)
        return "prefill" if longer else "decode"

    @property
    def capacity(self) -> int:
        """The expert cache's at the end. One that never changed is only in the settings."""
        return initial_capacity(self.trace.settings) if self._resized is None else self._resized

    @property
    def requests(self) -> list[int]:
        return sorted((self.totals.by_request.keys() | self.turns.keys()) - {NO_REQUEST})

    @property
    def disk_busy_s(self) -> float:
        return self._busy.seconds

    @property
    def disk_rate(self) -> float | None:
        """Bytes a second of expert and dense reads, which are all that `disk_busy_s` times."""
        return _rate(self.totals.overall(), self._busy)

    def disk_rate_in(self, phase: Phase) -> float | None:
        """A phase that read nothing has the whole run's."""
        return _rate(self.totals.by_phase[phase], self._busy_by_phase[phase]) or self.disk_rate

    @property
    def mean_depth(self) -> float:
        return self._depth_sum / max(1, self.totals.overall().reads)

    def latency(self, quantile: float) -> float | None:
        """Seconds from a read's start to its end, to within 6%."""
        running = np.cumsum(sum(self.latencies.values()))
        if not running[-1]:
            return None
        index = np.searchsorted(running, quantile * running[-1])
        return float(np.sqrt(LATENCY_EDGES_S[index] * LATENCY_EDGES_S[index + 1]))

    def warnings(self) -> list[str]:
        trace, notes = self.trace, caveats(self.trace.settings)
        if (counts := self.totals.overall()).open_routes:
            notes.append(f"It changed {counts.changed_routes:,} of {counts.open_routes:,} routes.")
        if not trace.complete:
            notes.append(
                "The trace ends early: its run is still going, was killed, or it is damaged."
            )
        if trace.dropped:
            notes.append(f"{trace.dropped:,} events were dropped because the trace's disk lagged.")
        return notes

    def as_json(self) -> dict[str, Any]:
        totals = self.totals
        return {
            "date": self.trace.date,
            "complete": self.trace.complete,
            "events": self.events,
            "dropped_events": self.trace.dropped,
            "settings": self.trace.settings,
            **_describe(totals.overall()),
            "disk": {
                "busy_s": self.disk_busy_s,
                "bytes_per_s": self.disk_rate,
                "mean_depth": self.mean_depth,
                "latency_s": {f"p{p}": self.latency(p / 100) for p in (50, 90, 99)},
            },
            "phases": {phase: _describe(totals.by_phase[phase]) for phase in PHASES},
            "requests": [self._describe_request(request) for request in self.requests],
            "layers": {name: totals.by_layer(name).tolist() for name in totals.by_expert},
            "dense_bytes_by_layer": dict(sorted(totals.dense_by_layer.items())),
        }

    def _describe_request(self, request: int) -> dict[str, Any]:
        names = "prompt_tokens", "completion_tokens", "finish_reason", "total_s"
        turn = {name: getattr(self.turns.get(request), name, None) for name in names}
        return {"request": request} | turn | _describe(self.totals.request(request))

    def _add(self, batch: Tables) -> None:
        self.totals.add(batch)
        self.events += sum(len(table["time"]) for table in batch.values())
        self._add_turns(batch)
        if steps := batch.get(Step):
            self._add_steps(steps)
        if reads := batch.get(Read):
            self._add_reads(reads)
        if stalls := batch.get(Stall):
            seconds = stalls["seconds"] * (stalls["expert"] != TABLE_ROWS)  # Rows have no layer.
            self.wait_by_layer += np.bincount(stalls["layer"], seconds, MAX_LAYERS)
        if resizes := batch.get(Resize):
            self._resized = int(resizes["capacity"][-1])

    def _add_turns(self, batch: Tables) -> None:
        for request, *start in _rows(batch.get(RequestStart), "request", "time", "prompt_tokens"):
            self.turns[request] = Turn(*start)
        ends = _rows(batch.get(RequestEnd), "request", "time", "completion_tokens", "finish_reason")
        for request, time, tokens, reason in ends:
            if turn := self.turns.get(request):
                turn.completion_tokens, turn.finish_reason = tokens, reason
                turn.total_s = time - turn.started
        while len(self.turns) > REQUESTS_KEPT:
            del self.turns[next(iter(self.turns))]

    def _add_steps(self, steps: Table) -> None:
        for phase, kept in self.step_seconds.items():
            own = (steps["phase"] == phase) & (steps["rows"] > 0)
            self.rows[phase] += int(steps["rows"][own].sum())
            if len(kept) < STEPS_KEPT:
                seconds = pass_seconds(steps)[own]
                kept.update(zip(steps["step"][own].tolist(), seconds.tolist(), strict=True))

    def _add_reads(self, reads: Table) -> None:
        starts, ends = reads["started"], reads["time"]
        seconds = np.clip(ends - starts, *LATENCY_EDGES_S[[0, -1]])
        for cause, histogram in self.latencies.items():
            histogram += np.histogram(seconds[reads["cause"] == cause], LATENCY_EDGES_S)[0]
        self._depth_sum += int(reads["depth"].sum())
        self._busy.add(starts, ends)
        for phase, busy in self._busy_by_phase.items():
            own = reads["phase"] == phase
            busy.add(starts[own], ends[own])


def pass_seconds(step: Any) -> Any:
    """How long a forward pass took, for the fields or the columns of a `Step`."""
    return step["compute_s"] + step["paging_s"] + step["disk_wait_s"]


def caveats(settings: dict[str, Any]) -> list[str]:
    """Synthetic weights and changed routes carry a label, which goes wherever their figures do."""
    labels = {
        "weights": "Run with {}.",
        "prefer_cached": "Run with --prefer-cached {}: its routes depend on the cache that it had.",
    }
    return [label.format(settings[name]) for name, label in labels.items() if settings.get(name)]


def _rows(table: Table | None, *names: str) -> list[tuple[Any, ...]]:
    return list(zip(*(table[name].tolist() for name in names), strict=True)) if table else []


def _rate(counts: Counts, busy: Busy) -> float | None:
    read = counts.expert_bytes_read + counts.dense_bytes_read
    return read / busy.seconds if read and busy.seconds else None


def _describe(counts: Counts) -> dict[str, Any]:
    derived = {"hit_rate": counts.hit_rate, "seconds": counts.seconds}
    return {"bottleneck": counts.bottleneck} | derived | asdict(counts)
