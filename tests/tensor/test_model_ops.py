import math

import numpy as np
import pytest
from scipy import special

import aioflow as af
from aioflow.testing import assert_close
from tests.tensor.marks import on_cpu_and_one_gpu

pytestmark = on_cpu_and_one_gpu

FLOATS = ["float16", "float32", "float64"]
TOLERANCE = {"float16": 2e-3, "float32": 1e-6, "float64": 1e-13}


def normal(shape, dtype="float64", seed=0):
    return np.asarray(np.random.default_rng(seed).normal(0, 3, shape), dtype)


def standardised(x, weight=1, bias=0, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


ACTIVATIONS = {
    "softmax": (af.softmax, lambda x: special.softmax(x, -1)),
    "softmax 0": (lambda x: af.softmax(x, 0), lambda x: special.softmax(x, 0)),
    "softmax all": (lambda x: af.softmax(x, axis=None), special.softmax),
    "log_softmax": (af.log_softmax, lambda x: special.log_softmax(x, -1)),
    "sigmoid": (af.sigmoid, special.expit),
    "relu": (af.relu, lambda x: np.maximum(x, 0)),
    "gelu": (af.gelu, lambda x: x * special.ndtr(x)),
    "gelu tanh": (lambda x: af.gelu(x, approximate="tanh"), tanh_gelu),
    "layer_norm": (af.layer_norm, standardised),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_keep_the_dtype_and_match_double_precision(name):
    ours, theirs = ACTIVATIONS[name]
    cases = [((2, 3, 5), dtype) for dtype in FLOATS]
    for shape, dtype in [*cases, ((2, 2101, 130), "float32"), ((2, 70_000), "float64")]:
        x = normal(shape, dtype)
        limit = TOLERANCE[dtype] * (1 if x.size < 100 else 4)
        for view in (np.s_[...], np.s_[::-1, ..., ::2]):
            result = ours(af.asarray(x)[view])
            assert result.dtype == dtype
            assert_close(result, theirs(x[view].astype("f8")), rtol=limit, atol=limit)
    assert ours(af.zeros((2, 0))).numpy().shape == (2, 0)
    assert_close(ours(af.arange(3)), theirs(np.arange(3.0)))
    with pytest.raises(TypeError, match="not defined for complex128"):
        ours(af.ones(2, dtype=af.complex128))


def test_gelu_is_exact_over_the_whole_range():
    x = np.concatenate([np.linspace(-37, 37, 20_001), [1e-30, -1e30, 1e30, np.inf, np.nan]])
    exact = x * special.ndtr(x)
    with np.errstate(all="raise"):
        double, single = af.gelu(af.asarray(x)), af.gelu(af.asarray(x, dtype=af.float32))
    assert_close(double, exact, rtol=1e-12, atol=0, equal_nan=True)
    assert_close(single, exact, rtol=3e-7, atol=4e-7, equal_nan=True)
    assert float(af.gelu(1.0)) == pytest.approx(special.ndtr(1))


@pytest.mark.parametrize("dtype", FLOATS)
def test_extremes_neither_overflow_nor_warn(dtype):
    least = np.finfo(dtype).min
    x = np.array([[900, 900, 0], [-900, -900, -np.inf], [0, least, 0], [least] * 3], dtype)
    with np.errstate(all="raise"):
        shares = [af.softmax(af.asarray(row)) for row in x]
        logs, gates = af.log_softmax(af.asarray(x[0])), af.sigmoid(af.asarray(x[0] * [1, -1, 1]))
    assert_close(af.stack(shares), [[0.5, 0.5, 0], [0.5, 0.5, 0], [0.5, 0, 0.5], [1 / 3] * 3])
    assert_close(logs, x[0] - 900 - math.log(2))
    assert_close(gates, [1, 0, 0.5])


def test_a_large_queued_expression_gives_the_same_activations(gate):
    x = normal(600_000, "float32")
    pending = af.asarray(x)
    gate.hold(pending)
    result = af.sigmoid(af.gelu(pending + 1) * 2)
    gate.open()
    assert_close(result, special.expit((x + 1) * special.ndtr(x + 1) * 2))


def test_layer_norm_takes_either_weight_or_bias():
    x, weight, bias = normal((4, 6)) + 1e6, normal(6, seed=1), normal(6, seed=2)
    for given in [{"weight": weight}, {"bias": bias}, {"weight": weight, "bias": bias, "eps": 1}]:
        assert_close(af.layer_norm(af.asarray(x), **given), standardised(x, **given))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("bhqd, bhkd -> bhqk", [(2, 3, 4, 5), (2, 1, 6, 5)]),
        ("...ij,...kj->k...i", [(4, 1, 2, 3), (5, 6, 3)]),
        ("ii", [(3, 3)]),
        ("iji->ij", [(3, 2, 3)]),
        ("iii,j", [(2, 2, 2), (3,)]),
        ("aB", [(2, 3)]),
        ("ij,ij->ij", [(2, 3), (2, 3)]),
        ("ij,j->i", [(2, 1), (3,)]),
        ("ij,kl,jk,l->", [(2, 3), (4, 5), (3, 4), (5,)]),
        ("i,i,i->i", [(3,)] * 3),
        (",i", [(), (2,)]),
        (",", [(), ()]),
        ("ij,jk", [(2, 0), (0, 3)]),
        ("bij,jk->kbi", [(4, 90, 100), (100, 300)]),
    ],
)
def test_einsum(subscripts, shapes):
    for dtype in ["float64", "int32", "bool"][: 1 if 100 in shapes[0] else 3]:
        arrays = [
            normal(shape, seed=seed).round().astype(dtype) for seed, shape in enumerate(shapes)
        ]
        expected = np.einsum(subscripts, *arrays)
        result = af.einsum(subscripts, *map(af.asarray, arrays))
        assert (result._spec.shape, result.dtype) == (expected.shape, expected.dtype)
        assert_close(result, expected)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_prefers_the_earlier_of_equals_and_ranks_nan_highest(largest):
    distinct = normal((40, 3, 30))
    with_nan = np.where(distinct > 6, np.nan, distinct)
    for x in (distinct, distinct.round(), with_nan, normal((30, 4500))):
        for k, axis in [(2, -1), (0, 1), (2, 0), (x.shape[1], 1)]:
            keys = np.nan_to_num(x, nan=99) * (-1 if largest else 1)
            expected = np.argsort(keys, axis, kind="stable").take(range(k), axis)
            values, indices = af.topk(af.asarray(x), k, axis, largest=largest)
            assert np.array_equal(indices, expected)
            assert np.array_equal(values, np.take_along_axis(x, expected, axis), equal_nan=True)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(mode):
    x = normal((2, 3), "float32")
    options = {"constant_values": ((1, 2), (3, 4))} if mode == "constant" else {}
    for widths in [0, 1, (1, 4), ((0, 1), (2, 0)), [[1], [2]]]:
        result = af.pad(af.asarray(x).T, widths, mode, **options)
        assert result.dtype == af.float32
        assert_close(result, np.pad(x.T, widths, mode, **options))


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", *FLOATS, "complex64"])
def test_scatter_add_counts_every_repeat(dtype, timing):
    x = normal((4, 3)).round().astype(dtype)
    for axis, indices in [(0, [1, -3, 0, 1]), (-1, [[2, 2], [0, 2]]), (0, [])]:
        values = normal(x.take(indices, axis).shape, seed=1).round().astype(dtype)
        expected, original = x.copy(), af.asarray(x)
        np.add.at(expected, (..., indices) if axis else np.array(indices, int), values)
        positions = af.asarray(indices, dtype=af.int32)
        assert_close(af.scatter_add(original, positions, af.asarray(values), axis), expected)
        assert_close(original, x)


