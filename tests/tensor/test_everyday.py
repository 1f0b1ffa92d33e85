"""Lines of everyday NumPy code, run once as they are and once with the import changed."""

import warnings

import numpy as np
import pytest

import aioflow as af
from tests.support import Gate
from tests.tensor.standard import ONE_OF_EACH_KIND

pytestmark = pytest.mark.parametrize("aioflow_device", ONE_OF_EACH_KIND, indirect=True)

_random = np.random.default_rng(0)
ARRAYS = {
    "x": _random.normal(size=(4, 3)),
    "cube": _random.normal(size=(2, 3, 4)).astype(np.float32),
    "v": _random.normal(size=6),
    "i": np.array([2, 0, 1, 1], np.int32),
    "odd": np.array([[1, np.nan, 3], [np.nan] * 3, [-np.inf, 2, np.inf], [4, 0, 0.5]]),
}

# These wait for nothing, even when the lengths of their inputs depend on data.
LINES = """
np.median(x), np.median(x, 1), np.median(cube, (0, 2), keepdims=True), np.median(i)
np.median(odd, 1), np.percentile(v, [0, 33, 100]), np.quantile(x, [0.1, 0.9], axis=0)
np.average(x), np.average(v, weights=v * v), np.average(x, 0, i), np.average(x.T, -1, i)
np.cov(x), np.cov(x, rowvar=False, ddof=0), np.cov(v), np.cov(v, v**2), np.cov(cube[0] + 1j)
np.corrcoef(x.T), np.corrcoef(v, v**2), np.corrcoef(v)
np.bincount(i), np.bincount(i, x[:, 0], minlength=5), np.bincount(i[:0], minlength=2)
np.histogram(x, 4), np.histogram(i), np.histogram(cube, 3), np.histogram(v * 0, 2)
np.histogram(v, 3, (-1, 1), density=True), np.histogram(i, [0, 1, 2], weights=x[:, 0])
np.nansum(odd, 1), np.nanmean(odd, 1), np.nanmean(i), np.nanmean(cube, 0, keepdims=True)
np.nanvar(odd[::3], 1), np.nanstd(odd[:2], 1, ddof=1)
np.nanmax(odd, 1), np.nanmin(odd), np.nanmax(i)
np.nan_to_num(odd), np.nan_to_num(odd, nan=7, posinf=8, neginf=9), np.nan_to_num(i)
np.convolve(v, i), np.convolve(i, v, "same"), np.convolve(v[::2], i, "valid"), np.convolve(i, i)
np.interp(x, np.sort(v), v), np.interp(0.5, [0, 1, 2, 3], i)
np.linalg.lstsq(x, x[:, 0] ** 2), np.linalg.lstsq(x, x**2), np.linalg.lstsq(x.T, v[:3])
np.linalg.svd(x, compute_uv=False), np.linalg.norm(x, axis=1, keepdims=True), np.linalg.norm(x, 1)
np.where(x > 0), np.argwhere(x > 0), np.flatnonzero(i), np.unravel_index(x.argmax(), (4, 3))
np.array_equal(x, x + 0), np.array_equal(x, x.T), np.array_equal(odd, odd), np.allclose(v, v)
np.column_stack([i, x]), np.append(x, 1), np.append(x, x, axis=1), np.vstack([x, v[:3]])
np.atleast_1d(v[0]), np.atleast_2d(v), np.hstack([v, 1]), np.split(v, [1, 4])
np.deg2rad(cube), np.degrees(i), np.angle(x + 1j), np.around(x, 1), np.logspace(0, 2, 4, False)
np.array([v[0], 1, v.sum()]), np.array([[v[0], v[1]], (2, 3)], "f4"), np.mean([v, v**2], 0)
np.full((2, 3), x[0]), np.full(2, v[0], "f4"), np.zeros_like([1, 2]), np.linspace(0, 1, 4, False)
x.mean(dtype="f4"), x.trace(), i.argsort(kind="stable"), divmod(i, 2), divmod(7, i + 1)
np.unique(i, return_counts=True), np.diag(v, 1), np.outer(i, v), np.cumsum(x), np.amax(x, 0)
np.zeros(2, np.bool_), np.ones(2, np.intp), np.ones(1, np.dtype("u1")), isinstance(x, np.ndarray)
np.add(x, 1, out=x), np.exp(x[0], out=x[1]), np.negative(2, out=v), x, v
v.sort(); x.sort(0); v, x
v[0], v[1] = v[1], v[0]; first = v[2]; v[2] = 9; total = v[3]; total += 1; v, first, total
element = x[1, 1, ...]; element += 1; x[0, 0] += 1; x
"""
NEEDING_A_SHAPE = """
np.array_split(v, 4), np.array_split(x, 2, axis=1), np.split(x, 2), np.array(list(v)), np.cov(x[:1])
np.fill_diagonal(x, 0); np.fill_diagonal(odd.T, v[:3]); x, odd
"""


def run(line, library, arrays):
    *statements, result = line.split("; ")
    names = {"np": library, **arrays}
    exec("\n".join(statements), names)
    return eval(result, names)


