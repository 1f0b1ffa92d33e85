"""The device array: its layout, its views, and methods that lead to the other modules."""

import math
import operator
import sys
import warnings

import numpy as np

from .._machine.blocks import Region
from .._machine.guard import guard
from .._machine.machine import machine
from ..cuda import memory
from .operators import with_operators

# The modules behind the methods import this one, so they are reached through the package.
_core = sys.modules[__package__]
_cupy = sys.modules[__package__.rpartition(".")[0]]


def supported(dtype):
    dtype = np.dtype(dtype)
    if dtype.char not in "?bBhHiIlLqQeEfdFD" or not dtype.isnative:
        raise ValueError(f"Unsupported dtype {dtype}")
    return dtype


def require_array(value, name):
    if not isinstance(value, ndarray):
        raise TypeError(
            f"Argument '{name}' has incorrect type (expected cupy.ndarray, got {type(value)})"
        )


class Flags:
    __slots__ = ("c_contiguous", "f_contiguous", "owndata")

    def __init__(self, c_contiguous, f_contiguous, owndata):
        self.c_contiguous, self.f_contiguous, self.owndata = c_contiguous, f_contiguous, owndata

    def __getitem__(self, name):
        if name not in ("C_CONTIGUOUS", "F_CONTIGUOUS", "OWNDATA"):
            raise KeyError(f"{name} is not defined for cupy.ndarray.flags")
        return getattr(self, name.lower())

    @property
    def forc(self):
        return self.c_contiguous or self.f_contiguous


