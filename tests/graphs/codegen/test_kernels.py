"""Generated kernels against NumPy. The simulator runs their CUDA C with bounds checked."""

import itertools
import math

import numpy as np
import pytest

import aioflow as af
from aioflow.devices.cuda.kernels import Kernel
from aioflow.graphs.backends import native
from aioflow.graphs.codegen import cuda
from aioflow.tensor import UFUNCS
from tests.cuda.nvrtc import assert_compiles

pytestmark = pytest.mark.parametrize("backend", ["native", "cuda"], indirect=True)

FLOATS = [0.0, -0.0, 0.5, -1.0, 1.5, -2.5, 7.0, 100.0, math.inf, -math.inf, math.nan]
# A GPU leaves these to CuPy, whose special values differ.
NOT_GENERATED = {"floor_divide", "logaddexp", "bitwise_left_shift", "bitwise_right_shift"}


@pytest.fixture(autouse=True)
def kernels(backend, monkeypatch):
    """Those that the test launched, each of which NVRTC must take too."""
    launched, launch = {}, Kernel.launch

    def noted(kernel, *given):
        launched[kernel] = None
        launch(kernel, *given)

    monkeypatch.setattr(Kernel, "launch", noted)
    with np.errstate(all="ignore"):
        yield launched
    for kernel in launched:
        assert_compiles(kernel)


def assert_like_numpy(function, *arrays, roundings=4):
    graph = af.graph(lambda *tensors: function(af, *tensors))
    found = graph(*map(af.asarray, arrays))
    for name, expected in function(np, *arrays).items():
        ours, expected = found[name].numpy(), np.asarray(expected)
        if expected.dtype.kind == "f":
            limit = roundings * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(ours, expected, limit, err_msg=str(name), strict=True)
        else:
            np.testing.assert_array_equal(ours, expected, str(name), strict=True)
    return graph


def edge_values(dtype):
    if dtype.kind == "b":
        return [False, True]
    if dtype.kind == "f":
        return FLOATS
    limits = np.iinfo(dtype)
    return [0, 1, 2, 7, limits.min, limits.min + 3, limits.max]


@pytest.mark.parametrize("dtype", [*map(np.dtype, "?bHiQefd")], ids=str)
def test_every_ufunc_in_one_region(backend, kernels, dtype):
    pairs = np.array(list(itertools.product(edge_values(dtype), repeat=2)), dtype).T
    names = [
        name
        for name, ufunc in UFUNCS.items()
        if name not in NOT_GENERATED
        and (dtype.kind == "f" or name not in ("pow", "reciprocal", "remainder", "nextafter"))
        and any(each.startswith(dtype.char.lower() * ufunc.nin) for each in ufunc.types)
    ]

    def function(xp, x, y):
        x = xp.maximum(x, x)
        found = {name: getattr(xp, name)(*(x, y)[: UFUNCS[name].nin]) for name in names}
        found |= {"where": xp.where(x, y, x), "clip": xp.clip(x, y, x), "number": x * 3}
        wider = "?fd" if dtype.kind == "f" else "?bBiLfd"
        return found | {char: xp.astype(x, np.dtype(char)) for char in wider}

    graph = assert_like_numpy(function, *pairs)
    if backend == "cuda" and dtype.char != "e":
        assert len(kernels) == 1 and "regions: 1," in graph.explain()


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((5, 37), 1, "f"),
        ((70, 21), 0, "d"),
        ((3, 5, 18), (0, 2), "i"),
        ((2, 3), None, "e"),
        ((3, 4, 5), 1, "?"),
        ((4, 1), 1, "f"),
    ],
    ids=str,
)
def test_reductions_end_a_region_or_feed_it(backend, kernels, shape, axis, dtype):
    x = np.random.default_rng(0).integers(0 if dtype == "?" else -3, 2, shape).astype(dtype)
    if dtype in "fd":
        x.flat[[1, -2]] = math.nan, math.inf

    def function(xp, x):
        x = xp.maximum(x, x)
        names = ["sum", "mean", "max", "min", "any", "all", "prod", "var", "std"]
        names += [] if isinstance(axis, tuple) else ["argmax", "argmin"]
        found = {name: getattr(xp, name)(x, axis=axis) for name in names}
        return found | {"again": x == xp.max(x, axis=axis, keepdims=True), "on": found["sum"] * 2}

    assert_like_numpy(function, x, roundings=16)
    assert len(kernels) == (backend == "cuda")