def check(ours, theirs):
    if isinstance(theirs, (list, tuple)):
        for pair in zip(ours, theirs, strict=True):
            check(*pair)
        return
    assert isinstance(ours, af.Tensor) or ours is True
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if not theirs.ndim and theirs.dtype == np.int32:  # NumPy's `lstsq` gives LAPACK's type of rank
        theirs = theirs.astype(ours.dtype)
    limit = 1e-5 if theirs.dtype == np.float32 else 1e-12
    np.testing.assert_allclose(ours, theirs, rtol=limit, atol=limit, strict=True)


@pytest.mark.parametrize(
    "line", (LINES + NEEDING_A_SHAPE).replace("\n\n", "\n").strip().split("\n")
)
def test_gives_numpys_result_without_waiting(line):
    with warnings.catch_warnings(action="ignore"):
        expected = run(line, np, {name: array.copy() for name, array in ARRAYS.items()})
    for state in ["ready", "pending"] + ["unsized"] * (line in LINES):
        tensors, gate = {name: af.asarray(array) for name, array in ARRAYS.items()}, Gate()
        if state != "ready":
            gate.hold(*tensors.values())
        if state == "unsized":
            tensors = {name: x[np.ones(len(x), bool)] for name, x in tensors.items()}
        try:
            result = run(line, af, tensors)
        finally:
            gate.open()
        check(result, expected)


REFUSED = {
    "np.median(x[:0])": "median: ",
    "np.percentile(x, 101)": "percentile: q must be .* from 0 to 100",
    "np.median(x + 1j)": "median: not defined for complex128",
    "np.average(x, weights=v)": "average: 1-d weights do not fit 2",
    "np.bincount(v)": "bincount: not defined for float64",
    "np.bincount(i, v)": "bincount: needs a vector and weights of its length",
    "np.bincount(-i).numpy()": "cannot count the negative number -2",
    "np.histogram(v, 0)": "at least one bin",
    "np.histogram(v, 2, (1, 0))": "finite and in order",
    "np.convolve(x, v)": "convolve: needs vectors",
    "np.interp(x, v, i)": "interp: xp has shape",
    "np.linalg.lstsq(x, v)": "lstsq: shapes .* do not align",
    "np.add(x, 1, out=v)": "add: ",
    "np.sqrt(i, out=i)": "sqrt: a result of float64 cannot go into int32",
    "np.sqrt(v, out=[])": "out must be a tensor",
    "np.where(x > 0, 1)": "where: expected a tensor",
    "np.array([v, i])": "stack: ",
    "np.sort(v, kind='best')": "sort: kind must be one of",
    "np.polyfit": r"af.submit\(numpy.polyfit, t\)",
    "np.random.normal((2,), 1, mean=2)": "'mean' is unknown or given twice",
    "np.random.normal(v, 1, 2)": "add: ",
    "np.random.choice(3, 4, replace=False)": "cannot take 4 from 3",
    "np.random.choice(0)": "cannot take 1 from 0",
    "np.random.choice(3, p=v)": "p has shape",
    "np.random.choice(6, p=v).numpy()": "p must be finite and not negative",
    "np.random.choice(4, 4, False, p=i).numpy()": "with 4 above zero",
    "np.random.shuffle([1])": "expected a tensor",
}


def test_mistakes_are_named():
    tensors = {name: af.asarray(array) for name, array in ARRAYS.items()}
    for line, message in REFUSED.items():
        with pytest.raises((AttributeError, TypeError, ValueError), match=message):
            run(line, af, tensors)


@pytest.mark.parametrize(
    "call",
    [
        "normal(3, 2, N)",
        "normal(3, size=N)",
        "normal(loc=[0, 9], scale=[1, 3], size=(N, 2))",
        "normal(np.zeros(N) + 5, 2)",
        "uniform(-1, 4, (N, 1))",
        "uniform([0, 2], 4, (N, 2))",
        "standard_normal(N, np.float32)",
        "random(N)",
        "integers(5, size=N)",
        "integers(2, 9, N, np.uint8)",
        "choice(7, N)",
        "choice(np.eye(2), N, p=[0.2, 0.8])",
        "choice(4, (N, 1), p=[0, 0.1, 0.9, 0])",
        "choice(2 * N, N, replace=False, p=np.arange(2 * N) / (N * (2 * N - 1)))",
    ],
)
def test_random_calls_have_numpys_meaning(call):
    line = f"np.random.default_rng(1).{call}"
    ours, theirs = (np.asarray(run(line, library, {"N": 20_000})) for library in (af, np))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    for moment in (np.mean, np.std):
        assert (abs(moment(ours, 0) - moment(theirs, 0)) < 0.04 * theirs.std(0)).all()


def test_random_shapes_and_orders():
    random = af.random
    shapes = [random.normal(3), random.normal((3,), 1, 2), random.randn(3), random.randint(0, 2, 3)]
    assert {x.shape for x in shapes} == {(3,)} and random.rand(2, 1).shape == (2, 1)
    assert (
        random.normal(0, 1).shape == random.uniform(2.0, 3.0).shape == random.choice(2).shape == ()
    )
    rows, generator = af.arange(60).reshape(30, 2), random.default_rng(0)
    mixed = [generator.permutation(rows), generator.choice(rows, 30, replace=False), rows.copy()]
    generator.shuffle(mixed[-1])
    for each in mixed:
        assert each.tolist() != sorted(each.tolist()) == rows.tolist()
