"""A trace as one HTML page that needs no script and makes no request."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from woodstar.pager.routings import read_routing
from woodstar.tools.reports import charts, tables
from woodstar.tools.reports.summary import Summary
from woodstar.tools.reports.sweep import POLICIES, sweep, trial_rows, usual_budgets

REPLAYED_VISITS = 6000  # The page replays them for about 30 pairs of budget and policy.
LISTED_REQUESTS = 30
_TITLE_END = " · Woodstar trace</title>".encode()


def is_report(path: Path) -> bool:
    """Whether the file starts like a page that `render` made."""
    with path.open("rb") as file:
        start = file.read(4096)
    return start.lstrip().startswith(b"<!doctype html>") and _TITLE_END in start


def render(path: Path) -> str:
    summary = Summary(path)
    pictures, replays, replayed_steps = {}, None, None
    if summary.requests:
        pictures["turns"] = charts.by_turn(summary)
    if summary.latency(0.5):
        pictures["latency"] = charts.latency(summary)
    withheld = summary.trace.settings.get("withheld_layers")
    if summary.totals.by_expert["routed"].any():
        pictures["experts"] = charts.heat_maps(summary)
    if "experts" in pictures and not withheld:
        routing = read_routing(path, REPLAYED_VISITS)
        trials = list(sweep(routing, usual_budgets(routing), POLICIES))
        pictures["hits"] = charts.hit_rates(trials)
        replays = trial_rows(trials, [summary.disk_rate] if summary.disk_rate else [])
        if routing.truncated:
            replayed_steps = len({visit.step for visit in routing.visits})
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.from_string(template).render(
        summary=summary,
        pictures={name: b64encode(svg).decode() for name, svg in pictures.items()},
        phases=tables.phase_rows(summary),
        requests=tables.request_rows(summary, LISTED_REQUESTS),
        disk=tables.disk_line(summary),
        withheld=withheld,
        replays=replays,
        replayed_steps=replayed_steps,
        settings=[["Setting", "Value"], *tables.setting_rows(summary.trace.settings)],
    )
