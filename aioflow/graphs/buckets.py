"""`af.Bucket`: rounds a growing axis up to a power of two, so that a graph needs few traces."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aioflow.graphs.cache import ARRAY_TYPES
from aioflow.runtime import tree_flatten, tree_unflatten, type_name
from aioflow.tensor import Tensor, creation, manipulation, views


@dataclasses.dataclass(frozen=True, init=False)
class Bucket:
    """One length that varies between a graph's calls: `af.graph(buckets=af.Bucket(...))`.

    The graph rounds it up to a power of two, so lengths up to n take about log2(n) traces.

    `names` are the function's parameters that have this length. A tensor or a NumPy array, or each
    one in a container, is padded at the end of `axis`, and is read-only in the function. An `int`
    is rounded up. None is left alone, and so is a length of 0.

    The function sees the padded size, and must keep the padding from affecting the real elements.
    Ops that treat each position separately do that by themselves. A sum, a softmax or a product
    along the axis needs a mask, such as `af.arange(x.shape[0]) < n`. A random op draws for the
    padded shape.

    Args:
        axis: The axis to pad, or a tuple with one for each name.
        out_axis: The axis along which each result is cut back to the true length, or None if the
            results lack it. For a function that returns a tuple, it may be a tuple of these.
        length: A parameter through which the graph passes the true length, as a 0-d int64 tensor.
            The caller leaves it out.
        pad: The number to pad with. By default the last position is repeated, which keeps indices
            valid, and makes `cache[rows] = values` write only what it would have written anyway.
        minimum: The smallest size to trace.
        maximum: The largest size, such as a cache's capacity. A longer call raises `ValueError`.
    """

    names: tuple[str, ...]
    axes: tuple[int, ...]
    out_axis: int | tuple[int | None, ...] | None
    length: str | None
    pad: complex | None
    minimum: int
    maximum: int | None

    def __init__(
        self,
        *names: str,
        axis: int | tuple[int, ...] = 0,
        out_axis: int | tuple[int | None, ...] | None,
        length: str | None = None,
        pad: complex | None = None,
        minimum: int = 1,
        maximum: int | None = None,
    ) -> None:
        axes = axis if isinstance(axis, tuple) else (axis,) * len(names)
        out_axes = out_axis if isinstance(out_axis, tuple) else (out_axis,)
        if not names or not all(isinstance(each, str) for each in names):
            raise TypeError(f"Bucket: expected the names of one or more parameters, not {names!r}")
        if len(axes) != len(names) or not all(type(each) is int for each in axes):
            raise TypeError(f"Bucket: axis must be an int, or one for each name, not {axis!r}")
        if not all(each is None or type(each) is int for each in out_axes):
            raise TypeError(
                f"Bucket: out_axis must be an int, None or a tuple of these, not {out_axis!r}"
            )
        if length is not None and (not isinstance(length, str) or length in names):
            raise TypeError(f"Bucket: length must name another parameter, not {length!r}")
        if pad is not None and not isinstance(pad, (int, float, complex, np.number)):
            raise TypeError(f"Bucket: pad must be a number or None, not {type_name(pad)}")
        if type(minimum) is not int or minimum < 1:
            raise ValueError(f"Bucket: minimum must be a whole number, 1 or more, not {minimum!r}")
        if maximum is not None and (type(maximum) is not int or maximum < minimum):
            raise ValueError(
                f"Bucket: maximum must be a whole number, {minimum} or more, not {maximum!r}"
            )
        vars(self).update(names=names, axes=axes, out_axis=out_axis, length=length, pad=pad)
        vars(self).update(minimum=minimum, maximum=maximum)

    def size_for(self, length: int) -> int:
        """The size that `length` is rounded up to."""
        if length < 0 or (self.maximum is not None and length > self.maximum):
            limit = "below 0" if length < 0 else f"over the bucket's maximum of {self.maximum}"
            raise ValueError(f"{self.names[0]} has length {length}, which is {limit}")
        if not length:
            return 0
        size = self.minimum if length <= self.minimum else 1 << (length - 1).bit_length()
        return size if self.maximum is None else min(size, self.maximum)


class Bucketer:
    """Applies a graph's buckets to the arguments and the results of each call."""

    def __init__(self, name: str, function: Callable[..., Any], buckets: Sequence[Bucket]) -> None:
        self._name, self._buckets = name, buckets
        self._signature = inspect.signature(function)
        named = [
            each.name
            for each in self._signature.parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        for bucket in buckets:
            for each in (*bucket.names, bucket.length):
                if each is not None and each not in named:
                    raise TypeError(f"graph: {name} has no parameter {each!r} for a bucket")

    def pad(
        self, args: tuple[Any, ...], keywords: dict[str, Any], *, is_bound: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any], list[int | None]]:
        """The arguments for the function, and each bucket's true length.

        `is_bound` says that the function has become a method, so `args` lacks the first.
        """
        call = self._signature.bind_partial(*[None] * is_bound, *args, **keywords)
        lengths = [self._pad_bucket(bucket, call.arguments) for bucket in self._buckets]
        return call.args[is_bound:], call.kwargs, lengths

    def trim(self, result: Any, lengths: Sequence[int | None]) -> Any:
        """The function's result without the padding."""
        for bucket, length in zip(self._buckets, lengths, strict=True):
            axes = bucket.out_axis
            if length is None or axes is None:
                continue
            size = bucket.size_for(length)
            if not isinstance(axes, tuple):
                result = self._trim(result, axes, length, size)
                continue
            if not isinstance(result, tuple) or len(result) != len(axes):
                raise ValueError(
                    f"{self._name}: out_axis={axes} needs a tuple of {len(axes)} results"
                )
            parts = [self._trim(*each, length, size) for each in zip(result, axes, strict=True)]
            result = getattr(type(result), "_make", tuple)(parts)
        return result

    def _pad_bucket(self, bucket: Bucket, given: dict[str, Any]) -> int | None:
        """Changes `given`. Returns the true length, or None if no argument has one."""
        found: dict[int, str] = {}  # each length, and a parameter that has it
        device = None
        flattened = []
        for name, axis in zip(bucket.names, bucket.axes, strict=True):
            parameter = self._signature.parameters[name]
            value = given.get(name, parameter.default)
            if value is None or value is parameter.empty:
                continue
            if isinstance(value, (int, np.integer)) and not isinstance(value, bool):
                found[int(value)] = name
                given[name] = bucket.size_for(int(value))
                continue
            arrays: list[Any] = []
            flattened.append((name, axis, tree_flatten(value, arrays, ARRAY_TYPES), arrays))
            if not arrays:
                raise TypeError(
                    f"{self._name}: {name} is bucketed, so it must be an int or hold tensors, "
                    f"not {type_name(value)}"
                )
            for each in arrays:
                if not -each.ndim <= axis < each.ndim:
                    raise ValueError(
                        f"{self._name}: {name} of shape {each.shape} has no axis {axis}"
                    )
                found[each.shape[axis]] = name
                device = each.device if type(each) is Tensor else device
        if len(found) > 1:
            lengths = ", ".join(f"{length} in {name}" for length, name in found.items())
            raise ValueError(f"{self._name}: a bucket needs one length, but got {lengths}")
        if not found:
            return None
        (length,) = found
        extra = bucket.size_for(length) - length
        for name, axis, tree, arrays in flattened:
            padded = [_padded(each, axis, extra, bucket.pad) for each in arrays]
            given[name] = tree_unflatten(tree, iter(padded))
        if bucket.length is not None:
            if bucket.length in given:
                raise TypeError(f"{self._name}: the graph passes {bucket.length}; leave it out")
            given[bucket.length] = creation.full((), length, np.int64, device=device)
        return length

    def _trim(self, result: Any, axis: int | None, length: int, size: int) -> Any:
        if axis is None:
            return result
        tensors: list[Tensor] = []
        tree = tree_flatten(result, tensors, (Tensor,))
        for each in tensors:
            if not -each.ndim <= axis < each.ndim or each.shape[axis] != size:
                raise ValueError(
                    f"{self._name}: a result of shape {each.shape} does not have the padded size "
                    f"{size} on out_axis {axis}; give None for a result that lacks the axis"
                )
        if length == size:
            return result
        trimmed = (views.sliced("graph", each, axis, slice(length)) for each in tensors)
        return tree_unflatten(tree, trimmed)


def _padded(x: Any, axis: int, extra: int, pad: complex | None) -> Any:
    """A tensor comes back read-only, padded or not, since an update to a copy would be lost."""
    if not extra:
        return views.read_only(x) if type(x) is Tensor else x
    shape = list(x.shape)
    shape[axis] = extra
    if type(x) is not Tensor:
        last = x.take([-1], axis) if pad is None else np.array(pad, x.dtype)
        return np.concatenate([x, np.broadcast_to(last, shape)], axis)
    if pad is None:
        padding = views.broadcast_to(views.sliced("graph", x, axis, slice(-1, None)), tuple(shape))
    else:
        padding = creation.full(tuple(shape), pad, x.dtype, device=x.device)
    return views.read_only(manipulation.concat([x, padding], axis))
