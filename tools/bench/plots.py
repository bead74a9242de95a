"""The picture of a conversation benchmark: lines by turn, or bars if one turn is compared."""

from pathlib import Path
from typing import TypeAlias

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator

from woodstar.tools.bench.conversation import Script
from woodstar.tools.bench.subject import Subject

Medians: TypeAlias = dict[str, dict[int, dict[str, float]]]  # by mode, turn and measure

# Colours that stay apart for colour-blind readers; markers for lines that lie on each other.
_STYLES = {
    "prefix": ("#0072b2", "o"),
    "resume": ("#009e73", "x"),
    "cold": ("#d55e00", "s"),
    "chunked": ("#cc79a7", "^"),
    "tail": ("#777777", "+"),
}
_PANELS = (
    ("first_token_s", "Time to first token (s)", 1),
    ("total_s", "Whole turn (s)", 1),
    ("expert_bytes", "Experts read (GiB)", 2**30),
)


def plot(path: Path, subject: Subject, script: Script, medians: Medians) -> None:
    layout = ConstrainedLayoutEngine(w_pad=0.15, h_pad=0.1)
    figure = Figure(figsize=(11, 4.4), dpi=130, layout=layout)
    names = {mode: script.describe(mode) for mode in medians}
    turn, state = script.compared[0], script.cache_state
    for index, (measure, heading, unit) in enumerate(_PANELS, 1):
        axes = figure.add_subplot(1, len(_PANELS), index)
        axes.set_title(heading, loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        series = {
            mode: {number: cost[measure] / unit for number, cost in turns.items()}
            for mode, turns in medians.items()
        }
        if len(script.compared) == 1:
            _bars(axes, {mode: values[turn] for mode, values in series.items()}, names)
        else:
            _lines(axes, series, names)
    if len(script.compared) == 1:
        cost = next(iter(medians.values()))[turn]
        reused = f"{cost['reused_tokens']:.0f} of its {cost['prompt_tokens']:.0f} tokens"
        state = f"turn {turn}, which reuses {reused}; {state}"
    figure.suptitle(f"{subject.title}\n{state}", fontsize=10, color="#444444", parse_math=False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(path)


def _lines(axes: Axes, series: dict[str, dict[int, float]], names: dict[str, str]) -> None:
    for mode, values in series.items():
        colour, marker = _STYLES[mode]
        style = {"color": colour, "marker": marker, "markersize": 4, "label": names[mode]}
        axes.plot(list(values), list(values.values()))[0].set(**style)
    axes.set_xlabel("Turn")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", alpha=0.3)


def _bars(axes: Axes, values: dict[str, float], names: dict[str, str]) -> None:
    for mode, value in values.items():
        bar = axes.bar(mode, value, color=_STYLES[mode][0], label=names[mode])
        axes.bar_label(bar, fmt="{:.0f}" if value >= 100 else "{:.3g}", padding=2)
    axes.margins(y=0.1)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
