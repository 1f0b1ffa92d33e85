"""Matrix products, and sums of products over labelled axes, which are done as such."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.dtypes import is_half
from aioflow.devices.interface import Array, DType, Shape, assign
from aioflow.tensor.core import checks, dtypes, shapes
from aioflow.tensor.core.op import Op
from aioflow.tensor.core.spec import Spec
from aioflow.tensor.core.table import OPS, promoted
from aioflow.tensor.core.tensor import Tensor, apply
from aioflow.tensor.interop.from_host import TensorLike, call
from aioflow.tensor.ops import elementwise

Labels = tuple[Any, ...]  # one for each axis
_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_SUBSCRIPTS = re.compile(f"{_TERM}(,{_TERM})*(->{_TERM})?")
_MATRIX_PRODUCT = re.compile(r"([a-zA-Z])([a-zA-Z]),\2([a-zA-Z])->\1\3")


class _Equation(NamedTuple):
    terms: list[Labels]
    result: Labels


def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The matrix product `x1 @ x2`, with leading axes broadcast."""
    return apply(OPS["matmul"], (x1, x2))


def einsum(subscripts: str, /, *operands: TensorLike, optimize: object = True) -> Tensor:
    """Einstein summation, in NumPy's notation. The order of the products is always chosen."""
    if not isinstance(subscripts, str):
        raise TypeError("einsum: the first argument is a string, such as 'ij,jk->ik'")
    text = subscripts.replace(" ", "")
    if len(operands) == 2 and _is_matrix_product(*operands):
        match = _MATRIX_PRODUCT.fullmatch(text)
        if match and len(set(text)) == 6 and operands[0].ndim == operands[1].ndim == 2:  # type: ignore[union-attr]
            return apply(OPS["matmul"], operands)
    if not _SUBSCRIPTS.fullmatch(text):
        raise ValueError(f"einsum: {subscripts!r} is not of the form 'ij,...jk->...ik'")
    if (named := text.count(",") + 1) != len(operands):
        raise ValueError(f"einsum: {subscripts!r} needs {named} operand(s), not {len(operands)}")
    return call(_EINSUM, *operands, how=text)


def tensordot(
    x1: TensorLike, x2: TensorLike, /, axes: int | tuple[shapes.ShapeLike, shapes.ShapeLike] = 2
) -> Tensor:
    """Contract the last `axes` axes of `x1` with the first of `x2`, or two lists of axes."""
    if isinstance(axes, Sequence):
        if len(axes) != 2:
            raise ValueError(f"tensordot: axes must be a count or two lists, not {axes!r}")
        pairs = tuple(checks.whole_numbers("tensordot", "axes", each) for each in axes)
    elif (count := checks.whole_number("tensordot", "axes", axes)) < 0:
        raise ValueError(f"tensordot: axes must be 0 or more, not {count}")
    else:
        pairs = tuple(range(-count, 0)), tuple(range(count))
    return call(_TENSORDOT, x1, x2, how=pairs)


def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The dot products along `axis`, with `x1` conjugated and the other axes broadcast."""
    dtype = x1._spec.dtype if isinstance(x1, Tensor) else np.asarray(x1).dtype
    if dtype is None or dtype.kind == "c":
        x1 = elementwise.conj(x1)
    return call(_VECDOT, x1, x2, how=checks.whole_number("vecdot", "axis", axis))


def dot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """NumPy's `dot`: the last axis of `x1` contracted with the last but one of `x2`."""
    if _is_matrix_product(x1, x2):
        return apply(OPS["matmul"], (x1, x2))
    return call(_DOT, x1, x2, how=None)


def _is_matrix_product(x1: Any, x2: Any) -> bool:
    """Whether they are matrices or vectors that align. `matmul` is then the quicker to start."""
    if type(x1) is not Tensor or type(x2) is not Tensor or x1._spec.device is not x2._spec.device:
        return False
    left, right = x1._spec.shape, x2._spec.shape
    if not left or not right or len(left) > 2 or len(right) > 2:
        return False
    return left[-1] == right[0]


