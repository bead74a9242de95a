"""The keys and values that a grouped-query layer keeps, and attention over them."""

from typing import Any

from woodstar.kv.layout import Plane
from woodstar.runtime.backends.base import Array
from woodstar.runtime.models.layers.window import Window
from woodstar.runtime.models.step import Tile
from woodstar.runtime.models.weights import Weights


class KvCache:
    """With `ring`, only the `window` is kept, as carried state. Otherwise every position is."""

    def __init__(
        self, weights: Weights, groups: int, width: int, *, window: int = 0, ring: bool = False
    ) -> None:
        self._width, self._window = width, window
        self._keys = Plane(weights.layer, "key", groups, width)
        self._values = Plane(weights.layer, "value", groups, width)
        self._ring = Window(weights, window, groups, width) if window and ring else None
        self.planes = () if self._ring else (self._keys, self._values)
        self.carried = (self._ring.state,) if self._ring else ()

    def attend(self, tile: Tile, queries: Array, keys: Array, values: Array, **terms: Any) -> Array:
        """Store the tile's keys and values, and attend. `terms` are `Backend.attend`'s."""
        if self._ring:
            return self._ring.attend(tile, queries, keys, values, **terms)
        backend, cache = tile.backend, tile.cache
        backend.store(cache, self._keys, keys)
        backend.store(cache, self._values, values)
        terms |= {"value_width": self._width, "window": self._window}
        return backend.attend(cache, queries, self._keys, self._values, **terms)
