"""How a synthetic model says what it is. Every report of a run repeats the label."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from woodstar.runtime.checkpoint import Checkpoint

RANDOM_KEY, WIDENED_KEY = "woodstar.random_weights", "woodstar.widened"


def weights_label(checkpoint: "Checkpoint") -> str | None:
    if checkpoint.config.get(RANDOM_KEY):
        return "random weights: text, routing and hit rates are not a real model's"
    if type(factor := checkpoint.config.get(WIDENED_KEY)) is int:
        return f"experts widened {factor} times: text and routing are the trained model's"
    return None
