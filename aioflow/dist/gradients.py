"""Averaging many tensors over the ranks in a few collectives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

from aioflow.devices.dtypes import kind_of
from aioflow.dist import groups
from aioflow.dist.collectives import all_reduce
from aioflow.dist.issuing import Key
from aioflow.runtime import type_name
from aioflow.tensor import Tensor, manipulation, views

Name = TypeVar("Name")
BUCKET_BYTES = 25 << 20


@overload
def average_gradients(  # type: ignore[overload-overlap]
    gradients: Mapping[Name, Tensor],
    *,
    bucket_bytes: int = ...,
    key: Key | None = None,
    group: groups.Group | None = None,
) -> dict[Name, Tensor]: ...
@overload
def average_gradients(
    gradients: Iterable[Tensor],
    *,
    bucket_bytes: int = ...,
    key: Key | None = None,
    group: groups.Group | None = None,
) -> list[Tensor]: ...
def average_gradients(
    gradients: Any,
    *,
    bucket_bytes: int = BUCKET_BYTES,
    key: Key | None = None,
    group: groups.Group | None = None,
) -> Any:
    """The mean of each tensor over the ranks, as a list or, given a dict, as a dict.

    Consecutive tensors share an all-reduce of up to `bucket_bytes`, which starts as soon as they
    are ready. So list them in the order that they are computed.
    """
    if isinstance(gradients, Mapping):
        means = average_gradients(
            gradients.values(), bucket_bytes=bucket_bytes, key=key, group=group
        )
        return dict(zip(gradients, means, strict=True))
    if isinstance(gradients, Tensor):
        raise TypeError("average_gradients: expected a list or dict of tensors; use all_reduce")
    tensors = list(gradients)
    for index, each in enumerate(tensors):
        if not isinstance(each, Tensor) or kind_of(each.dtype) not in "fc":
            found = each.dtype if isinstance(each, Tensor) else type_name(each)
            raise TypeError(f"average_gradients: item {index} is {found}, not a floating tensor")
    if groups.member_group("average_gradients", group).size == 1:
        return [each.__copy__() for each in tensors]
    kinds = [(each.dtype, each.device) for each in tensors]
    sizes = [each.size * each.dtype.itemsize for each in tensors]
    for bucket in list(buckets(kinds, sizes, bucket_bytes)):
        flat = manipulation.concat([views.reshape(tensors[index], (-1,)) for index in bucket])
        all_reduce(flat, "mean", out=flat, key=key, group=group)
        start = 0
        for index in bucket:
            shape, size = tensors[index].shape, tensors[index].size
            tensors[index] = views.reshape(flat[start : start + size], shape)
            start += size
    return tensors


def buckets(kinds: Sequence[Any], sizes: Sequence[int], limit: int) -> Iterator[list[int]]:
    """Groups the indices by kind, up to `limit` bytes a group. A larger item goes alone."""
    if not isinstance(limit, int) or limit < 1:
        raise ValueError(f"bucket_bytes must be a whole number, 1 or more, not {limit!r}")
    filling: dict[Any, tuple[list[int], int]] = {}
    for index, (kind, size) in enumerate(zip(kinds, sizes, strict=True)):
        indices, total = filling.pop(kind, ([], 0))
        if indices and total + size > limit:
            yield indices
            indices, total = [], 0
        indices.append(index)
        filling[kind] = indices, total + size
    yield from (indices for indices, _ in filling.values())
