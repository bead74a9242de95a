"""`woodstar trace`: read what `--trace` recorded. No model is loaded."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal, TextIO

import typer

from woodstar.runtime.options import parse_size
from woodstar.tools.cli.options import Json
from woodstar.tools.console import Meter, notify, show, table
from woodstar.traces.atomic import atomic_write
from woodstar.traces.errors import WoodstarError
from woodstar.traces.outputs import check_output

app = typer.Typer(help="Summarise, draw, replay and export a trace.", no_args_is_help=True)

LISTED_REQUESTS = 10
DISK_RATES = ("1GB/s", "3.5GB/s", "7GB/s")

File = Annotated[Path, typer.Argument(metavar="FILE", help="A trace, from --trace.")]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Where to write, if not beside the trace."),
]
Many = list[str] | None


@app.command()
def summary(file: File, as_json: Json = False) -> None:
    """Say where the time and the bytes went, and what the bottleneck was."""
    from woodstar.tools.reports import tables
    from woodstar.tools.reports.summary import Summary

    found = Summary(file)
    for warning in found.warnings():
        notify(f"warning: {warning}")
    if as_json:
        print(json.dumps(found.as_json()))
        return
    settings = ", ".join("=".join(row) for row in tables.setting_rows(found.trace.settings))
    sections = [found.verdict(), table(tables.phase_rows(found)), tables.disk_line(found)]
    if found.requests:
        sections.append(table(tables.request_rows(found, LISTED_REQUESTS)))
    if (hidden := len(found.requests) - LISTED_REQUESTS) > 0:
        sections[-1] += f"\n--json also lists the {hidden:,} requests before these."
    show("\n\n".join([*sections, f"Settings: {settings}"]))


@app.command()
def report(file: File, output: Output = None) -> None:
    """Draw the trace on one self-contained HTML page."""
    from woodstar.tools.reports.page import is_report, render

    with _writing(output or _beside(file, ".html"), "a report", is_report) as out:
        out.write(render(file))


@app.command()
def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A trace, or a route CSV.")],
    ram: Annotated[Many, typer.Option(metavar="SIZE", help="A budget as for run --ram.")] = None,
    cache: Annotated[
        Many, typer.Option(metavar="SIZE", help="An expert cache, as 4GiB or 25%.")
    ] = None,
    disk: Annotated[Many, typer.Option(metavar="RATE", help="A disk's rate, as 3GB/s.")] = None,
    policy: Annotated[
        Many, typer.Option(metavar="NAME|file.py:Class", help="A policy to put first.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Predict what other budgets, disks and eviction policies would give.

    Each option may be repeated, or hold several values between commas.
    """
    from woodstar.pager.routings import read_routing
    from woodstar.tools.reports import sweep
    from woodstar.tools.reports.summary import caveats

    rates = [parse_size(rate) for rate in _split(disk) or DISK_RATES]
    if not all(rates):
        raise WoodstarError("A disk's rate must be above zero")
    policies = list(dict.fromkeys([*_split(policy), *sweep.POLICIES]))
    routing = read_routing(file)
    for caveat in caveats(routing.settings):
        notify(f"warning: {caveat}")
    budgets = [sweep.ram_budget(routing, size) for size in _split(ram)]
    budgets += [sweep.cache_budget(routing, size) for size in _split(cache)]
    budgets = budgets or sweep.usual_budgets(routing)
    trials = []
    with Meter() as progress:
        for trial in sweep.sweep(routing, budgets, policies):
            trials.append(trial)
            progress("replay", len(trials), len(budgets) * len(policies))
    if as_json:
        print(json.dumps([trial.as_json(rates) for trial in trials]))
        return
    show(table(sweep.trial_rows(trials, rates)))
    phase = "decode" if trials[0].outcome.decode_tokens else "prefill"
    overlap = (
        "reads and compute fully overlapped" if routing.busy_s else "the disk as the only cost"
    )
    show(f"\nHit rates are for {phase}, from an empty cache. Belady bounds every policy.")
    show(f"Bytes and speeds are for {policies[0]}. Speeds are ceilings, with {overlap}.")


@app.command()
def export(
    file: File,
    output: Output = None,
    format: Annotated[
        Literal["csv", "perfetto"] | None,
        typer.Option(help="By default perfetto if the output ends in .json, else csv."),
    ] = None,
    events: Annotated[
        Many, typer.Option(metavar="KIND,...", help="Only these kinds, such as read,route.")
    ] = None,
) -> None:
    """Write the events as CSV for pandas, or as JSON for ui.perfetto.dev."""
    from woodstar.tools.reports.export import is_export, write_csv, write_perfetto
    from woodstar.traces.events import RECORDED
    from woodstar.traces.file import Trace

    known = {kind.__name__.lower(): kind for kind in RECORDED}
    names = dict.fromkeys(name.lower() for name in _split(events)) or known
    if unknown := [name for name in names if name not in known]:
        raise WoodstarError(f"Unknown event {unknown[0]!r}: use {', '.join(known)}")
    perfetto = format == "perfetto" if format else output and output.suffix.lower() == ".json"
    write, suffix = (write_perfetto, ".json") if perfetto else (write_csv, ".csv")
    with _writing(output or _beside(file, suffix), "an export of a trace", is_export) as out:
        write(Trace(file), [known[name] for name in names], out)


def _split(values: Many) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def _beside(trace: Path, suffix: str) -> Path:
    return trace.with_name(trace.name + suffix)


@contextmanager
def _writing(path: Path, kind: str, is_same_kind: Callable[[Path], bool]) -> Iterator[TextIO]:
    """The file appears only once it is whole. Prints its name."""
    try:
        check_output(path, kind, is_same_kind)
        with atomic_write(path) as file:
            out = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
            yield out
            out.detach()
            check_output(path, kind, is_same_kind)  # The name may have been taken meanwhile.
    except OSError as error:
        raise WoodstarError(f"Cannot write {path}: {error.strerror}") from error
    show(str(path))
