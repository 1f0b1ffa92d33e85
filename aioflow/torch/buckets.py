"""Flat torch tensors that hold many others, so that one collective serves them all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from aioflow.devices.cpu import memory
from aioflow.dist import collectives, gradients, issuing
from aioflow.dist.groups import Group
from aioflow.tensor import Tensor, block_until_ready, from_dlpack


class Bucket:
    def __init__(self, members: Sequence[torch.Tensor]) -> None:
        self.members = members
        self.flat = _empty(sum(each.numel() for each in members), members[0])
        parts = torch.split(self.flat, [each.numel() for each in members])
        # Autograd would copy a gradient whose strides are not its parameter's.
        self.views = [
            part.as_strided(each.shape, torch.empty_like(each, device="meta").stride())
            for part, each in zip(parts, members, strict=True)
        ]

    def average(self, group: Group, key: issuing.Key) -> Tensor:
        """Start replacing the contents by their mean over the ranks."""
        call = issuing.collective("all_reduce", group, key)
        call.reduction = "mean"
        shared = from_dlpack(self.flat)
        return collectives.run(call, shared, shared, True)

    def copy_from_first_rank(self, group: Group, key: issuing.Key) -> None:
        """Give every rank's members the values of the first rank's. Blocks."""
        # By way of `data`, or autograd would refuse a backward pass that still needs a buffer.
        members = [each.data for each in self.members]
        if group.rank == 0:
            torch._foreach_copy_(self.views, members)
        shared = from_dlpack(self.flat.view(torch.uint8))
        collectives.broadcast(shared, group.ranks[0], out=shared, key=key, group=group)
        block_until_ready(shared)
        if group.rank != 0:
            torch._foreach_copy_(members, self.views)


def _empty(length: int, like: torch.Tensor) -> torch.Tensor:
    if not like.is_cpu or not length:
        return like.new_empty(length)
    # aioflow allocates huge pages, which another rank reads nearly twice as fast.
    raw = memory.unpooled(length * like.element_size())
    return torch.from_numpy(raw).view(like.dtype)


def fill_buckets(tensors: Sequence[torch.Tensor], limit: int) -> Iterator[Bucket]:
    kinds = [(each.dtype, each.device) for each in tensors]
    sizes = [each.numel() * each.element_size() for each in tensors]
    for indices in gradients.buckets(kinds, sizes, limit):
        yield Bucket([tensors[index] for index in indices])