def test_numpys_add_at_works_in_place():
    table = af.zeros((2, 3), dtype=af.int64)
    np.add.at(table, ([0, 0, 1], af.asarray([2, 2, 0])), 1)
    np.add.at(table[:, 1], [1, 1], [3, 4])
    np.add.at(table, 0, 10)
    assert table.tolist() == [[10, 10, 12], [1, 7, 0]]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: af.softmax(x, 2), ValueError, "softmax: axis 2 is out of bounds"),
        (lambda x: af.gelu(x, True), ValueError, "approximate must be one of 'none', 'tanh'"),
        (lambda x: af.layer_norm(x, (4,)), ValueError, r"must have shape \(4,\)"),
        (lambda x: af.layer_norm(x, eps=-1), ValueError, "eps must be 0 or more"),
        (lambda x: af.einsum("ij,jk", x, x), ValueError, "einsum: .* disagree on axis 'j'"),
        (lambda x: af.einsum("ii", x), ValueError, "disagree on axis 'i'"),
        (lambda x: af.einsum("i", x), ValueError, "does not label the axes"),
        (lambda x: af.einsum("ij->k", x), ValueError, "no operand has"),
        (lambda x: af.einsum("...j->j", x), ValueError, "needs '...' too"),
        (lambda x: af.einsum("ij,jk", x), ValueError, "needs 2 operand"),
        (lambda x: af.einsum("i1", x), ValueError, "is not of the form"),
        (lambda x: af.topk(x, 5), ValueError, "topk: .* fewer than 5"),
        (lambda x: af.topk(x, -1), ValueError, "k must be 0 or more"),
        (lambda x: af.pad(x, -1), ValueError, "negative width"),
        (lambda x: af.pad(x, 1.5), TypeError, "whole numbers"),
        (lambda x: af.pad(x, (1, 1, 2, 2)), ValueError, "a pair for each axis"),
        (lambda x: af.pad(x, [(1, 1)] * 3), ValueError, "3 pairs do not match 2"),
        (lambda x: af.pad(x[:0], 1, "edge"), ValueError, "empty axis"),
        (lambda x: af.scatter_add(x, [3], 1), IndexError, "out of bounds"),
        (lambda x: af.scatter_add(x, [0, 1], x), ValueError, "scatter_add: .* broadcast"),
        (lambda x: af.scatter_add(x, [0], 1j), TypeError, "cannot be added into float64"),
        (lambda x: af.take_along_axis(x, [[4]]), IndexError, "out of bounds"),
    ],
)
def test_mistakes_raise_at_issue(gate, call, kind, message):
    pending = af.ones((3, 4))
    gate.hold(pending)
    with pytest.raises(kind, match=message):
        call(pending)
    gate.open()
