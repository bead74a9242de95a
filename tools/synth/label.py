"""How a synthetic model says what it is. Every report of a run repeats the label."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from woodstar.runtime.checkpoint import Checkpoint

LABEL_KEY = "woodstar.synthetic"
RANDOM = "random weights: the text means nothing, and routing and hit rates are not a real model's"


def weights_label(checkpoint: "Checkpoint") -> str | None:
    label = checkpoint.config.get(LABEL_KEY)
    return None if label is None else str(label)
