"""Model families, composed from shared layers and written in the backend's operations."""

from woodstar.runtime.models.architecture import Architecture, describe
from woodstar.runtime.models.batch import Batch
from woodstar.runtime.models.model import Model

__all__ = ["Architecture", "Batch", "Model", "describe"]
