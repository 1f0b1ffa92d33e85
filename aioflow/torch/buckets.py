"""Flat torch tensors that hold many small ones, so that one collective serves them all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from aioflow.devices.cpu import memory
from aioflow.dist import collectives, gradients, issuing
from aioflow.dist.groups import Group
from aioflow.runtime import AioflowError
from aioflow.tensor import Tensor, block_until_ready, from_dlpack
from aioflow.torch.heap import keep_freed_memory

# On the CPU, copying a gradient this large costs more than an all-reduce of its own does.
LONE_BYTES = 4 << 20


class Bucket:
    def __init__(self, members: Sequence[torch.Tensor]) -> None:
        self.members = members
        self.flat = _empty(sum(each.numel() for each in members), members[0])
        parts = torch.split(self.flat, [each.numel() for each in members])
        self.views = [
            part.as_strided(each.shape, _gradient_strides(each))
            for part, each in zip(parts, members, strict=True)
        ]

    def hold(self, index: int) -> None:
        """Move a member's gradient, or zeros if it has none, into its view."""
        member, view = self.members[index], self.views[index]
        gradient = member.grad
        if gradient is not view:
            member.grad = view.zero_() if gradient is None else view.copy_(gradient.to_dense())

    def is_in_use(self) -> bool:
        return False

    def average(self, group: Group, key: issuing.Key) -> Tensor:
        """Start replacing the contents by their mean over the ranks."""
        return _average(self.flat, group, key)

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


class LoneGradient:
    """Stands for the bucket of one large parameter, whose gradient is averaged where it is."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self.members = [parameter]
        self._strides = _gradient_strides(parameter)
        keep_freed_memory()

    def hold(self, index: int) -> None:
        (parameter,) = self.members
        gradient = parameter.grad
        if gradient is None:
            parameter.grad = torch.zeros_like(parameter)
        elif gradient.layout is not torch.strided or gradient.stride() != self._strides:
            parameter.grad = torch.empty_like(parameter).copy_(gradient.to_dense())

    def is_in_use(self) -> bool:
        """A gradient may be a view of another, or of one that backward has yet to pass on."""
        storage = self._gradient().untyped_storage()
        owners = torch._C._storage_Use_Count(storage._cdata)  # noqa: SLF001
        return owners > 2  # the gradient, and `storage`

    def average(self, group: Group, key: issuing.Key) -> Tensor:
        if self.is_in_use():
            self.members[0].grad = self._gradient().clone()
        gradient = self._gradient()
        return _average(gradient.as_strided((gradient.numel(),), (1,)), group, key)

    def _gradient(self) -> torch.Tensor:
        gradient = self.members[0].grad
        if gradient is None:
            raise AioflowError("a gradient was set to None during backward, before it was averaged")
        return gradient


def _average(flat: torch.Tensor, group: Group, key: issuing.Key) -> Tensor:
    call = issuing.collective("all_reduce", group, key)
    call.reduction = "mean"
    shared = from_dlpack(flat)
    return collectives.run(call, shared, shared, True)


def _gradient_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    """Autograd would copy a gradient whose strides are not these."""
    return torch.empty_like(parameter, device="meta").stride()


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


def gradient_buckets(parameters: Sequence[torch.Tensor], limit: int) -> list[Bucket | LoneGradient]:
    """In the order that they become full, if gradients come in the order of `parameters`."""
    lone = {
        each: LoneGradient(each) for each in parameters if each.is_cpu and each.nbytes >= LONE_BYTES
    }
    shared = fill_buckets([each for each in parameters if each not in lone], limit)
    by_last: dict[torch.Tensor, Bucket | LoneGradient] = {**lone}
    by_last.update((bucket.members[-1], bucket) for bucket in shared)
    return [by_last[each] for each in parameters if each in by_last]
