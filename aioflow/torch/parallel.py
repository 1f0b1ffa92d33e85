"""Data-parallel training of a torch module."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from aioflow.dist import groups, objects
from aioflow.dist.gradients import BUCKET_BYTES
from aioflow.runtime import CollectiveMismatch, type_name
from aioflow.torch.buckets import Bucket, fill_buckets
from aioflow.torch.reducer import Reducer

# How many modules each group has wrapped, which gives a wrapper the same key on every rank.
_wrapped: defaultdict[groups.Group, Iterator[int]] = defaultdict(itertools.count)


class DistributedDataParallel(torch.nn.Module):
    """Keeps the ranks' copies of `module` equal: after `backward`, gradients are their mean.

    Making one blocks until every rank has the first rank's parameters and buffers. All ranks must
    wrap their modules in the same order; modules that differ raise `CollectiveMismatch`.

    - Gradients are averaged while backward runs: large ones on the CPU in place, and the rest as
      views of buckets. Copy one to keep it past the next pass, whatever `gradient_as_bucket_view`
      says. Sparse gradients become dense.
    - With `device_ids`, inputs are moved to that one device. As in torch, outputs stay there,
      whatever `output_device` says.
    - A parameter that some ranks do not use counts as zero there, and one that none uses keeps
      `grad=None`. `find_unused_parameters` is accepted only so that code for torch's class runs.
    - A frozen parameter is averaged from the first forward pass after it is unfrozen, which all
      ranks must do together.
    - Buffers are copied from the first rank before each forward pass that trains. Apart from that,
      evaluation and `torch.autograd.grad` need no other rank, and average nothing.
    - A backward pass that raises fails on the other ranks too, once this rank exits or begins its
      next forward pass.
    - Its collectives have a key, so they are never matched with the program's own.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[int | str | torch.device] | None = None,
        output_device: int | str | torch.device | None = None,
        *,
        group: groups.Group | None = None,
        broadcast_buffers: bool = True,
        bucket_bytes: int = BUCKET_BYTES,
        find_unused_parameters: bool = True,
        gradient_as_bucket_view: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"DistributedDataParallel wraps a module, not {type_name(module)}")
        self.module = module
        self._device = _input_device(module, device_ids)
        self._group = groups.member_group("DistributedDataParallel", group)
        # With a key, its collectives cannot be matched with those that other threads issue.
        self._key = "DistributedDataParallel", next(_wrapped[self._group])
        self._limit = bucket_bytes
        self._broadcast_buffers = broadcast_buffers
        self._syncing = True
        self._buffers_due = False
        self._buffer_buckets: list[Bucket] = []
        self._bucketed_buffers: list[torch.Tensor] = []
        self._reducer: Reducer | None = None
        if self._group.size > 1:
            self._refuse_different_modules()
            for bucket in fill_buckets([*module.parameters(), *module.buffers()], bucket_bytes):
                bucket.copy_from_first_rank(self._group, self._key)
            parameters = dict(module.named_parameters())
            self._reducer = Reducer(parameters, bucket_bytes, self._group, self._key)

    def forward(self, *args: Any, **keywords: Any) -> Any:
        """In training, it first copies the first rank's buffers. Evaluation needs no other rank."""
        reducer = self._reducer
        if self._device is not None:
            move = operator.methodcaller("to", self._device)
            args, keywords = _pytree.tree_map_only(torch.Tensor, move, (args, keywords))
        if reducer is None:
            return self.module(*args, **keywords)
        if torch._C._current_graph_task_id() < 0:  # else activation checkpointing is rerunning it
            reducer.abort_pass()
        if not torch.is_grad_enabled():
            return self.module(*args, **keywords)
        if self._buffers_due and self.module.training:
            self._copy_buffers()
        reducer.add_unfrozen()
        reducer.enabled = self._syncing
        self._buffers_due = self._syncing and self._broadcast_buffers
        output = self.module(*args, **keywords)
        # A pass that reaches no parameter on this rank must still take part.
        for each in _tensors_in(output) if self._syncing else ():
            if each.grad_fn is not None:
                each.register_hook(reducer.on_output_gradient)  # type: ignore[no-untyped-call]
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Forward passes made inside only accumulate gradients; the next outside averages all."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def __getstate__(self) -> Any:
        raise TypeError("DistributedDataParallel cannot be copied or pickled; use its .module")

    def _copy_buffers(self) -> None:
        buffers = list(self.module.buffers())
        if list(map(id, buffers)) != list(map(id, self._bucketed_buffers)):  # one was replaced
            self._buffer_buckets = list(fill_buckets(buffers, self._limit))
            self._bucketed_buffers = buffers
        for bucket in self._buffer_buckets:
            bucket.copy_from_first_rank(self._group, self._key)

    def _refuse_different_modules(self) -> None:
        tensors = [*self.module.named_parameters(), *self.module.named_buffers()]
        lazy = [name for name, each in tensors if torch.nn.parameter.is_lazy(each)]
        if lazy:
            raise ValueError(f"{lazy[0]} has no shape yet; run the module once before wrapping it")
        own = [
            f"{name} {tuple(each.shape)} {each.dtype}, strides {each.stride()}"
            + " (trained)" * each.requires_grad
            for name, each in tensors
        ]
        texts = self._gather("\n".join(own))
        for entries in itertools.zip_longest(*map(str.splitlines, texts), fillvalue="nothing"):
            if len(set(entries)) > 1:
                ranks = self._group.ranks
                lines = [f"\n  rank {r}: {each}" for r, each in zip(ranks, entries, strict=True)]
                raise CollectiveMismatch("the ranks' modules differ:" + "".join(lines), ranks)

    def _gather(self, text: str) -> list[str]:
        return objects.all_gather_object(text, key=self._key, group=self._group).result()


def _input_device(module: torch.nn.Module, device_ids: Sequence[Any] | None) -> torch.device | None:
    """None for a module on the CPU, so that a script for GPUs also runs without any."""
    if not device_ids:
        return None
    if len(device_ids) > 1:
        raise ValueError(
            f"device_ids takes one device, not {list(device_ids)}; use a rank for each"
        )
    own, (named,) = next(module.parameters(), torch.empty(0)).device, device_ids
    if own.type == "cpu":
        return None
    return torch.device(own.type, named) if isinstance(named, int) else torch.device(named)


def _tensors_in(output: Any) -> Iterator[torch.Tensor]:
    for leaf in _pytree.tree_leaves(output):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _tensors_in([getattr(leaf, f.name, None) for f in dataclasses.fields(leaf)])
