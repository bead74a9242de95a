"""What changes from step to step in a recording: its variables, and what is derived from them."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from woodstar.runtime.backends.base import T
from woodstar.traces import jit


def _spoils(name: str) -> Callable[..., Any]:
    def method(self: NDArray[Any], *given: Any, **named: Any) -> Any:
        result = getattr(np.ndarray, name)(self, *given, **named)
        sliced = name == "__getitem__" and isinstance(result, np.ndarray)
        if (tape := jit.recording.tape) and not sliced:
            tape.playable = False
        return result

    return method


class Watched(np.ndarray[Any, Any]):
    """An array whose values change from step to step. Only views of it can be recorded."""

    __getitem__, __setitem__ = _spoils("__getitem__"), _spoils("__setitem__")
    tolist, item, fill = _spoils("tolist"), _spoils("item"), _spoils("fill")
    __bool__, __array_function__ = _spoils("__bool__"), _spoils("__array_function__")

    def __array_ufunc__(self, ufunc: Any, method: str, *given: Any, **named: Any) -> Any:
        if tape := jit.recording.tape:
            tape.playable = False
        named |= {"out": plain(named["out"])} if "out" in named else {}
        return getattr(ufunc, method)(*plain(given), **named)


def plain(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(np.asarray(value) if isinstance(value, Watched) else value for value in values)


def owner(view: NDArray[Any]) -> NDArray[Any]:
    while isinstance(view.base, np.ndarray):
        view = view.base
    return view


class Variables:
    """The part of `base.Tape` that is the same for every backend."""

    def __init__(self) -> None:
        self.playable = True
        self._variables: list[NDArray[Any]] = []
        self._derived: dict[Hashable, tuple[Callable[[], Any], Any]] = {}

    def variable(self, values: NDArray[Any]) -> NDArray[Any]:
        self._variables.append(buffer := np.array(values, order="C"))
        return buffer.view(Watched)

    def varies(self, values: NDArray[Any]) -> bool:
        """Whether it is a view of a variable."""
        return any(owner(values) is each for each in self._variables)

    def derive(self, function: Callable[..., T], arguments: Sequence[Any]) -> T:
        arguments = plain(arguments)
        arrays = [each for each in arguments if isinstance(each, np.ndarray)]
        self.playable &= all(map(self.varies, arrays))
        known = ((a.ctypes.data, a.shape) if isinstance(a, np.ndarray) else a for a in arguments)
        if (key := (function, *known)) not in self._derived:
            value: Any = function(*arguments)
            value = np.asarray(self.variable(value)) if isinstance(value, np.ndarray) else value
            self._derived[key] = partial(function, *arguments), value
        value = self._derived[key][1]
        return cast(T, value.view(Watched) if isinstance(value, np.ndarray) else value)

    def refresh(self) -> bool:
        for derive, recorded in self._derived.values():
            value = derive()
            if type(recorded) is not np.ndarray:
                if type(value) is np.ndarray or value != recorded:
                    return False
            elif type(value) is np.ndarray and value.shape == recorded.shape:
                recorded[...] = value
            else:
                return False
        return True
