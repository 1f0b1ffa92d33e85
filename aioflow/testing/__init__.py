"""Helpers for testing code that uses aioflow. The fixtures come with the pytest plugin."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioflow.devices.dtypes import is_bfloat16, kind_of
from aioflow.tensor import Tensor

__all__ = ["assert_close"]

# Relative and absolute, by the size of a real component.
_TOLERANCES = {2: (1e-2, 1e-3), 4: (1e-4, 1e-5), 8: (1e-7, 1e-10)}
_BFLOAT16_TOLERANCES = 4e-2, 8e-3


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
) -> None:
    """Block for both values and raise `AssertionError` unless they agree in shape and elements.

    Each may be a tensor on any device, an array, a list or a number. By default integers must be
    equal, and floats as close as the less precise of the two dtypes allows.
    """
    __tracebackhide__ = True
    got, wanted = _on_host(actual), _on_host(expected)
    if got.shape != wanted.shape:
        raise AssertionError(f"shapes differ: got {got.shape}, expected {wanted.shape}")
    usual = [_tolerances(each) for each in (got, wanted) if kind_of(each.dtype) in "fc"]
    got, wanted = (x.astype(np.float32) if is_bfloat16(x.dtype) else x for x in (got, wanted))
    if not usual and rtol is None and atol is None:
        np.testing.assert_array_equal(got, wanted)
        return
    usual_rtol, usual_atol = max(usual, default=(0.0, 0.0))
    np.testing.assert_allclose(
        got,
        wanted,
        rtol=usual_rtol if rtol is None else rtol,
        atol=usual_atol if atol is None else atol,
        equal_nan=equal_nan,
    )


def _tolerances(floats: NDArray[Any]) -> tuple[float, float]:
    if is_bfloat16(floats.dtype):
        return _BFLOAT16_TOLERANCES
    return _TOLERANCES[min(floats.real.itemsize, 8)]


def _on_host(value: Any) -> NDArray[Any]:
    return value.numpy() if isinstance(value, Tensor) else np.asarray(value)
