"""`where` without branches: NumPy's own takes seven times as long on a mask with no pattern."""

from __future__ import annotations

from typing import Any

import numpy as np

from aioflow.devices.interface import Array

_SHORTEST_ROW = 128
FEWEST_ELEMENTS = 1 << 12  # below this, three calls cost more than the branches


def select(condition: Any, x1: Any, x2: Any) -> Array:
    """`np.where`, by arithmetic on the bits, so that NaN and the sign of a zero are kept."""
    given = [each for each in (x1, x2) if isinstance(each, np.ndarray)]
    if not given or getattr(condition, "dtype", None) != np.bool_:
        return np.where(condition, x1, x2)
    dtype, shape = given[0].dtype, condition.shape
    if (
        condition.size < FEWEST_ELEMENTS
        or dtype.kind not in "fiu"
        or any(each.shape != shape or each.dtype != dtype for each in given)
        or (len(given) == 1 and np.result_type(x1, x2) != dtype)
    ):
        return np.where(condition, x1, x2)
    bits = f"u{dtype.itemsize}"
    first, second = (_as_array(each, dtype).view(bits) for each in (x1, x2))
    chosen = np.bitwise_xor(first, second)
    np.multiply(chosen, condition, chosen)
    return np.bitwise_xor(chosen, second, chosen).view(dtype)


def _as_array(value: Any, dtype: np.dtype[Any]) -> Array:
    """A number is converted as `np.where` does it."""
    return value if isinstance(value, np.ndarray) else np.where(True, value, np.zeros((), dtype))


def extreme(ufunc: np.ufunc, x: Any, y: Any, out: Any = None) -> Any:
    """`maximum` or `minimum`. NumPy compares floats with a row thrice as fast as with a number."""
    with_number = type(y) in (int, float) and type(x) is np.ndarray and x.dtype.char in "fd"
    if with_number and x.ndim > 1 and _SHORTEST_ROW <= x.shape[-1] <= x.size // 8:
        y = np.full(x.shape[-1], y, x.dtype)
    return ufunc(x, y, out=out)
