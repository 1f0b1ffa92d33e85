"""Seeded random programs over the whole op table and every way of writing to a tensor.

A program runs on NumPy or on aioflow. It is grown a step at a time, and keeps a step only if NumPy
accepts it and other roundings of the earlier steps would hardly change the outcome.
"""

import math
import operator
import random
import warnings
from typing import Any, NamedTuple

import numpy as np

import aioflow as af
from aioflow.tensor import UFUNCS
from tests.tensor.standard import CALLS, IN_PLACE, Draw, axis, finite, of_one
from tests.tensor.test_standard import BLOCKING, converted, find, parts

TOLERANCE = 1e-3
_LARGEST = 1e3

# These give no tensor, or one that the standard leaves open: garbage, an order or a sign.
_LEFT_OUT = """
    broadcast_shapes can_cast finfo iinfo isdtype result_type Tensor.ndim Tensor.shape Tensor.size
    empty empty_like from_dlpack unique_values linalg.eig linalg.eigh linalg.eigvals linalg.svd
"""
# On reals, these round alike on every back end.
_EXACT = """
    abs add ceil clip concat flip floor max maximum min minimum multiply negative positive round
    sign sort square stack subtract trunc where
"""
_VIEWS = {
    "whole": lambda x: x,
    "reversed": lambda x: x[::-1],
    "mirrored": lambda x: x[..., ::-1],
    "transposed": lambda x: x.mT,
    "head": lambda x: x[:-1],
    "tail": lambda x: x[1:],
    "alternate": lambda x: x[..., ::2],
    "row": lambda x: x[0, ...],
}


def _softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _gelu(x):
    return (x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2).astype(x.dtype)


def _layer_norm(x, eps):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def _sorted(name):
    def function(x, axis=-1, descending=False):
        if not descending:
            return getattr(np, name)(x, axis=axis, stable=True)
        found = np.flip(getattr(np, name)(np.flip(x, axis), axis=axis, stable=True), axis)
        return found if name == "sort" else x.shape[axis] - 1 - found

    return function


def _real(d):
    return np.atleast_1d(d.array(None, d.dtype if "float" in d.dtype else "float32", least=1))


_IN_NUMPY = {
    "argsort": _sorted("argsort"),
    "gelu": _gelu,
    "layer_norm": _layer_norm,
    "log_softmax": lambda x, axis=-1: np.log(_softmax(x, axis)),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": lambda x, axis=-1: _softmax(x, axis),
    "sort": _sorted("sort"),
}
_CALLS = {
    **{name: CALLS[name] for name in sorted(CALLS.keys() - {*_LEFT_OUT.split(), *BLOCKING})},
    **dict.fromkeys(["gelu", "relu", "sigmoid"], of_one(make=_real)),
    **dict.fromkeys(["softmax", "log_softmax"], of_one(make=_real, axis=axis)),
    "einsum": lambda d: (["...i,...i->...", x := _real(d), d.array(x.shape, x.dtype)], {}),
    "isclose": of_one(lambda d, x: [d.array(x.shape)]),
    "layer_norm": lambda d: ([_real(d)], {"eps": 0.1}),
    "linalg.matrix_rank": of_one(make=lambda d: np.atleast_2d(d.matrices())),
    "pad": of_one(lambda d, x: [d.number(0, 2)], make=finite),
    "round": of_one(lambda d, x: d.pick([], [1]), make=_real),
}
_UPDATES = [f"Tensor.__i{name}__" for name in [*IN_PLACE.split(), "matmul"]]
_FUSED = """
    all any argmax argmin astype clip gelu layer_norm log_softmax matmul max mean min prod sigmoid
    softmax std sum var where
"""


class Use:
    """An operand: an input or an earlier result, through one of the views."""

    def __init__(self, key, view="whole"):
        self.key, self.view = key, view

    def __repr__(self):
        return self.key if self.view == "whole" else f"{self.view}({self.key})"


class Step(NamedTuple):
    name: str
    args: Any
    keywords: dict
    through_numpy: bool = False  # as in `np.exp(tensor, out=tensor)`

    @property
    def target(self):
        updates = self.name in (*_UPDATES, "Tensor.__setitem__", "add.at")
        return self.args[0] if updates else self.keywords.get("out")

    def function(self, library):
        if self.name == "add.at":
            return np.add.at
        if library is np and self.name in _IN_NUMPY:
            return _IN_NUMPY[self.name]
        return find(np if self.through_numpy else library, self.name)


class _Alike(Draw):
    """Draws mostly one shape and dtype, so that results fit later steps."""

    def __init__(self, source):
        super().__init__(source, special=False)
        self.dtype = self.pick(self.dtype, "float32", "float64")
        self.usual = self.pick((5,), (4, 4), (3, 5), (2, 3, 3), (3, 20))

    def shape(self, least=0, most=3):
        fits = least <= len(self.usual) <= most and not self.seldom()
        return self.usual if fits else super().shape(least, most)


