"""Woodstar's Python API. Names load on first use, so that importing one module stays cheap."""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "blocking": ("BlockingEngine",),
    "chat.chat": ("Chat",),
    "engine": ("Engine",),
    "events": ("Choice", "Event", "Finished", "Prefilled", "Result", "Score", "Started", "Token"),
    "generation": ("Generation",),
    "options": ("Options",),
    "memory.plan": ("Plan", "plan_model"),
    "prefix": ("Prefix",),
    "requests": ("ContextFull",),
    "sampling": ("Constraint", "Sampling"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

if TYPE_CHECKING:
    from woodstar.runtime.blocking import BlockingEngine as BlockingEngine
    from woodstar.runtime.chat.chat import Chat as Chat
    from woodstar.runtime.engine import Engine as Engine
    from woodstar.runtime.events import Choice as Choice
    from woodstar.runtime.events import Event as Event
    from woodstar.runtime.events import Finished as Finished
    from woodstar.runtime.events import Prefilled as Prefilled
    from woodstar.runtime.events import Result as Result
    from woodstar.runtime.events import Score as Score
    from woodstar.runtime.events import Started as Started
    from woodstar.runtime.events import Token as Token
    from woodstar.runtime.generation import Generation as Generation
    from woodstar.runtime.memory.plan import Plan as Plan
    from woodstar.runtime.memory.plan import plan_model as plan_model
    from woodstar.runtime.options import Options as Options
    from woodstar.runtime.prefix import Prefix as Prefix
    from woodstar.runtime.requests import ContextFull as ContextFull
    from woodstar.runtime.sampling import Constraint as Constraint
    from woodstar.runtime.sampling import Sampling as Sampling
else:  # A type checker would take any name for found, and so miss a misspelt one.
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