def _einsum_equation(text: str, *operands: Shape) -> _Equation:
    inputs, arrow, output = text.partition("->")
    terms, spread = [], 0
    for term, shape in zip(inputs.split(","), operands, strict=True):
        spare = len(shape) - len(term.replace("...", ""))
        if spare < 0 or (spare and "..." not in term):
            raise ValueError(f"{term!r} does not label the axes of shape {shape}")
        terms.append(_labels(term, spare))
        spread = max(spread, spare)
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    if spread and "..." not in output:
        raise ValueError(f"the result of {text!r} needs '...' too")
    result = _labels(output, spread)
    if len(set(result)) != len(result) or not set(result) <= set().union(*terms):
        raise ValueError(f"the result of {text!r} repeats a label, or has one that no operand has")
    return _Equation(terms, result)


def _labels(term: str, spare: int) -> Labels:
    """The axes of an ellipsis are numbered from the end, so that they broadcast."""
    before, _, after = term.partition("...")
    return (*before, *range(-spare, 0), *after)


def _tensordot_equation(pairs: tuple[Shape, Shape], left: Shape, right: Shape) -> _Equation:
    ours, theirs = shapes.axes_of(pairs[0], len(left)), shapes.axes_of(pairs[1], len(right))
    if [left[axis] for axis in ours] != [right[axis] for axis in theirs]:
        raise ValueError(f"shapes {left} and {right} do not align on axes {ours} and {theirs}")
    shared = dict(zip(theirs, ours, strict=True))
    first = tuple(range(len(left)))
    second = tuple(shared.get(axis, len(left) + axis) for axis in range(len(right)))
    return _Equation([first, second], tuple(each for each in first + second if each not in ours))


def _dot_equation(_: None, left: Shape, right: Shape) -> _Equation:
    pairs = ((-1,), (max(len(right) - 2, 0),)) if left and right else ((), ())
    return _tensordot_equation(pairs, left, right)


def _vecdot_equation(axis: int, left: Shape, right: Shape) -> _Equation:
    terms = []
    for shape in (left, right):
        at, others = shapes.one_axis(axis, len(shape)), range(1 - len(shape), 0)
        terms.append((*others[:at], None, *others[at:]))
    if left[axis] != right[axis]:
        raise ValueError(f"shapes {left} and {right} differ along axis {axis}")
    return _Equation(terms, tuple(range(1 - max(len(left), len(right)), 0)))


def _lengths(terms: list[Labels], operands: Sequence[Shape]) -> dict[Any, int]:
    lengths: dict[Any, int] = {}
    for term, shape in zip(terms, operands, strict=True):
        for label, length in zip(term, shape, strict=True):
            known = lengths.get(label, 1)
            if length != shape[term.index(label)] or len({known, length} - {1}) > 1:
                which = f"axis {label!r}" if type(label) is str else "an axis"
                raise ValueError(f"shapes {' and '.join(map(str, operands))} disagree on {which}")
            lengths[label] = length if known == 1 else known
    return lengths


def _contraction(name: str, parse: Any) -> Op:
    equation_for = functools.lru_cache(maxsize=256)(parse)

    def shape(*operands: Shape, how: Any) -> Shape:
        terms, result = equation_for(how, *operands)
        lengths = _lengths(terms, operands)
        return tuple(lengths[label] for label in result)

    def compute(device: Device, out: Array, *arrays: Array, how: Any) -> None:
        _evaluate(device, equation_for(how, *[array.shape for array in arrays]), arrays, out)

    def cost(result: Spec, *operands: Spec) -> int:
        """At most every element of one meets every element of the others."""
        return math.prod(spec.size for spec in operands) // 16

    return Op(name, shape, promoted, compute, cost=cost, takes_bfloat16=True)