class Program:
    def __init__(self, seed, length=10):
        self.inputs, self.steps = {}, []
        self._draw = d = _Alike(random.Random(seed))
        self._values = {}
        while len(self.steps) < length:
            self._try_a_step()
        self.captured = [key for key in self.inputs if d.number(0, 3) == 0]
        *earlier, last = [key for key in self._values if key not in self.inputs] or [*self.inputs]
        self.returned = [*[key for key in earlier if d.flag()], last]
        self.expected = [self._values[key] for key in (*self.returned, *self.inputs)]

    def __str__(self):
        inputs = [f"{key}: {x.dtype}{list(x.shape)}" for key, x in self.inputs.items()]
        steps = [f"r{at} = {step}" for at, step in enumerate(self.steps)]
        return "\n".join([*inputs, *steps, f"return {self.returned}, captured {self.captured}"])

    def run(self, library, inputs, nudge=0):
        """Every input and result. With `nudge`, inexact steps err by that many roundings."""
        values = dict(inputs)
        for at, step in enumerate(self.steps):
            args, keywords = _resolved((step.args, step.keywords), values)
            results = step.function(library)(*args, **keywords)
            if step.target is not None:
                results = [_resolved(step.target, values)]
            else:  # copies, since NumPy gives a view in some cases where we do not
                copy = np.array if library is np else lambda x: af.asarray(x, copy=True)
                results = [*map(copy, results if type(results) is list else parts(results))]
                values |= {f"r{at}.{n}": each for n, each in enumerate(results)}
            for each in results if nudge else ():
                if each.dtype.kind == "c" or (each.dtype.kind == "f" and not _is_exact(step)):
                    signs = np.resize([1, 1, -1] if abs(nudge) % 2 else [1], each.shape)
                    each += (abs(each) + 0.1) * signs * nudge * np.finfo(each.dtype).eps
        return values

    def _try_a_step(self):
        inputs, count = dict(self.inputs), len(self.steps)
        try:
            with warnings.catch_warnings(), np.errstate(all="raise"):
                warnings.simplefilter("error")
                self.steps.append(self._step())
                values, *others = [
                    self.run(np, {key: x.copy() for key, x in self.inputs.items()}, nudge)
                    for nudge in (0, 8, -8, 9, -9)
                ]
                if all(_is_steady(x, [each[key] for each in others]) for key, x in values.items()):
                    self._values = values
                    return
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, Warning):
            pass
        self.inputs, self.steps = inputs, self.steps[:count]

    def _step(self):
        d = self._draw
        way = d.pick("any", "any", "fused", "fused", "ufunc", "out", "out", "update", "assign")
        if way == "assign" and d.number(0, 3) == 0:
            x = d.array(least=1)
            rows = d.positions(len(x), (3,))
            return Step(
                "add.at", [*map(self._use, (x, rows, d.array((3, *x.shape[1:]), x.dtype)))], {}
            )
        names = {
            "any": _CALLS,
            "fused": _FUSED.split(),
            "ufunc": UFUNCS,
            "out": [*UFUNCS, "matmul", "add", "multiply", "maximum"],
            "update": _UPDATES,
            "assign": ["Tensor.__setitem__"],
        }
        name = d.pick(*names[way])
        # The values of these are drawn with care: well conditioned, sorted or not negative.
        fresh = name.startswith(("linalg", "searchsorted", "repeat"))
        args, keywords = converted(_CALLS[name](d), lambda x: self._use(x, fresh=fresh))
        step = Step(name, args, keywords)
        if name.startswith("logical") and any(map(np.iscomplexobj, self._value(args))):
            raise TypeError("CuPy refuses these")
        if name == "astype" and args[1].kind == "u":
            step = Step(name, [self._use(abs(self._value(args[0])), fresh=True), args[1]], keywords)
        if name == "Tensor.__setitem__" and type(args[1]) is Use and args[1].key == args[0].key:
            raise ValueError("NumPy reads such a mask while it overwrites it")
        if name == "Tensor.__setitem__" and type(args[2]) is Use:
            np.empty(0, self._value(args[2]).dtype).astype(
                self._value(args[0]).dtype, casting="same_kind"
            )
        if way != "out":
            return step
        result = np.asarray(step.function(np)(*self._value(args)))
        shape = (2, *result.shape) if d.seldom() and name != "matmul" else result.shape
        out = self._use(d.array(shape, d.pick(*[result.dtype] * 4, "float32", "float64")))
        return Step(name, args, {"out": out}, name == "matmul" or d.flag())

    def _value(self, use):
        return _resolved(use, self.inputs | self._values)

    def _use(self, array, fresh=False):
        """Mostly something that the program has already, with the shape and dtype of `array`."""
        d = self._draw
        fitting = [
            Use(key, view)
            for key, x in self._values.items()
            if x.dtype == array.dtype
            for view in ["whole"] * 4 + [*_VIEWS] * (x.ndim > 1 and x.size > 0)
            + ["reversed", "head", "tail"] * (x.ndim == 1)
            if _VIEWS[view](x).shape == array.shape
        ]  # fmt: skip
        if fitting and not fresh and not d.seldom():
            return d.pick(*fitting[-20:])
        self.inputs[key := f"x{len(self.inputs)}"] = np.asarray(array)  # not a NumPy scalar
        return Use(key)


def _resolved(value, values):
    if type(value) is Use:
        return _VIEWS[value.view](values[value.key])
    if isinstance(value, dict):
        return {key: _resolved(item, values) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_resolved(item, values) for item in value)
    return value


def _is_exact(step):
    return step.name in _EXACT.split() or step.function(np) in (operator.iadd, operator.isub)


def _is_steady(x, others):
    if x.size > 2000 or any(each.shape != x.shape for each in others):
        return False
    if x.dtype.kind not in "fc":
        return all((each == x).all() for each in others)
    limit = TOLERANCE / 4 * (1 + abs(x))
    return (abs(x) < _LARGEST).all() and all((abs(each - x) <= limit).all() for each in others)
