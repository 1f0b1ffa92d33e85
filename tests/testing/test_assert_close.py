import math

import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close
from tests.support import boom


@pytest.mark.parametrize(
    ("dtype", "near", "far"),
    [("float16", 4e-3, 3e-2), ("float32", 5e-5, 3e-4), ("float64", 5e-8, 3e-7)],
)
def test_the_less_precise_side_sets_the_tolerance(aioflow_device, dtype, near, far):
    ones = af.ones(3, dtype=dtype)
    assert_close(ones, [1 + near] * 3)
    assert_close([1 + near] * 3, ones)
    with pytest.raises(AssertionError, match="Mismatched elements: 1 / 3"):
        assert_close(ones, [1, 1, 1 + far])


def test_complex_numbers_take_the_tolerance_of_their_parts():
    assert_close(np.complex64(1j), 1.00005j)
    with pytest.raises(AssertionError):
        assert_close(np.complex128(1j), 1.00005j)


def test_integers_and_booleans_must_be_equal_unless_a_tolerance_is_given():
    large = af.asarray([2**60])
    assert_close(large, [2**60])
    assert_close(af.asarray([3], dtype=af.uint8), np.uint8([4]), atol=1)
    for actual, expected in [(large, [2**60 + 1]), (large > 0, [False])]:
        with pytest.raises(AssertionError):
            assert_close(actual, expected)


def test_given_tolerances_replace_the_usual_ones():
    assert_close(1.0, 1.05, rtol=0.1)
    with pytest.raises(AssertionError):
        assert_close(np.float32(1), 1.00001, rtol=0, atol=0)


def test_shapes_are_not_broadcast():
    with pytest.raises(AssertionError, match=r"got \(3,\), expected \(\)"):
        assert_close(af.ones(3), 1.0)


def test_nan_equals_nan_unless_asked_otherwise():
    values = [math.nan, math.inf]
    assert_close(af.asarray(values), values)
    with pytest.raises(AssertionError):
        assert_close(af.asarray(values), values, equal_nan=False)
    with pytest.raises(AssertionError):
        assert_close(af.asarray(values), [math.nan, -math.inf])


def test_a_spoilt_tensor_raises_its_own_failure():
    tensor = af.ones(3)
    af.submit(boom, writes=[tensor])
    with pytest.raises(ValueError, match="boom"):
        assert_close(tensor, [1, 1, 1])
