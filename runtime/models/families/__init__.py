"""The supported families. Each module here lists its own by `model_type` and GGUF architecture."""

from importlib import import_module
from pkgutil import iter_modules

from woodstar.runtime.models.family import Family

_MODULES = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]


def _gather(table: str) -> dict[str, Family]:
    return dict(
        sorted(entry for module in _MODULES for entry in vars(module).get(table, {}).items())
    )


MODEL_TYPES = _gather("MODEL_TYPES")
GGUF_ARCHITECTURES = _gather("GGUF_ARCHITECTURES")
