"""A trace boiled down in one pass, in memory that does not grow with its length."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from woodstar.traces.columns import Table, Tables
from woodstar.traces.events import NO_REQUEST, Read, RequestStart
from woodstar.traces.file import Trace
from woodstar.traces.totals import PHASES, REQUESTS_KEPT, Counts, Totals

LATENCY_EDGES_S = np.logspace(-6, 2, 8 * 20 + 1)
CAUSES = ("demand", "prefetch", "warm", "ahead")
ADVICE = {
    "disk": "more RAM or a faster disk would help; `woodstar trace replay` says by how much",
    "compute": "more or faster cores would help more than RAM or a faster disk",
    "rest": "that is sampling, scheduling and waiting for the client",
}


class Summary:
    def __init__(self, path: Path) -> None:
        self.trace, self.totals, self.events = Trace(path), Totals(), 0
        self.prompt_tokens: dict[int, int] = {}  # by request
        self.latencies = {cause: np.zeros(len(LATENCY_EDGES_S) - 1, np.int64) for cause in CAUSES}
        self.disk_busy_s = 0.0  # with at least one read in flight
        self._depth_sum, self._busy_until = 0, 0.0
        for batch in self.trace.batches():
            self._add(batch)

    @property
    def phases(self) -> dict[str, Counts]:
        """The phases in which anything was computed, read or written."""
        phases = self.totals.by_phase.items()
        return {name: c for name, c in phases if c.tokens or c.reads or c.kv_bytes_written}

    @property
    def requests(self) -> list[int]:
        return sorted(self.totals.by_request.keys() - {NO_REQUEST})

    @property
    def disk_rate(self) -> float | None:
        """Bytes a second of expert and dense reads, which are all that `disk_busy_s` times."""
        counts = self.totals.overall()
        read = counts.expert_bytes_read + counts.dense_bytes_read
        return read / self.disk_busy_s if read and self.disk_busy_s else None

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

    def verdict(self) -> str:
        counts = self.totals.overall()
        if (cause := bottleneck(counts)) is None:
            return "The trace holds no finished step."
        doing = {"disk": "waiting for the disk", "compute": "computing", "rest": "between steps"}
        share = _seconds(counts)[cause] / counts.seconds
        return f"Bottleneck: {cause}. {share:.0%} of the time went {doing[cause]}: {ADVICE[cause]}."

    def warnings(self) -> list[str]:
        trace, notes = self.trace, caveats(self.trace.settings)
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
            "requests": [
                {"request": request, "prompt_tokens": self.prompt_tokens.get(request)}
                | _describe(totals.request(request))
                for request in self.requests
            ],
            "layers": {name: totals.by_layer(name).tolist() for name in totals.by_expert},
            "dense_bytes_by_layer": dict(sorted(totals.dense_by_layer.items())),
        }

    def _add(self, batch: Tables) -> None:
        self.totals.add(batch)
        self.events += sum(len(table["time"]) for table in batch.values())
        if starts := batch.get(RequestStart):
            requests, tokens = starts["request"].tolist(), starts["prompt_tokens"].tolist()
            self.prompt_tokens.update(zip(requests, tokens, strict=True))
            while len(self.prompt_tokens) > REQUESTS_KEPT:
                del self.prompt_tokens[next(iter(self.prompt_tokens))]
        if reads := batch.get(Read):
            self._add_reads(reads)

    def _add_reads(self, reads: Table) -> None:
        seconds = np.clip(reads["time"] - reads["started"], *LATENCY_EDGES_S[[0, -1]])
        for cause, histogram in self.latencies.items():
            histogram += np.histogram(seconds[reads["cause"] == cause], LATENCY_EDGES_S)[0]
        self._depth_sum += int(reads["depth"].sum())
        order = np.argsort(reads["started"])
        starts, ends = reads["started"][order], reads["time"][order]
        covered = np.maximum.accumulate(np.append(self._busy_until, ends))
        self.disk_busy_s += float((ends - np.maximum(starts, covered[:-1])).clip(0).sum())
        self._busy_until = float(covered[-1])


def caveats(settings: dict[str, Any]) -> list[str]:
    """Synthetic weights carry a label, which goes wherever their figures do."""
    return [f"Weights: {settings['weights']}"] if settings.get("weights") else []


def _seconds(counts: Counts) -> dict[str, float]:
    return {"disk": counts.disk_wait_s, "compute": counts.compute_s, "rest": counts.rest_s}


def bottleneck(counts: Counts) -> str | None:
    seconds = _seconds(counts)
    return max(seconds, key=seconds.__getitem__) if counts.seconds else None


def _describe(counts: Counts) -> dict[str, Any]:
    derived = {"hit_rate": counts.hit_rate, "seconds": counts.seconds}
    return {"bottleneck": bottleneck(counts)} | derived | asdict(counts)
