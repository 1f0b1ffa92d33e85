"""NumPy's keywords on the reductions and statistics."""

import warnings

import numpy as np
import pytest

import aioflow as af
from tests.tensor.marks import on_cpu_and_one_gpu

pytestmark = on_cpu_and_one_gpu

NAN_REDUCTIONS = ["nansum", "nanmean", "nanvar", "nanstd", "nanmin", "nanmax"]
MASK = np.array([True, False, True, True])


def sample(dtype):
    x = (np.random.default_rng(0).random((3, 4)) * 20 - 4).astype(dtype)
    if x.dtype.kind in "fc":
        x[0, 2] = x[1] = np.nan
    return x


def compare(name, x, *args, **options):
    with warnings.catch_warnings(action="ignore"):  # NumPy warns of the row that is all NaN
        expected = np.asarray(getattr(np, name)(x, *args, **options))
    found = getattr(af, name)(af.asarray(x), *args, **options).numpy()
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("name", [*NAN_REDUCTIONS, "var", "std"])
@pytest.mark.parametrize(
    ("dtype", "axis"),
    [
        ("bool", 1),
        ("int8", None),
        ("float32", (0,)),
        ("float64", None),
        ("float64", 1),
        ("complex64", 1),
    ],
)
def test_keywords_mean_what_they_do_in_numpy(name, dtype, axis):
    x, extreme = sample(dtype), name in ("nanmin", "nanmax")
    cases = [{"keepdims": True}]
    if name in NAN_REDUCTIONS:
        cases += [{"out": None}]
    if extreme or name == "nansum":
        cases += [{"initial": 1}, {"initial": 5, "where": MASK}, {"initial": 0, "where": False}]
    if not extreme:
        wanted = ["complex128"] if dtype == "complex64" else ["float32", "float64"]
        cases += [{"dtype": each} for each in (None, *wanted)]
    if name in ("nanmean", "nanvar", "nanstd"):
        cases += [{"where": MASK}]
    if name in ("nanvar", "nanstd"):
        cases += [{"ddof": 1}, {"mean": np.full((1, 1), 2.0)}]
    for options in cases:
        compare(name, x, axis=axis, **options)


@pytest.mark.parametrize("name", [*NAN_REDUCTIONS, "median"])
def test_out_is_filled_and_returned(name):
    x, out = af.asarray(sample("float32")), af.zeros(4)
    function = getattr(af, name)
    assert function(x, 0, out=out) is out
    np.testing.assert_array_equal(out.numpy(), function(x, 0).numpy())
    with pytest.raises(ValueError, match=f"^{name}: "):
        function(x, 1, out=out)


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantile_methods(method):
    x = np.random.default_rng(0).random((3, 6))
    compare("quantile", x, [0, 0.1, 0.3, 0.5, 0.77, 1], axis=1, method=method)
    compare("percentile", x, 35, method=method)


def test_corners():
    compare("nanmax", np.zeros((0, 2)), 0, initial=3)
    compare("nanmin", sample("float64"), 1, initial=np.nan, where=MASK)
    compare("nanstd", sample("float64"), 0, "float32", None, 1, True)
    compare("nanvar", sample("float64"), 0, correction=1)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("nanmean", {"dtype": int}, TypeError, "dtype must be a float"),
        ("nanmax", {"where": MASK}, ValueError, "where needs an initial"),
        ("nansum", {"where": MASK * 1}, TypeError, "where must be booleans"),
        ("nansum", {"where": np.ones((2, 3, 4), bool)}, ValueError, "shape"),
        ("quantile", {"q": 0.5, "method": "best"}, ValueError, "method must be one of"),
    ],
)
def test_wrong_keywords_are_refused(name, options, error, message):
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        getattr(af, name)(af.asarray(sample("float64")), **options)