class _Factor(NamedTuple):
    array: Array
    labels: Labels

    def arranged(self, *groups: Sequence[Any]) -> Array:
        """With one axis for each group of labels."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        shape = [math.prod(self.array.shape[axis] for axis in group) for group in axes]
        return self.array.transpose([axis for group in axes for axis in group]).reshape(shape)


def _evaluate(device: Device, equation: _Equation, arrays: Sequence[Array], out: Array) -> None:
    if not all(array.size for array in arrays):
        out[...] = 0
        return
    terms, result = equation
    lengths = _lengths(terms, [array.shape for array in arrays])
    dtype = dtypes.float32 if is_half(out.dtype) else out.dtype
    # The CPU's products read 16-bit weights as they are.
    keeps_halves = device is CPU and dtype == dtypes.float32
    factors = [
        _distinct(
            array if keeps_halves and is_half(array.dtype) else array.astype(dtype, copy=False),
            term,
        )
        for array, term in zip(arrays, terms, strict=True)
    ]

    def needed(*besides: int) -> set[Any]:
        others = [each.labels for place, each in enumerate(factors) if place not in besides]
        return set(result).union(*others)

    def product_size(pair: tuple[int, int]) -> int:
        kept = needed(*pair) & {*factors[pair[0]].labels, *factors[pair[1]].labels}
        return math.prod(lengths[label] for label in kept)

    factors = [_summed(device, each, needed(place), dtype) for place, each in enumerate(factors)]
    while len(factors) > 1:
        pair = min(((i, j) for j in range(len(factors)) for i in range(j)), key=product_size)
        kept, right, left = needed(*pair), factors.pop(pair[1]), factors.pop(pair[0])
        factors.append(_product(device, left, right, kept, lengths, dtype))
    array = factors[0].arranged(*[[label] * (lengths[label] > 1) for label in result])
    device._map(assign, (array,), out)


def _distinct(array: Array, labels: Labels) -> _Factor:
    """Without axes of length 1, which broadcast, and with the diagonal of any repeated label."""
    labels = tuple(label for label, n in zip(labels, array.shape, strict=True) if n > 1)
    array = array.squeeze()
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        array = array.diagonal(0, first, second)
        labels = (*labels[:first], *labels[first + 1 : second], *labels[second + 1 :], repeated[0])
    return _Factor(array, labels)


def _summed(device: Device, factor: _Factor, kept: set[Any], dtype: DType) -> _Factor:
    array, labels = factor
    axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    if not axes:
        return factor
    total = device._empty(shapes.reduced(array.shape, axis=axes, keepdims=True), dtype)
    device._reduce("sum", array.astype(dtype, copy=False), axes, total, dtype=dtype)
    return _Factor(total.squeeze(axes), tuple(filter(kept.__contains__, labels)))


def _product(
    device: Device,
    left: _Factor,
    right: _Factor,
    kept: set[Any],
    lengths: dict[Any, int],
    dtype: DType,
) -> _Factor:
    batch = [[label] for label in left.labels if label in right.labels and label in kept]
    inner = [label for label in left.labels if label not in kept]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    first, second = left.arranged(*batch, rows, inner), right.arranged(*batch, inner, columns)
    out = device._empty((*first.shape[:-1], second.shape[-1]), dtype)
    if inner:
        device._matmul(first, second, out)
    else:
        wide = [each.astype(dtype, copy=False) for each in (first, second)]
        device._map(device._xp.multiply, wide, out)
    labels = (*map(operator.itemgetter(0), batch), *rows, *columns)
    return _Factor(out.reshape([lengths[label] for label in labels]), labels)


_EINSUM = _contraction("einsum", _einsum_equation)
_TENSORDOT = _contraction("tensordot", _tensordot_equation)
_VECDOT = _contraction("vecdot", _vecdot_equation)
_DOT = _contraction("dot", _dot_equation)
