"""Each CPU operation against the torch reference, and its bits against its batch and threads."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.runtime.backends.helpers import (
    BEST,
    OTHER_SETS,
    cpu,
    normal,
    placement,
    random_weights,
    relative_error,
    resident,
    scattered_pages,
)
from tests.support.waves import GivenWaves
from woodstar.kv.layout import Plane, StateLayout
from woodstar.runtime.backends.base import ExpertShape, Gate, Norm, Placement, Router, Routes
from woodstar.runtime.backends.torch.backend import TorchBackend


def agree(operation, tolerance=2e-6, isa=BEST, formats=()):
    """Run `operation(backend, rng)` on both backends, with the same random numbers."""
    ours, reference = cpu(*formats, isa=isa), TorchBackend("f32")
    actual, expected = (
        backend.numpy(operation(backend, np.random.default_rng(0))) for backend in (ours, reference)
    )
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < tolerance


def test_linear_stacks_parts_and_fuses_norm_bias_and_residual():
    def operation(b, rng):
        parts = [random_weights(rng, f, n, 96) for f, n in [("F32", 40), ("F16", 7), ("F32", 64)]]
        matrix = b.matrix(*parts, bias=b.array(normal(rng, 111)))
        x, out = b.array(normal(rng, 300, 120))[:, 8:104], b.array(normal(rng, 300, 111))
        b.linear(x, matrix, norm=Norm(b.array(normal(rng, 96)), 0.1), add_to=out, scale=0.3)
        return out

    agree(operation)


def test_linear_stacks_parts_that_encode_differently():
    def operation(b, rng):
        parts = [random_weights(rng, f, 32, 256) for f in ("Q4_K", "Q8_0", "Q6_K", "Q4_K")]
        return b.linear(b.array(normal(rng, 5, 256)), b.matrix(*parts))

    agree(operation, 0.012, formats=("Q4_K", "Q6_K", "Q8_0"))


def test_linear_heads():
    def operation(b, rng):
        out = b.array(normal(rng, 270, 3, 50))
        x = b.array(normal(rng, 270, 3, 40))[:, :, :24]
        b.linear_heads(x, b.matrix(random_weights(rng, "F32", 3, 48, 24)), out[:, :, :48])
        return out

    agree(operation)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("shape", [(9, 100), (9, 3, 64)])
def test_norm(shape, has_bias):
    def operation(b, rng):
        weight, bias = (b.array(normal(rng, shape[-1])) for _ in range(2))
        return b.norm(
            b.array(normal(rng, *shape) + 1), Norm(weight, 0.01, bias if has_bias else None)
        )

    agree(operation)


@pytest.mark.parametrize("isa", [BEST, *OTHER_SETS])
def test_swiglu_over_a_wide_range(isa):
    agree(lambda b, rng: b.swiglu(b.array(normal(rng, 7, 90) * 60)), isa=isa)
    agree(lambda b, rng: b.swiglu(b.array(normal(rng, 7, 128))), isa=isa)


@pytest.mark.parametrize("gate", [Gate(2, 1.7, 1), Gate(soft_gate_limit=4, soft_up_limit=2)])
def test_swiglu_with_limits(gate):
    agree(lambda b, rng: b.swiglu(b.array(normal(rng, 7, 90) * 3), gate))


def test_linear_heads_with_block_scales():
    def operation(b, rng):
        out, x = b.empty(4, 5, 64), b.array(rng.integers(-9, 9, (4, 5, 160)).astype(np.float32))
        b.linear_heads(x, b.matrix(random_weights(rng, "FP8", 5, 64, 160)), out)
        return out

    agree(operation, formats=["FP8"])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_in_place(interleaved):
    def operation(b, rng):
        x = b.array(normal(rng, 6, 3, 50))
        b.rope(x[:, :, 6:], b.array(normal(rng, 6, 44)), interleaved=interleaved)
        return x

    agree(operation)


@pytest.mark.parametrize("isa", [BEST, *OTHER_SETS])
def test_stored_halves_round_as_numpy_does_and_saturate(isa):
    rng, backend, plane = np.random.default_rng(0), cpu(isa=isa), Plane(0, "key", 1, 1000)
    layout = StateLayout((plane,), (), "float16", 1)
    pages, tables = scattered_pages(rng, layout, [32])
    x = normal(rng, 32, 1, 1000) * np.float32(10) ** rng.integers(-9, 7, 1000).astype(np.float32)
    backend.store(backend.cache(layout, pages, placement([32], tables)), plane, x)
    assert pages.tobytes() == x.clip(-65504, 65504).astype(np.float16).tobytes()


ROUTERS = [
    {"scoring": "sqrtsoftplus", "normalise": True, "bias": True},
    {"scoring": "softmax", "normalise": True},
    {"scoring": "softmax", "normalise": False, "scale": 2.5, "groups": 4, "top_groups": 2},
    {
        "scoring": "sigmoid",
        "normalise": True,
        "groups": 6,
        "top_groups": 2,
        "group_score_terms": 2,
        "bias": True,
    },
]


@pytest.mark.parametrize("settings", ROUTERS)
def test_routing(settings):
    def route(b):
        rng = np.random.default_rng(0)
        matrix = b.matrix(random_weights(rng, "F32", 36, 64), exact=True)
        bias = b.array(normal(rng, 36) * 0.2) if settings.get("bias") else None
        return b.route(
            b.array(normal(rng, 200, 64) / 8), Router(matrix, 5, **settings | {"bias": bias})
        )

    ours, reference = route(cpu()), route(TorchBackend("f32"))
    np.testing.assert_array_equal(ours.experts, reference.experts)
    np.testing.assert_allclose(ours.weights, reference.weights, rtol=1e-5)


def test_given_experts_are_only_weighed():
    given = np.array([[7, 0], [2, 5]], np.int32)

    def operation(b, rng):
        router = Router(b.matrix(random_weights(rng, "F32", 8, 32)), 2, "sqrtsoftplus", True)
        routes = b.route(b.array(normal(rng, 2, 32)), router, given)
        np.testing.assert_array_equal(routes.experts, given)
        return routes.weights

    agree(operation)


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_routing_ties_go_to_the_lowest_experts(value):
    matrix = cpu().matrix(random_weights(np.random.default_rng(0), "F32", 8, 32))
    routes = cpu().route(np.full((1, 32), value, np.float32), Router(matrix, 3, "softmax", True))
    assert routes.experts.tolist() == [[0, 1, 2]]


def run_experts(b, shape, rows=slice(None), order=range(4), wave_size=4):
    rng = np.random.default_rng(0)
    sizes = [(shape.inner, shape.hidden)] * 2 + [(shape.hidden, shape.inner)]
    weights = [
        [random_weights(rng, f, *size) for f, size in zip(shape.formats, sizes, strict=True)]
        for _ in range(4)
    ]
    chosen = rng.random((400, 4)).argsort()[rows, :3].astype(np.int32)
    x, out, scores = (
        b.array(normal(rng, 400, n)[rows] / 8) for n in (shape.hidden, shape.hidden, 3)
    )
    needed = [resident(expert, weights[expert]) for expert in order if expert in chosen]
    waves = [needed[i : i + wave_size] for i in range(0, len(needed), wave_size)]
    if shape.interleaved:
        first, last = (b.array(normal(rng, 4, n)) for n in (2 * shape.inner, shape.hidden))
        shape = replace(shape, gate_up_bias=first, down_bias=last)
    b.add_sums(
        b.expert_sums(x, Routes(chosen, scores), shape, GivenWaves(waves, late=True)), 0.7, out
    )
    return out


@pytest.mark.parametrize(
    ("shape", "tolerance"),
    [
        (ExpertShape(40, 24, ("F32", "F16", "F32")), 2e-6),
        (ExpertShape(768, 96, ("Q4_K", "Q8_0", "Q8_0")), 0.02),
        (ExpertShape(160, 96, ("FP4", "FP4", "FP8"), Gate(2, 1.7, 1), interleaved=True), 0.02),
    ],
)
def test_experts_are_right_in_any_order_of_arrival(shape, tolerance):
    agree(lambda b, _: run_experts(b, shape), tolerance, formats=shape.formats)
    whole = run_experts(cpu(*shape.formats), shape)
    shuffled = run_experts(cpu(*shape.formats, threads=3), shape, order=[2, 0, 3, 1], wave_size=1)
    alone = run_experts(cpu(*shape.formats, threads=1), shape, rows=slice(7, 8), order=[3, 2, 1, 0])
    assert shuffled.tobytes() == whole.tobytes()
    assert alone.tobytes() == whole[7].tobytes()


def test_a_missing_expert_is_an_error():
    with pytest.raises(RuntimeError, match="each routed expert once"):
        run_experts(cpu(), ExpertShape(32, 32, ("F32",) * 3), order=[0, 1, 2])


LENGTHS = [3, 600, 70]
ATTENTIONS = {  # key heads, query heads, key width, value width, whether keys are values, top-k
    "grouped": (2, 6, 64, 32, False, 0),
    "odd widths": (3, 3, 24, 40, False, 0),
    "latent": (1, 20, 288, 256, True, 0),
    "sparse": (1, 3, 64, 48, True, 300),
    "window": (2, 4, 32, 32, False, 0),
    "compressed": (1, 3, 64, 64, True, 70),
}


def run_attention(b, kind, dtype="float16", rows=slice(None)):
    key_heads, heads, width, value_width, shared, top_k = ATTENTIONS[kind]
    rng, count = np.random.default_rng(0), sum(LENGTHS)
    every = 4 if kind == "compressed" else 1
    keys = Plane(0, "key", key_heads, width, every=every)
    index, recent = Plane(0, "index", 1, 40, every=every), Plane(1, "key", key_heads, width)
    values = keys if shared else Plane(0, "value", key_heads, value_width)
    layout = StateLayout(tuple(dict.fromkeys([keys, values, index, recent])), (), dtype, 1)
    pages, tables = scattered_pages(rng, layout, LENGTHS)
    cache = b.cache(layout, pages, placement(LENGTHS, tables))
    for plane in layout.planes:
        b.store(cache, plane, b.array(normal(rng, count, plane.heads, plane.width)))

    cache, selected = b.cache(layout, pages, placement(LENGTHS, tables, rows)), None
    if top_k:
        queries, weights = (b.array(normal(rng, count, 30, *n)[rows]) for n in ([40], []))
        selected = b.select(cache, queries, weights, index, top_k)
    queries = b.array(normal(rng, count, heads, width)[rows])
    attend = partial(b.attend, cache, queries, scale=0.3, value_width=value_width)
    if kind not in ("window", "compressed"):
        return attend(keys, values, selected=selected)
    bias, sinks = b.array(normal(rng, count, heads, 20)[rows]), b.array(normal(rng, heads))
    totals = b.empty(len(queries), heads)
    out = attend(recent, recent, window=50, distance_bias=bias, sinks=sinks, log_totals=totals)
    if kind == "compressed":
        attend(keys, values, selected=selected, log_totals=totals, add_to=out)
    return out


@pytest.mark.parametrize("isa", [BEST, *OTHER_SETS])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention(kind, dtype, isa):
    agree(lambda b, _: run_attention(b, kind, dtype), 5e-6, isa)


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention_ignores_its_batch_and_threads(kind):
    whole = run_attention(cpu(), kind)
    for threads, rows in (
        (3, [602]),
        (1, [2, 258, 259, 672]),
        (2, slice(250, 290)),
        (5, slice(0, 9)),
        (16, [602]),
        (16, [1, 100, 602, 672]),
    ):
        assert (
            run_attention(cpu(threads=threads), kind, rows=rows).tobytes() == whole[rows].tobytes()
        )


def test_tied_positions_are_selected_lowest_first():
    rng, b, plane = np.random.default_rng(0), cpu(), Plane(0, "index", 1, 32)
    layout = StateLayout((plane,), (), "float32", 1)
    pages, tables = scattered_pages(rng, layout, [9])
    cache, keys = b.cache(layout, pages, placement([9], tables)), -np.ones((9, 1, 32), np.float32)
    keys[6] = 1
    b.store(cache, plane, keys)
    selected = b.select(cache, np.abs(keys), np.ones((9, 1), np.float32), plane, 3)
    assert selected[[1, 5, 8]].tolist() == [[0, 1, -1], [0, 1, 2], [0, 1, 6]]


@pytest.mark.parametrize(
    ("positions", "sequences", "table"),
    [([32], [0], [0]), ([-1], [0], [0]), ([0], [1], [0]), ([0], [0], [1]), ([5, 4], [0, 0], [0])],
)
def test_a_placement_outside_the_pool_is_refused(positions, sequences, table):
    layout = StateLayout((Plane(0, "key", 1, 32),), (), "float32", 1)
    indices = (np.array(values, np.int32) for values in (positions, sequences, [table]))
    with pytest.raises(ValueError, match="cache: "):
        cpu().cache(layout, np.zeros((1, 1024), np.float32), Placement(*indices))


@pytest.mark.parametrize("x", [np.ones((2, 33), np.float32), np.ones((32, 2), np.float32).T])
def test_rows_of_the_wrong_shape_are_refused(x):
    matrix = cpu().matrix(random_weights(np.random.default_rng(0), "F32", 8, 32))
    with pytest.raises(ValueError, match=r"shapes differ|contiguous"):
        cpu().linear(x, matrix)
