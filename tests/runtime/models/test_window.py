"""A ring of pages gives the bits of attention over a whole history, in constant memory."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import tiny
from tests.support.bare import ints
from woodstar.kv.layout import PAGE, Plane, StateLayout, pages_for
from woodstar.runtime.backends import open_backend
from woodstar.runtime.backends.base import Placement
from woodstar.runtime.checkpoint import open_checkpoint
from woodstar.runtime.models import describe
from woodstar.runtime.models.layers.window import Window
from woodstar.runtime.models.step import Tile

LENGTH, HEADS, WIDTH = 700, 2, 32


@pytest.mark.parametrize("precision", ["fast", "f32"])
@pytest.mark.parametrize("size", [1, 2, 32, 33, 34, 128, 300])
def test_the_ring_has_the_bits_of_a_whole_history_at_any_chunk_size(size, precision):
    rng, backend = np.random.default_rng(size), open_backend("cpu", precision, 1, {"F32"})
    q, k, v = (rng.standard_normal((LENGTH, n * HEADS, WIDTH), np.float32) for n in (2, 1, 1))
    sinks, zeros = rng.standard_normal(2 * HEADS, np.float32), np.zeros(LENGTH, np.int32)
    positions, table = ints(range(LENGTH)), ints([range(pages_for(LENGTH))])

    planes = Plane(0, "key", HEADS, WIDTH), Plane(0, "value", HEADS, WIDTH)
    layout = StateLayout(planes, (), "float16" if precision == "fast" else "float32", 0)
    pages = np.zeros((table.size, PAGE * layout.position_elements), layout.dtype)
    cache = backend.cache(layout, pages, Placement(positions, zeros, table))
    backend.store(cache, planes[0], k)
    backend.store(cache, planes[1], v)
    whole = backend.attend(
        cache, q, *planes, scale=0.2, value_width=WIDTH, window=size, sinks=sinks
    )

    window = Window(SimpleNamespace(layer=0, precision=precision), size, HEADS, WIDTH)
    assert 4 * window.state.size < (size + 2 * PAGE) * layout.position_bytes
    carried, start = [{window.state: np.zeros(window.state.size, np.float32)}], 0
    while start < LENGTH:
        rows = slice(start, start := start + int(rng.choice([1, 1, 3, 31, 32, 33, 256])))
        placement = Placement(positions[rows], zeros[rows], table)
        tile = Tile(backend, q[rows], placement, rows, carried=carried)
        found = window.attend(tile, q[rows], k[rows], v[rows], scale=0.2, sinks=sinks)
        assert found.tobytes() == whole[rows].tobytes()
    backend.close()


def test_sliding_layers_keep_no_row_for_each_position():
    layout = describe(open_checkpoint(tiny.safetensors("gpt_oss"))).state_layout("fast")
    assert {plane.layer for plane in layout.planes} == {1, 3}
    assert {carried.layer for carried in layout.carried} == {0, 2}
