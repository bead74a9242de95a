"""The tables that the terminal and the page both show: rows of text, the heading first."""

from collections.abc import Callable, Sequence
from typing import Any

from woodstar.runtime.options import format_size
from woodstar.tools.reports.summary import Summary, bottleneck
from woodstar.traces.totals import Counts

Rows = list[Sequence[str]]
_SETTINGS = (
    *("model", "weights", "budget", "backend", "precision", "threads", "chunk"),
    *("reader", "policy", "prefetch", "io_threads", "read_limit", "drives"),
)


def _time(seconds: float, counts: Counts) -> str:
    return f"{seconds:.2f} s ({seconds / counts.seconds:.0%})" if counts.seconds else "-"


def _hit_rate(counts: Counts) -> str:
    return f"{counts.hit_rate:.1%}" if counts.expert_hits or counts.expert_misses else "-"


def _speed(counts: Counts) -> str:
    return f"{counts.tokens / counts.seconds:,.1f}" if counts.seconds else "-"


_LINES: dict[str, Callable[[Counts], str]] = {
    "Tokens": lambda c: f"{c.tokens:,}",
    "Tokens a second": _speed,
    "Computing": lambda c: _time(c.compute_s, c),
    "Waiting for disk": lambda c: _time(c.disk_wait_s, c),
    "Between steps": lambda c: _time(c.rest_s, c),
    "Bottleneck": lambda c: bottleneck(c) or "-",
    "Hit rate": _hit_rate,
    "Experts missed": lambda c: f"{c.expert_misses:,}",
    "Bytes requested": lambda c: format_size(c.weight_bytes_read),
    "  of dense layers": lambda c: format_size(c.dense_bytes_read),
    "  of embedding rows": lambda c: format_size(c.embedding_bytes_read),
    "  for each token": lambda c: format_size(c.weight_bytes_read / c.tokens) if c.tokens else "-",
    "Bytes from the device": lambda c: format_size(c.physical_bytes_read),
    "Prefetched and used": lambda c: format_size(c.prefetch_used_bytes),
    "Prefetched and wasted": lambda c: format_size(c.prefetch_wasted_bytes),
    "KV tokens reused": lambda c: f"{c.kv_tokens_reused:,}",
    "KV read": lambda c: format_size(c.kv_bytes_read),
    "KV written": lambda c: format_size(c.kv_bytes_written),
}


def phase_rows(summary: Summary) -> Rows:
    columns = summary.phases | {"all": summary.totals.overall()}
    heading = ["", *("background" if name == "idle" else name for name in columns)]
    return [heading, *([label, *map(spell, columns.values())] for label, spell in _LINES.items())]


def request_rows(summary: Summary, last: int) -> Rows:
    rows: Rows = [
        ["Request", "Prompt", "Reused", "Prefill s", "Decoded", "Tokens/s", "Hit rate", "Read"]
    ]
    for request in summary.requests[-last:]:
        prefill = summary.totals.request(request, "prefill")
        decode = summary.totals.request(request, "decode")
        whole = summary.totals.request(request)
        rows.append(
            [
                str(request),
                f"{summary.prompt_tokens.get(request, prefill.tokens):,}",
                f"{whole.kv_tokens_reused:,}",
                f"{prefill.seconds:.2f}",
                f"{decode.tokens:,}",
                _speed(decode),
                _hit_rate(whole),
                format_size(whole.weight_bytes_read),
            ]
        )
    return rows


def disk_line(summary: Summary) -> str:
    median, slow = summary.latency(0.5), summary.latency(0.99)
    if summary.disk_rate is None or median is None or slow is None:
        return "No weight was paged in."
    return (
        f"The disk was busy for {summary.disk_busy_s:.2f} s at {summary.disk_rate / 1e9:.2f} GB/s, "
        f"with {summary.mean_depth:.1f} reads in flight. "
        f"A read took {median * 1e3:.2f} ms at the median and {slow * 1e3:.2f} ms at p99."
    )


def setting_rows(settings: dict[str, Any]) -> Rows:
    """The settings that shape IO. The summary's JSON has them all."""
    pager = settings.get("pager")
    known = settings | (pager if isinstance(pager, dict) else {})
    rows: Rows = []
    for name in _SETTINGS:
        value = known.get(name)
        if isinstance(value, int) and name in ("budget", "read_limit") and 0 < value < 2**63:
            value = format_size(value) if name == "budget" else f"{value / 1e9:g} GB/s"
        if value is not None:
            rows.append([name, str(value)])
    return rows
