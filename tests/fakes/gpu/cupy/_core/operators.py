"""The array's operators, each of which calls a ufunc."""

import sys

_cupy = sys.modules[__package__.rpartition(".")[0]]  # not yet filled when this is imported


def _forward(name):
    def method(self, *other):
        if other and getattr(other[0], "__array_ufunc__", True) is None:
            return NotImplemented
        return getattr(_cupy, name)(self, *other)

    return method


def _reflected(name):
    return lambda self, other: getattr(_cupy, name)(other, self)


def _in_place(name):
    return lambda self, other: getattr(_cupy, name)(self, other, out=self)


def with_operators(cls):
    arithmetic = """
        add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder
        pow:power and:bitwise_and or:bitwise_or xor:bitwise_xor lshift:left_shift rshift:right_shift
    """
    forward_only = """
        eq:equal ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal
        neg:negative pos:positive abs:absolute invert:invert
    """
    for entries, makers in (
        (arithmetic, {"": _forward, "r": _reflected, "i": _in_place}),
        ("matmul:matmul", {"": _forward, "r": _reflected}),
        (forward_only, {"": _forward}),
    ):
        for entry in entries.split():
            dunder, name = entry.split(":")
            for prefix, make in makers.items():
                setattr(cls, f"__{prefix}{dunder}__", make(name))
    return cls