@with_operators
class ndarray:
    # `_view` is NumPy's view of the same bytes. Only running work may look at its values.
    __slots__ = ("__weakref__", "_block", "_view", "base", "data")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        if any(length < 0 for length in shape):
            raise ValueError("Negative dimensions are not allowed")
        dtype, size = supported(dtype), math.prod(shape)
        self.base = None
        self.data = memory.alloc(size * dtype.itemsize) if memptr is None else memptr
        if not isinstance(self.data, memory.MemoryPointer):
            raise TypeError(f"Cannot convert {type(memptr).__name__} to MemoryPointer")
        if not size:
            self._block, self._view = None, np.empty(shape, dtype)
            return
        with guard:
            self._block = machine.space.find(self.data.ptr)
        if self._block is None:
            raise ValueError(f"simulator: no allocation holds the address {self.data.ptr:#x}")
        offset = self.data.ptr - self._block.ptr
        self._view = np.ndarray(shape, dtype, self._block.bytes, offset, strides, order)

    shape = property(lambda self: self._view.shape)
    strides = property(lambda self: self._view.strides)
    dtype = property(lambda self: self._view.dtype)
    size = property(lambda self: self._view.size)
    ndim = property(lambda self: self._view.ndim)
    nbytes = property(lambda self: self._view.nbytes)
    itemsize = property(lambda self: self._view.itemsize)
    device = property(lambda self: self.data.device)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    @property
    def flags(self):
        flags = self._view.flags
        return Flags(flags.c_contiguous, flags.f_contiguous, self.base is None)

    @property
    def real(self):
        return self._derive(self._view.real) if self.dtype.kind == "c" else self

    @property
    def imag(self):
        if self.dtype.kind == "c":
            return self._derive(self._view.imag)
        return _cupy.zeros(self.shape, self.dtype)

    def _region(self):
        return Region(self._block, self._view, self.data.ptr)

    def _derive(self, view):
        derived = object.__new__(ndarray)
        shift = view.ctypes.data - self._view.ctypes.data if view.size else 0
        derived.data = self.data + shift if shift else self.data
        derived._block, derived._view = self._block, view
        derived.base = self if self.base is None else self.base
        return derived

    def view(self, dtype=None):
        return self._derive(self._view.view(self.dtype if dtype is None else dtype))

    def transpose(self, *axes):
        return self._derive(self._view.transpose(*axes))

    def swapaxes(self, axis1, axis2):
        return self._derive(self._view.swapaxes(axis1, axis2))

    def squeeze(self, axis=None):
        return self._derive(self._view.squeeze(axis))

    def diagonal(self, offset=0, axis1=0, axis2=1):
        view = self._view.diagonal(offset, axis1, axis2)
        view.flags.writeable = True  # unlike NumPy's
        return self._derive(view)

    def reshape(self, *shape, order="C", copy=None):
        np.broadcast_to(False, self.shape).reshape(*shape)  # a wrong size, before any copy
        if not copy:
            try:
                return self._derive(self._view.reshape(*shape, order=order, copy=False))
            except ValueError:
                if copy is not None:
                    raise
        return self.copy(order).reshape(*shape, order=order)

    def ravel(self, order="C"):
        return self.astype(self.dtype, order, copy=False).reshape(-1, order=order)

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if casting is not None or subok is not None:
            raise TypeError("casting and subok are not supported yet")
        flags = self.flags
        in_order = {"C": flags.c_contiguous, "F": flags.f_contiguous, "A": flags.forc}
        if not copy and np.dtype(dtype) == self.dtype and in_order.get(order, True):
            return self
        return _core.elementwise.copy(self, _cupy.empty_like(self, dtype, order or "K"))

    def copy(self, order="C"):
        return _core.transfers.copy_to_current_device(self, order)

    def fill(self, value):
        if not isinstance(value, ndarray):
            value = np.asarray(value, self.dtype)
            if not value.shape and value == 0 and self.flags.c_contiguous:
                value = np.zeros_like(value)  # a memset, which loses the sign of -0.0
        if value.shape != ():
            raise ValueError("non-scalar array cannot be used for fill")
        _core.elementwise.copy(value[()], self)

    def clip(self, min=None, max=None, out=None):
        return _core.ufuncs.clip_between(self, min, max, out)

    def nonzero(self):
        return tuple(map(_cupy.asarray, self.get().nonzero()))

    def take(self, indices, axis=None):
        if axis is None:
            return self.ravel().take(indices, 0)
        return self[(slice(None),) * range(self.ndim)[axis] + (_cupy.asarray(indices),)]

    def __getitem__(self, key):
        return _core.indexing.get(self, key)

    def __setitem__(self, key, value):
        _core.indexing.put(self, key, value)

    def __len__(self):
        return len(self._view)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def sum(self, axis=None, dtype=None, out=None, keepdims=False):
        return _core.reductions.reduce("sum", self, axis, out, keepdims, dtype=dtype)

    def prod(self, axis=None, dtype=None, out=None, keepdims=False):
        return _core.reductions.reduce("prod", self, axis, out, keepdims, dtype=dtype)

    def cumsum(self, axis=None, dtype=None):
        return _cupy.cumsum(self, axis, dtype)

    def cumprod(self, axis=None, dtype=None):
        return _cupy.cumprod(self, axis, dtype)

    def mean(self, axis=None, dtype=None, out=None, keepdims=False):
        return _core.reductions.reduce("mean", self, axis, out, keepdims, dtype=dtype)

    def var(self, axis=None, dtype=None, out=None, ddof=0, keepdims=False):
        return _core.reductions.reduce("var", self, axis, out, keepdims, dtype=dtype, ddof=ddof)

    def std(self, axis=None, dtype=None, out=None, ddof=0, keepdims=False):
        return _core.reductions.reduce("std", self, axis, out, keepdims, dtype=dtype, ddof=ddof)

    def min(self, axis=None, out=None, keepdims=False):
        return _core.reductions.reduce("min", self, axis, out, keepdims)

    def max(self, axis=None, out=None, keepdims=False):
        return _core.reductions.reduce("max", self, axis, out, keepdims)

    def argmin(self, axis=None, out=None, *, keepdims=False):
        return _core.reductions.reduce("argmin", self, axis, out, keepdims)

    def argmax(self, axis=None, out=None, *, keepdims=False):
        return _core.reductions.reduce("argmax", self, axis, out, keepdims)

    def all(self, axis=None, out=None, keepdims=False):
        return _core.reductions.reduce("all", self, axis, out, keepdims)

    def any(self, axis=None, out=None, keepdims=False):
        return _core.reductions.reduce("any", self, axis, out, keepdims)

    def get(self, stream=None, order="C", out=None, blocking=True):
        return _core.transfers.download(self, stream, order, out, blocking)

    def set(self, arr, stream=None):
        _core.transfers.upload(self, arr, stream)

    def item(self):
        if self.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        if self.size > 1:
            raise ValueError("The truth value of an array with more than one element is ambiguous")
        if not self.size:
            message = "The truth value of an empty array is ambiguous"
            warnings.warn(message, DeprecationWarning, stacklevel=2)
            return False
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __complex__(self):
        return complex(self.get())

    def __repr__(self):
        return repr(self.get())

    def __str__(self):
        return str(self.get())

    def __format__(self, format_spec):
        return format(self.get(), format_spec)

    def __copy__(self):
        return self.copy()

    def __reduce__(self):
        return _cupy.array, (self.get(),)

    def __array__(self, dtype=None, copy=None):
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. Please use `.get()` instead."
        )

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if method != "__call__" or not hasattr(_cupy, ufunc.__name__):
            return NotImplemented
        if ufunc in (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal):
            # NumPy turns the scalar of `scalar < array` into a 0-d array on the way here.
            inputs = [x.item() if type(x) is np.ndarray and not x.ndim else x for x in inputs]
        return getattr(_cupy, ufunc.__name__)(*inputs, **options)

    def __array_function__(self, function, types, args, kwargs):
        if function.__module__ != "numpy" or not hasattr(_cupy, function.__name__):
            return NotImplemented
        return getattr(_cupy, function.__name__)(*args, **kwargs)

    @property
    def __cuda_array_interface__(self):
        return _core.interchange.describe(self)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return _core.interchange.export(self, stream, dl_device, copy)

    def __dlpack_device__(self):
        return (_core.interchange.DLPACK_CUDA, self.data.device_id)
