"""Sums of events by request, phase, layer and expert. Live runs and trace files share this code."""

from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woodstar.traces.columns import Table, Tables, number_texts
from woodstar.traces.events import (
    DENSE,
    PHASES,
    TABLE_ROWS,
    Call,
    Draft,
    EmbeddingRead,
    Event,
    Evict,
    Hashed,
    KvLoad,
    KvReuse,
    KvSave,
    Phase,
    Prefetch,
    Read,
    Reroute,
    Route,
    Stall,
    Step,
    Upload,
)

REQUESTS_KEPT = 10_000  # a server runs for ever, so older requests stay only in the overall sums


@dataclass(slots=True)
class Counts:
    tokens: int = 0  # without the drafts that were rejected
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    open_routes: int = 0  # those that a preference for cached experts could have changed
    changed_routes: int = 0
    expert_hits: int = 0
    expert_misses: int = 0
    expert_bytes_read: int = 0
    dense_bytes_read: int = 0
    embedding_bytes_read: int = 0
    hashed_bytes_read: int = 0
    physical_bytes_read: int = 0
    reads: int = 0
    evictions: int = 0
    prefetch_used_bytes: int = 0
    prefetch_wasted_bytes: int = 0
    stalls: int = 0
    compute_s: float = 0.0
    disk_wait_s: float = 0.0
    rest_s: float = 0.0
    paging_s: float = 0.0
    kv_tokens_reused: int = 0
    kv_bytes_read: int = 0
    kv_bytes_written: int = 0
    uploads: int = 0
    bytes_uploaded: int = 0
    network_bytes: int = 0
    network_wait_s: float = 0.0  # for other machines; it is part of `disk_wait_s`
    embedding_wait_s: float = 0.0  # for rows of tables, which is another part

    @property
    def hit_rate(self) -> float:
        return self.expert_hits / max(1, self.expert_hits + self.expert_misses)

    @property
    def weight_bytes_read(self) -> int:
        return self.expert_bytes_read + self.dense_bytes_read + self.embedding_bytes_read

    @property
    def needed_bytes(self) -> int:
        """What was read of experts and dense layers, without the guesses that were wrong."""
        return max(self.expert_bytes_read - self.prefetch_wasted_bytes, 0) + self.dense_bytes_read

    @property
    def times(self) -> dict[str, float]:
        """The seconds that went to each thing that can be the bottleneck."""
        return {
            "compute": self.compute_s,
            "paging": self.paging_s,
            "disk": max(self.disk_wait_s - self.network_wait_s, 0),
            "network": self.network_wait_s,
            "rest": self.rest_s,
        }

    @property
    def seconds(self) -> float:
        return sum(self.times.values())

    @property
    def bottleneck(self) -> str | None:
        return max(self.times, key=self.times.__getitem__) if self.seconds else None

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


_TYPE_OF = {name: type(zero) for name, zero in asdict(Counts()).items()}


def _amounts(kind: type[Event], table: Table) -> dict[str, NDArray[Any] | None]:
    """What each event adds to which of `Counts`' fields. None adds one."""
    if kind is Route:
        return {"expert_hits": table["hits_count"], "expert_misses": table["misses_count"]}
    if kind is Read:
        return {
            "reads": None,
            "expert_bytes_read": table["length"] * (table["expert"] != DENSE),
            "dense_bytes_read": table["length"] * (table["expert"] == DENSE),
            "physical_bytes_read": table["physical"],
        }
    if kind is EmbeddingRead:
        return {"embedding_bytes_read": table["length"], "physical_bytes_read": table["physical"]}
    if kind is Upload:
        return {"uploads": table["count"], "bytes_uploaded": table["length"]}
    if kind is Call:
        moved = table["sent"] + table["received"]
        return {"network_bytes": moved, "network_wait_s": table["waited_s"]}
    if kind is Hashed:
        return {"hashed_bytes_read": table["length"], "physical_bytes_read": table["physical"]}
    if kind is Prefetch:
        return {
            "prefetch_used_bytes": table["length"] * table["used"],
            "prefetch_wasted_bytes": table["length"] * ~table["used"],
        }
    if kind is Step:
        times = ("compute_s", "paging_s", "disk_wait_s", "rest_s")
        return {"tokens": table["rows"], **{name: table[name] * table["share"] for name in times}}
    if kind is Draft:
        drafted, accepted = table["drafted"], table["accepted"]
        return {
            "tokens": accepted - drafted,
            "drafted_tokens": drafted,
            "accepted_tokens": accepted,
        }
    if kind is Reroute:
        return {"open_routes": table["routes"], "changed_routes": table["changed"]}
    if kind is KvReuse:
        return {"kv_tokens_reused": table["tokens"]}
    if kind is KvLoad or kind is KvSave:
        return {"kv_bytes_read" if kind is KvLoad else "kv_bytes_written": table["length"]}
    if kind is Stall:
        of_rows = table["expert"] == TABLE_ROWS
        return {"stalls": ~of_rows, "embedding_wait_s": table["seconds"] * of_rows}
    if kind is Evict:
        return {"evictions": None}
    return {}


