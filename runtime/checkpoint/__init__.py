"""Finding a model, on disk or on the Hub, and reading it where it lies."""

from woodstar.runtime.checkpoint.checkpoint import Checkpoint
from woodstar.runtime.checkpoint.locate import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
