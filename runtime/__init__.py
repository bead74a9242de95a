"""Woodstar's Python API. Names load on first use, so that importing one module stays cheap."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from woodstar.runtime.chat import Chat as Chat
    from woodstar.runtime.engine import ContextFull as ContextFull
    from woodstar.runtime.engine import Engine as Engine
    from woodstar.runtime.events import Choice as Choice
    from woodstar.runtime.events import Event as Event
    from woodstar.runtime.events import Finished as Finished
    from woodstar.runtime.events import Prefilled as Prefilled
    from woodstar.runtime.events import Result as Result
    from woodstar.runtime.events import Started as Started
    from woodstar.runtime.events import Token as Token
    from woodstar.runtime.generation import Generation as Generation
    from woodstar.runtime.generation import Prefix as Prefix
    from woodstar.runtime.options import Options as Options
    from woodstar.runtime.plan import Plan as Plan
    from woodstar.runtime.plan import plan_model as plan_model
    from woodstar.runtime.sampling import Constraint as Constraint
    from woodstar.runtime.sampling import Sampling as Sampling

_MODULES = {
    "chat": ("Chat",),
    "engine": ("ContextFull", "Engine"),
    "events": ("Choice", "Event", "Finished", "Prefilled", "Result", "Started", "Token"),
    "generation": ("Generation", "Prefix"),
    "options": ("Options",),
    "plan": ("Plan", "plan_model"),
    "sampling": ("Constraint", "Sampling"),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