def _phases(kind: type[Event], table: Table) -> NDArray[np.int64]:
    """Indices into PHASES. State is reused and loaded for a prefill; the rest is background."""
    if "phase" not in table:
        phase = "prefill" if kind in (KvReuse, KvLoad) else "idle"
        return np.full(len(table["time"]), PHASES.index(phase))
    texts, numbers = number_texts(table["phase"])
    return np.array([PHASES.index(text if text in PHASES else "idle") for text in texts])[numbers]


class Totals:
    """`by_expert[name]` is [layers, experts], as far as seen. `by_layer` adds withheld experts."""

    def __init__(self) -> None:
        self.by_phase = {phase: Counts() for phase in PHASES}
        self.by_request: dict[int, dict[Phase, Counts]] = {}
        self.by_expert = {
            name: np.zeros((0, 0), np.int64) for name in ("routed", "hits", "misses", "bytes_read")
        }
        self.dense_by_layer: dict[int, int] = {}  # bytes read
        self._withheld = {name: np.zeros(0, np.int64) for name in self.by_expert}  # by layer

    def overall(self) -> Counts:
        return _total(self.by_phase.values())

    def request(self, request: int, phase: Phase | None = None) -> Counts:
        phases = self.by_request.get(request, {})
        return _total(counts for name, counts in list(phases.items()) if phase in (None, name))

    def by_layer(self, name: str) -> NDArray[np.int64]:
        return np.asarray(self.by_expert[name].sum(axis=1) + self._withheld[name])

    def add(self, batch: Tables) -> None:
        for kind, table in batch.items():
            if amounts := _amounts(kind, table):
                self._add_counts(table["request"] * len(PHASES) + _phases(kind, table), amounts)
        if routes := batch.get(Route):
            for name, column in ("routed", "experts"), ("hits", "hits"), ("misses", "misses"):
                layers = np.repeat(routes["layer"], routes[f"{column}_count"])
                self._add_experts(name, layers, routes[column], np.ones_like(layers))
        if reads := batch.get(Read):
            dense, layers, lengths = reads["expert"] == DENSE, reads["layer"], reads["length"]
            experts = reads["expert"][~dense]
            self._add_experts("bytes_read", layers[~dense], experts, lengths[~dense])
            for layer, length in zip(layers[dense].tolist(), lengths[dense].tolist(), strict=True):
                self.dense_by_layer[layer] = self.dense_by_layer.get(layer, 0) + length
        while len(self.by_request) > REQUESTS_KEPT:
            del self.by_request[next(iter(self.by_request))]

    def _add_counts(
        self, owners: NDArray[np.int64], amounts: dict[str, NDArray[Any] | None]
    ) -> None:
        distinct, groups = np.unique(owners, return_inverse=True)
        sums = {name: np.bincount(groups, values).tolist() for name, values in amounts.items()}
        for group, owner in enumerate(distinct.tolist()):
            request, phase = owner // len(PHASES), PHASES[owner % len(PHASES)]
            own = self.by_request.setdefault(request, {}).setdefault(phase, Counts())
            for name, values in sums.items():
                for counts in own, self.by_phase[phase]:
                    setattr(counts, name, getattr(counts, name) + _TYPE_OF[name](values[group]))

    def _add_experts(
        self, name: str, layers: NDArray[Any], experts: NDArray[Any], amounts: NDArray[Any]
    ) -> None:
        if not len(experts):
            return
        height, width = self.by_expert[name].shape
        growth = (0, max(0, layers.max() + 1 - height)), (0, max(0, experts.max() + 1 - width))
        if growth != ((0, 0), (0, 0)):
            self.by_expert = {key: np.pad(grid, growth) for key, grid in self.by_expert.items()}
            self._withheld = {key: np.pad(sums, growth[0]) for key, sums in self._withheld.items()}
        if (withheld := experts < 0).any():
            np.add.at(self._withheld[name], layers[withheld], amounts[withheld])
            layers, experts, amounts = layers[~withheld], experts[~withheld], amounts[~withheld]
        grid = self.by_expert[name]
        np.add.at(grid.reshape(-1), layers * grid.shape[1] + experts, amounts)


def _total(counts: Iterable[Counts]) -> Counts:
    return sum(counts, Counts())