@pytest.mark.parametrize(("shape", "axis"), [((40_000,), 0), ((9000, 3), 0), ((2, 9000), 1)])
def test_long_reductions_are_accurate_and_repeatable(backend, kernels, shape, axis):
    x = np.random.default_rng(0).random(shape, np.float32)
    graph = af.graph(lambda x: ((y := x * x), af.sum(y, axis=axis) + 1, af.max(y, axis=axis)))
    first, second = ([each.numpy() for each in graph(af.asarray(x))] for _ in range(2))
    np.testing.assert_allclose(first[1], np.sum(x * x, axis, np.float64) + 1, rtol=3e-7)
    np.testing.assert_equal([first[0], first[2]], [x * x, np.max(x * x, axis)])
    np.testing.assert_equal(first, second)
    assert [("tickets" in each.source) for each in kernels] == [True] * (backend == "cuda")


def test_a_long_region_is_cut_to_fit_a_kernel(backend, kernels):
    def function(xp, x):
        total, found = x[0], {}
        for n in range(1, 40):
            total = total + x[n]
            found |= {n: xp.sum(total), -n: total * 2}
        return found

    assert_like_numpy(function, np.random.default_rng(0).random((40, 9)))
    assert len(kernels) == 2 * (backend == "cuda")


def test_views_broadcasts_and_updates_in_place(backend):
    def function(xp, x, row):
        x = x * 1
        x[::-2, 1:] += row[:0:-1]
        x[::-2, 1:] *= x[1:2, :1] - 1
        return {"x": x, "turned": x.T[2:] * 2 + x[:, 0], "spread": row[:, None] * row - 1}

    rng = np.random.default_rng(0)
    assert_like_numpy(function, rng.random((7, 21)), rng.random(21))


def test_work_is_shared_out_evenly_or_not(backend, monkeypatch):
    monkeypatch.setattr(native, "SPLIT_ELEMENTS", 128)
    monkeypatch.setattr(cuda, "_MOST_BLOCKS", 2)
    x = np.random.default_rng(0).random((41, 51))
    assert_like_numpy(lambda xp, x: {"flat": x * 2 + 1, "rows": xp.sum(x * x, axis=1)}, x)


def test_small_products_take_in_the_ops_after_them(backend, kernels):
    x, y = np.random.default_rng(0).random((2, 3, 9, 9), np.float32)
    assert_like_numpy(lambda xp, x, y: {"": xp.maximum(x @ y[0, 2:].T + y[1, 0, :7], 2)}, x, y)
    assert len(kernels) == (backend == "cuda")


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_exp_log_and_tanh_over_their_whole_range(backend, dtype):
    limits = np.finfo(dtype)
    sizes = np.geomspace(limits.smallest_subnormal, limits.max / 2, 1500, dtype=dtype)
    edges = np.log([limits.max, limits.smallest_normal]) * [[0.999], [1.001]]
    x = np.concat([sizes, -sizes, np.linspace(-20, 20, 3001), edges.flat, FLOATS]).astype(dtype)
    x = x[
        (x >= np.log(limits.smallest_normal)) | (x < 2 * np.log(limits.smallest_normal)) | (x != x)
    ]
    x = x[(abs(x) >= limits.smallest_normal) | (backend == "native")]  # CuPy flushes those to 0
    names = "exp", "log", "tanh"
    assert_like_numpy(lambda xp, x: {name: getattr(xp, name)(+x) for name in names}, x)


def test_model_ops_match_eager(backend, kernels):
    def function(x, weight):
        x = af.layer_norm(x * 30, weight, weight)
        return af.gelu(x * 5), af.sigmoid(x * 99), af.softmax(x - 1e30 * (x < 0)), af.log_softmax(x)

    x = af.asarray(np.random.default_rng(0).standard_normal((5, 50), np.float32))
    for found, expected in zip(af.graph(function)(x, x[0]), function(x, x[0]), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)
    assert len(kernels) == (backend == "cuda")
