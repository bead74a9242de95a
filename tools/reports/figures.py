"""The figures of a phase, and how each kind of number is written.

A counter that is added to `Counts` shows by itself, under its own name, whenever it is not zero.
A line in `_FIGURES` gives it a better label and place.
"""

from collections.abc import Callable
from dataclasses import fields
from operator import attrgetter
from typing import NamedTuple, Self

from woodstar.runtime.advice import format_speed
from woodstar.tools.console import format_rate
from woodstar.traces.sizes import format_size
from woodstar.traces.totals import Counts


class Cell(str):
    """A number as it is written, which still sorts by its `value`."""

    value: float | None

    def __new__(cls, value: float | None, spell: Callable[[float], str]) -> Self:
        cell = super().__new__(cls, "-" if value is None else spell(value))
        cell.value = value
        return cell


def number(value: float | None) -> Cell:
    return Cell(value, "{:,.0f}".format)


def size(value: float | None) -> Cell:
    return Cell(value, format_size)


def seconds(value: float | None) -> Cell:
    return Cell(value, lambda s: f"{s * 1e3:.1f} ms" if 0 < s < 0.1 else f"{s:,.2f} s")


def percent(value: float | None) -> Cell:
    return Cell(value, "{:.1%}".format)


def speed(value: float | None) -> Cell:
    return Cell(value, format_speed)


def rate(value: float | None) -> Cell:
    return Cell(value, format_rate)


def hit_rate(counts: Counts) -> Cell:
    return percent(counts.hit_rate if counts.expert_hits or counts.expert_misses else None)


def tokens_per_second(counts: Counts) -> Cell:
    return speed(counts.tokens / counts.seconds if counts.tokens and counts.seconds else None)


def read_per_token(counts: Counts) -> Cell:
    return size(counts.weight_bytes_read / counts.tokens if counts.tokens else None)


class Figure(NamedTuple):
    label: str
    of: Callable[[Counts], Cell]
    field: str = ""  # of `Counts`, if it shows one
    always: bool = True  # or only where it is not zero


def _plain(label: str, field: str, always: bool = True) -> Figure:
    spell = size if "bytes" in field else seconds if field.endswith("_s") else number
    return Figure(label, lambda counts: spell(attrgetter(field)(counts)), field, always)


def _time(label: str, field: str) -> Figure:
    def of(counts: Counts) -> Cell:
        value = getattr(counts, field) if counts.seconds else None
        return Cell(value, lambda own: f"{seconds(own)} ({own / counts.seconds:.0%})")

    return Figure(label, of, field)


_FIGURES = [
    _plain("Tokens fed", "tokens"),
    Figure("Tokens a second", tokens_per_second),
    _time("Computing", "compute_s"),
    _time("In the pager", "paging_s"),
    _time("Waiting for disk", "disk_wait_s"),
    _plain("  for embedding rows", "embedding_wait_s", always=False),
    _plain("  for other machines", "network_wait_s", always=False),
    _time("Between steps", "rest_s"),
    Figure("Hit rate", hit_rate, "expert_hits"),
    _plain("Experts missed", "expert_misses"),
    _plain("Bytes requested", "weight_bytes_read"),
    _plain("  of dense layers", "dense_bytes_read", always=False),
    _plain("  of embedding rows", "embedding_bytes_read", always=False),
    Figure("  for each token", read_per_token),
    _plain("Bytes from the device", "physical_bytes_read"),
    _plain("Prefetched and used", "prefetch_used_bytes", always=False),
    _plain("Prefetched and wasted", "prefetch_wasted_bytes", always=False),
    _plain("KV tokens reused", "kv_tokens_reused"),
    _plain("KV read", "kv_bytes_read", always=False),
    _plain("KV written", "kv_bytes_written", always=False),
]
_ONLY_IN_JSON = {"expert_bytes_read", "reads", "evictions", "stalls"}


def figures_for(*all_counts: Counts) -> list[Figure]:
    """Those that are worth a line in a table of these counts."""
    placed = _ONLY_IN_JSON | {figure.field for figure in _FIGURES}
    names = (field.name for field in fields(Counts) if field.name not in placed)
    others = [_plain(n.removesuffix("_s").replace("_", " ").capitalize(), n, False) for n in names]
    return [
        figure
        for figure in (*_FIGURES, *others)
        if figure.always or any(figure.of(counts).value for counts in all_counts)
    ]
