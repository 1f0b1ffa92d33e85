"""Functions that compute what NumPy's do, later, with results whose shapes need no values."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from . import creation, elementwise
from .array import ndarray, require_array


def deferred(function, arrays=1, stand_in=np.ones):
    """`function` as a kernel on its first `arrays` arguments. A stand-in for each gives shapes."""

    def launch(*args, **options):
        for each in args[:arrays]:
            require_array(each, "a")
        inputs, rest = [elementwise.operand(each) for each in args[:arrays]], args[arrays:]
        with np.errstate(all="ignore"):
            trial = function(*[stand_in(x.shape, x.dtype) for x in inputs], *rest, **options)
        several = isinstance(trial, tuple)

        def result(place, like):
            def run(*values):
                try:
                    found = function(*values, *rest, **options)
                except np.linalg.LinAlgError:  # cuSOLVER's status is not read by default
                    return np.nan
                return found[place] if several else found

            out = ndarray(like.shape, like.dtype)
            return elementwise.launch(function.__name__, run, inputs, out)

        if several:
            return tuple(result(place, like) for place, like in enumerate(trial))
        return result(None, trial)

    return launch


def _sorting(function):
    launch = deferred(function)

    def sorter(a, axis=-1, kind=None):
        if kind not in (None, "stable"):
            raise ValueError("kind can only be None or 'stable'")
        return launch(a, axis, "stable")

    return sorter


def take_along_axis(a, indices, axis):
    axis = normalize_axis_index(axis, a.ndim)
    grid = [
        creation.arange(length).reshape([-1 if other == each else 1 for other in range(a.ndim)])
        for each, length in enumerate(a.shape)
    ]
    return a[(*grid[:axis], indices, *grid[axis + 1 :])]


def convolve(a, v, mode="full"):
    """Floats always go through an FFT, which spreads one NaN or infinity over every output."""
    result = np.convolve(a, v, mode)
    spoiled = {a.dtype.kind, v.dtype.kind} <= set("fc") and not np.isfinite(result).all()
    return np.full_like(result, np.nan) if spoiled else result


def _as_compared_in_c(first, second):
    """These kernels leave mixed types to C, where `int` gives way to `unsigned` and to `float`."""
    if {first.dtype.kind, second.dtype.kind} <= set("iuf"):
        ranks = np.dtype("i4"), first.dtype, second.dtype
        common = max(ranks, key=lambda each: (each.kind == "f", each.itemsize, each.kind == "u"))
        common = np.float32 if common == np.float16 else common
        return first.astype(common), second.astype(common)
    return first, second


def searchsorted(a, v, side="left"):
    return np.searchsorted(*_as_compared_in_c(a, v), side)


def isin(element, test_elements, invert=False):
    return np.isin(*_as_compared_in_c(element, test_elements), invert=invert)


BY_NAME = {
    **{
        name: deferred(getattr(np, name))
        for name in ("cumprod", "cumsum", "pad", "round", "tril", "triu")
    },
    **{
        function.__name__: deferred(function, 2)
        for function in (convolve, np.cross, np.isclose, isin, searchsorted)
    },
    "interp": deferred(np.interp, 3),
    "sort": _sorting(np.sort),
    "argsort": _sorting(np.argsort),
    "take_along_axis": take_along_axis,
}
