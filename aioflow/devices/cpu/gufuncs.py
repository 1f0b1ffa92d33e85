"""Runs the kernels of NumPy's generalised ufuncs without the GIL.

NumPy lets go of the GIL only if a call has more than 500 results, however long they take: a
determinant holds it for seconds. Here the same kernel is called through ctypes, which lets go.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from aioflow.devices.interface import Array, DType

_MOST_RESULTS_UNDER_GIL = 500
LEAST_PRODUCTS = 1 << 22  # fewer multiplications are over in a few milliseconds
# See `numpy.ufunc._get_strided_loop`. NumPy changes this name if it changes `_CallInfo`.
_CAPSULE = b"numpy_1.24_ufunc_call_info"


class _CallInfo(ctypes.Structure):
    _fields_ = (
        ("loop", ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)),
        ("context", ctypes.c_void_p),
        ("auxdata", ctypes.c_void_p),
        ("requires_pyapi", ctypes.c_bool),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_CallInfo), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def keeps_gil(out: Array) -> bool:
    """Whether NumPy would keep the GIL while it fills `out`."""
    return bool(0 < out.size <= _MOST_RESULTS_UNDER_GIL)


def run(gufunc: Any, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
    """Fill `outputs`; False if this NumPy has no such kernel to offer.

    Nothing is cast or checked: the arrays have the kernel's dtypes and all of its core axes, and
    the inputs' other axes broadcast to the outputs'. Floating-point errors go unreported.
    """
    arrays = [*inputs, *outputs]
    kernel = _kernel(gufunc, tuple(each.dtype for each in arrays))
    if kernel is None or not all(each.flags.aligned for each in arrays):
        return False
    info, cores, _ = kernel
    batch = outputs[0].shape[: outputs[0].ndim - len(cores[len(inputs)])]
    lengths: dict[str, int] = {}
    steps = [0] * len(arrays)  # from one matrix to the next, of which a call has only one
    for place, (array, core) in enumerate(zip(arrays, cores, strict=True)):
        first = array.ndim - len(core)
        for name, length in zip(core, array.shape[first:], strict=True):
            if lengths.setdefault(name, length) != length:
                return False
        steps += array.strides[first:]
        if array.shape[:first] != batch:
            arrays[place] = np.broadcast_to(array, batch + array.shape[first:])
    sizes, strides = _words([1, *lengths.values()]), _words(steps)
    for index in np.ndindex(batch):
        data = _words([each[(*index, ...)].ctypes.data for each in arrays])
        if info.loop(info.context, data, sizes, strides, info.auxdata):
            return False
    return True


def _words(values: Sequence[int]) -> Any:
    return (ctypes.c_ssize_t * len(values))(*values)


@functools.cache
def _kernel(gufunc: Any, dtypes: tuple[DType, ...]) -> tuple[Any, list[list[str]], object] | None:
    """Its `_CallInfo`, the names of each operand's core axes, and the capsule that owns it."""
    try:
        found, capsule = gufunc._resolve_dtypes_and_context(dtypes)
        gufunc._get_strided_loop(capsule)
        info = _open_capsule(capsule, _CAPSULE).contents
    except (AttributeError, TypeError, ValueError):
        return None
    if found != dtypes or info.requires_pyapi:
        return None
    cores = [re.findall(r"\w+", each) for each in re.findall(r"\(.*?\)", gufunc.signature)]
    return info, cores, capsule
