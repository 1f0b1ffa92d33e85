"""A compiled kernel: its parameters, and a run over the grid."""

import ctypes
import itertools
import re

import numpy as np
from numpy.lib.array_utils import byte_bounds

from . import compiler

_BARRIERS = re.compile(r"__sync(threads|warp)|__shfl")
_MOST_PARAMETER_BYTES = 4096


class Parameter(ctypes.Structure):
    _fields_ = (("access", ctypes.c_char), ("kind", ctypes.c_char), ("size", ctypes.c_int))

    def fits(self, dtype):
        same_kind = self.kind == b"V" or (self.kind == b"f") == (dtype.kind == "f")
        return same_kind and self.size == dtype.itemsize


class Span(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_void_p),
        ("end", ctypes.c_void_p),
        ("covered", ctypes.c_char_p),
        ("writable", ctypes.c_bool),
    )


class Program:
    def __init__(self, source, name):
        library = compiler.load(source, name)
        library.host_parameters.restype = ctypes.POINTER(Parameter)
        library.host_launch.restype = ctypes.c_char_p
        self._name, self._launch = name, library.host_launch
        self._has_barriers = bool(_BARRIERS.search(source))
        listed = itertools.takewhile(lambda each: each.size, library.host_parameters())
        self._parameters = list(listed)
        self.written = {i for i, each in enumerate(self._parameters) if each.access == b"w"}
        taken = 0
        for each in self._parameters:
            size = each.size if each.access == b"v" else 8
            taken += -taken % size + size
        if taken > _MOST_PARAMETER_BYTES:
            raise compiler.CompileException(f"{name}: its parameters take {taken} bytes")

    def check(self, values):
        """Real CuPy checks none of this, and the kernel then computes on garbage."""
        if len(values) != len(self._parameters):
            raise TypeError(f"{self._name} takes {len(self._parameters)} arguments")
        for position, (value, parameter) in enumerate(zip(values, self._parameters, strict=True)):
            is_array = isinstance(value, np.ndarray)
            if is_array == (parameter.access == b"v") or not parameter.fits(value.dtype):
                given = f"{value.dtype} {'array' if is_array else 'scalar'}"
                raise TypeError(f"argument {position} of {self._name} cannot be a {given}")

    def run(self, grid, block, values, in_reverse):
        sizes = (ctypes.c_uint * 6)(*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3])
        words = b"".join(map(_as_word, values))
        spans = [
            Span(*byte_bounds(value), _covered(value), position in self.written)
            for position, value in enumerate(values)
            if isinstance(value, np.ndarray) and value.size
        ]
        arrays = (Span * len(spans))(*spans)
        options = self._has_barriers, in_reverse
        if fault := self._launch(sizes, words, len(values), arrays, len(spans), *options):
            raise IndexError(f"{self._name}, {fault.decode()}")


def _as_word(value):
    if isinstance(value, np.ndarray):
        value = np.uint64(value.ctypes.data if value.size else 0)
    return value.tobytes().ljust(8, b"\0")


def _covered(view):
    """Which bytes within its bounds belong to a view that has gaps."""
    if view.flags.forc:
        return None
    start, end = byte_bounds(view)
    covered = np.zeros(end - start, np.uint8)
    shape, strides = (*view.shape, view.itemsize), (*view.strides, 1)
    np.ndarray(shape, np.uint8, covered, view.ctypes.data - start, strides)[...] = 1
    return covered.tobytes()
