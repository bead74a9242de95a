"""The keys and values that a grouped-query layer keeps, and attention over them."""

from woodstar.kv.layout import Plane
from woodstar.runtime.backends.base import Array
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.layers.window import Window
from woodstar.runtime.models.step import Tile
from woodstar.runtime.models.weights import Weights


def read_heads(config: Config, prefix: str = "") -> tuple[int, int]:
    """The numbers of query heads and of key heads."""
    heads = config.count(f"{prefix}num_attention_heads")
    groups = config.count(f"{prefix}num_key_value_heads", heads)
    if heads % groups:
        raise config.refuse(f"{prefix}num_key_value_heads", f"a divisor of the {heads} heads")
    return heads, groups


class History:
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

    def rows(self, keys: Array, values: Array) -> dict[Plane, Array]:
        return dict(zip(self.planes, (keys, values), strict=False))

    def attend(
        self,
        tile: Tile,
        queries: Array,
        keys: Array,
        values: Array,
        *,
        scale: float,
        sinks: Array | None = None,
        distance_bias: Array | None = None,
    ) -> Array:
        """Store the tile's keys and values, and do what `Backend.attend` does."""
        if self._ring:
            return self._ring.attend(
                tile, queries, keys, values, scale=scale, sinks=sinks, distance_bias=distance_bias
            )
        backend, cache = tile.backend, tile.cache
        backend.store(cache, self._keys, keys)
        backend.store(cache, self._values, values)
        return backend.attend(
            cache,
            queries,
            self._keys,
            self._values,
            scale=scale,
            value_width=self._width,
            window=self._window,
            sinks=sinks,
            distance_bias=distance_bias,
        )
