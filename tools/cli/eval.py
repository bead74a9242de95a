"""`woodstar eval`: what a smaller file costs in quality."""

import json
import math
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from woodstar.runtime.options import DEFAULT_MODEL, Options
from woodstar.tools.cli.options import Json, Model, count, model_options, shared
from woodstar.tools.console import Meter, show, table
from woodstar.tools.inputs import LONGEST_TOKEN, MAX_CHARACTERS, read_start, read_text
from woodstar.tools.running import open_engine, run_async

if TYPE_CHECKING:
    from woodstar.runtime.engine import Engine
    from woodstar.tools.evaluate import Scores

_LABELS = {
    "perplexity": ("perplexity", ".4f"),
    "reference_perplexity": ("reference's perplexity", ".4f"),
    "kl_divergence": ("KL divergence", ".5f"),
    "top1_agreement": ("top-1 agreement", ".2%"),
}


@shared(options=model_options)
def evaluate(
    options: Options,
    text: Annotated[Path, Option(metavar="FILE", help="The text to score; - is standard input.")],
    model: Model = DEFAULT_MODEL,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="A reference to compare with, such as the source.")
    ] = None,
    windows: Annotated[int | None, count("Score only the first N windows of --context.")] = None,
    as_json: Json = False,
) -> None:
    """Measure perplexity on a text, and the divergence from a second model."""
    from woodstar.tools import evaluate as scoring

    def opener(name: str, options: Options) -> AbstractAsyncContextManager["Engine"]:
        meter.clear()  # opening has a bar of its own
        return open_engine(name, options)

    needed = (windows or MAX_CHARACTERS) * (options.context or scoring.WINDOW) * LONGEST_TOKEN
    content = read_start(text, needed) if needed < MAX_CHARACTERS else read_text(text)
    with Meter() as meter:
        work = partial(
            scoring.evaluate, against=against, windows=windows, opener=opener, progress=meter
        )
        scores = run_async(work, model, content, options)
    figures, tokens = _figures(scores), scores.loss.count
    if as_json:
        errors = {f"{name}_error": error for name, (_, error) in figures.items()}
        show(json.dumps({"tokens": tokens} | {k: v for k, (v, _) in figures.items()} | errors))
        return
    rows = [("tokens scored", str(tokens), "")]
    for name, (value, error) in figures.items():
        label, form = _LABELS[name]
        rows.append((label, format(value, form), f"+/- {error:{form}}"))
    show(table(rows, labels=3))


def _figures(scores: "Scores") -> dict[str, tuple[float, float]]:
    """Each measured figure, with its standard error."""
    losses = {"perplexity": scores.loss, "reference_perplexity": scores.reference_loss}
    others = {"kl_divergence": scores.divergence, "top1_agreement": scores.agreement}
    return {
        name: (math.exp(loss.value), math.exp(loss.value) * loss.error)
        for name, loss in losses.items()
        if loss.count
    } | {name: (mean.value, mean.error) for name, mean in others.items() if mean.count}
