"""The report's charts, as SVG. Their text is ours alone: nothing from a trace is drawn as text."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from woodstar.pager.replay import BOUND
from woodstar.tools.reports.summary import LATENCY_EDGES_S, Summary
from woodstar.tools.reports.sweep import Trial, hit_rate

BLUE, ORANGE, GREEN, GREY = "#2b6cb0", "#dd6b20", "#2f855a", "#a0aec0"
MOST_BARS = 200


def by_turn(summary: Summary) -> bytes:
    figure, (left, right) = _figure(2)
    requests = summary.requests[-MOST_BARS:]
    prefill = [summary.totals.request(request, "prefill") for request in requests]
    decode = [summary.totals.request(request, "decode") for request in requests]
    whole = [summary.totals.request(request) for request in requests]
    unit, scale = _byte_unit(max(counts.weight_bytes_read for counts in whole))
    read = {
        ("experts, prefill", BLUE): [c.expert_bytes_read / scale for c in prefill],
        ("experts, decode", GREEN): [c.expert_bytes_read / scale for c in decode],
        ("dense", ORANGE): [c.dense_bytes_read / scale for c in whole],
        ("KV", GREY): [(c.kv_bytes_read + c.kv_bytes_written) / scale for c in whole],
    }
    spent = {
        ("computing", BLUE): [c.compute_s for c in whole],
        ("waiting for disk", ORANGE): [c.disk_wait_s for c in whole],
        ("between steps", GREY): [c.rest_s for c in whole],
    }
    _stack(left, requests, read, unit)
    _stack(right, requests, spent, "seconds")
    return _svg(figure)


def heat_maps(summary: Summary) -> bytes:
    figure, (left, right) = _figure(2, height=4.2)
    routed, read = summary.totals.by_expert["routed"], summary.totals.by_expert["bytes_read"]
    unit, scale = _byte_unit(int(read.max()))
    maps = (
        (left, routed, "Tokens routed", "Blues"),
        (right, read / scale, f"{unit} read", "Oranges"),
    )
    for axes, values, title, colours in maps:
        image = axes.imshow(values, aspect="auto", cmap=colours, interpolation="none", vmin=0)
        figure.colorbar(image, ax=axes)
        axes.set(title=title, xlabel="expert", ylabel="layer")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(figure)


def latency(summary: Summary) -> bytes:
    figure, (axes,) = _figure(1, height=2.8)
    edges = LATENCY_EDGES_S * 1e3
    for (cause, counts), colour in zip(
        summary.latencies.items(), (BLUE, ORANGE, GREY, GREEN), strict=True
    ):
        if counts.any():
            axes.stairs(counts, edges, fill=True, alpha=0.7, color=colour, label=cause)
    used = np.flatnonzero(sum(summary.latencies.values()))
    axes.set(xscale="log", xlim=(edges[used[0]] / 3, edges[used[-1] + 1] * 3))
    axes.set(xlabel="milliseconds from start to finish", ylabel="reads")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    _legend(axes)
    return _svg(figure)


def hit_rates(trials: Sequence[Trial]) -> bytes:
    figure, (axes,) = _figure(1)
    styles = {
        "default": (BLUE, "-"),
        "lru": (ORANGE, "-"),
        "lfu": (GREEN, "-"),
        BOUND: (GREY, "--"),
    }
    for policy, (colour, line) in styles.items():
        own = [trial for trial in trials if trial.policy == policy]
        shares, rates = [t.share for t in own], [hit_rate(t.outcome) for t in own]
        axes.plot(shares, rates, line, color=colour, marker="o", markersize=3, label=policy)
    for share in {trial.share for trial in trials if trial.budget.label == "as recorded"}:
        axes.axvline(share, color="black", linewidth=0.8, linestyle=":", label="this run")
    axes.set(xlabel="share of the experts that the cache holds", ylabel="hit rate")
    axes.set(xlim=(0, 1.02), ylim=(-0.02, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color="#edf2f7")
    _legend(axes)
    return _svg(figure)


def _figure(columns: int, height: float = 3.4) -> tuple[Figure, list[Axes]]:
    figure = Figure((10, height), layout="constrained")
    all_axes = [figure.add_subplot(1, columns, column + 1) for column in range(columns)]
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, all_axes


def _stack(
    axes: Axes, requests: list[int], series: Mapping[tuple[str, str], list[float]], unit: str
) -> None:
    bottom = np.zeros(len(requests))
    for (label, colour), values in series.items():
        axes.bar(requests, values, 0.7, bottom=bottom, color=colour, label=label)
        bottom += values
    axes.set(xlabel="request", ylabel=unit, xlim=(requests[0] - 1, requests[-1] + 1))
    axes.set_xticks(requests[:: -(-len(requests) // 10)])
    _legend(axes, columns=2)


def _legend(axes: Axes, columns: int = 5) -> None:
    axes.legend(frameon=False, ncols=columns, loc="lower left", bbox_to_anchor=(0, 1))


def _byte_unit(largest: int) -> tuple[str, int]:
    return ("GiB", 1 << 30) if largest >= 1 << 30 else ("MiB", 1 << 20)


def _svg(figure: Figure) -> bytes:
    out = io.BytesIO()
    figure.savefig(out, format="svg", metadata={"Date": None})
    return out.getvalue()
