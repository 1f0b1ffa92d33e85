"""Averages a module's gradients, bucket by bucket, while its backward pass is still running."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from aioflow.dist import collectives, issuing
from aioflow.dist.groups import Group
from aioflow.runtime import AioflowError, CollectiveError
from aioflow.tensor import Tensor, block_until_ready, creation
from aioflow.torch.buckets import Bucket, LoneGradient, gradient_buckets


class Reducer:
    """Every backward pass issues the same collectives, under one key.

    They are an all-reduce for each bucket, then one that finds which parameters any rank used.
    """

    def __init__(
        self, named: Mapping[str, torch.Tensor], limit: int, group: Group, key: issuing.Key
    ) -> None:
        self.enabled = False
        self._group, self._key, self._limit = group, key, limit
        self._frozen = dict(named)  # those that have never needed a gradient
        self._buckets: list[Bucket | LoneGradient] = []
        # For each parameter: itself, its bucket's index, its own index there, and its name.
        self._slots: list[tuple[torch.Tensor, int, int, str]] = []
        self._used = np.zeros(0, bool)  # by slot, since the last average
        self._in_pass = False
        self._ready: set[int] = set()
        self._missing: list[int] = []  # how many gradients each bucket still lacks
        self._started: list[Tensor] = []
        self.add_unfrozen()

    def add_unfrozen(self) -> None:
        """Add buckets for the parameters that have come to need a gradient."""
        names = {each: name for name, each in self._frozen.items() if each.requires_grad}
        if not names or self._in_pass:
            return
        # Weakly, so that the module goes back to plain gradients once its wrapper is dropped.
        callback = partial(_call_if_alive, weakref.WeakMethod(self._on_gradient))
        # Backward tends to reach the last parameters first.
        for bucket in gradient_buckets(list(names)[::-1], self._limit):
            for position, parameter in enumerate(bucket.members):
                on_gradient = partial(callback, len(self._slots))
                hook = parameter.register_post_accumulate_grad_hook(on_gradient)  # type: ignore[no-untyped-call]
                weakref.finalize(self, hook.remove)
                self._slots.append((parameter, len(self._buckets), position, names[parameter]))
                del self._frozen[names[parameter]]
            self._buckets.append(bucket)
        self._used = np.pad(self._used, (0, len(names)))

    def on_output_gradient(self, _: torch.Tensor) -> None:
        # False inside `torch.autograd.grad`, which leaves no gradient to average.
        if torch.autograd._is_checkpoint_valid():  # type: ignore[no-untyped-call]
            self._begin_pass()

    def _begin_pass(self) -> None:
        """Called by the first of our hooks that a backward pass reaches."""
        if self.enabled and not self._in_pass:
            self._in_pass, self._ready, self._started = True, set(), []
            self._missing = [len(bucket.members) for bucket in self._buckets]
            torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    def abort_pass(self) -> None:
        """If a backward pass raised here, fail it on the other ranks too, to keep calls matched."""
        if self._in_pass:
            self._in_pass = False
            for _ in range(len(self._started), len(self._buckets) + 1):
                call = issuing.collective("all_reduce", self._group, self._key)
                issuing.refuse(call, RuntimeError("its backward pass raised an exception"))
            with contextlib.suppress(CollectiveError):  # the others may have given up too
                _wait_for_all(self._started)

    def _on_gradient(self, index: int) -> None:
        self._used[index] = True
        if not self.enabled:
            return
        self._begin_pass()
        name = self._slots[index][-1]
        if index in self._ready:
            raise AioflowError(
                f"{name} got a gradient twice in one backward pass, as shared weights do under "
                "reentrant checkpointing; pass use_reentrant=False to torch's checkpoint"
            )
        self._ready.add(index)
        self._move_into_bucket(index)
        self._start_full_buckets()

    def _move_into_bucket(self, index: int) -> None:
        parameter, number, position, _ = self._slots[index]
        if parameter.grad is not None and parameter.grad.requires_grad:
            raise AioflowError("DistributedDataParallel cannot average with create_graph=True")
        self._buckets[number].hold(position)
        self._missing[number] -= 1

    def _start_full_buckets(self) -> None:
        """One that is still in use is tried again when the next gradient comes."""
        while (number := len(self._started)) < len(self._buckets):
            if self._missing[number] or self._buckets[number].is_in_use():
                return
            self._started.append(self._buckets[number].average(self._group, self._key))

    def _end_pass(self) -> None:
        skipped = [index for index in range(len(self._slots)) if index not in self._ready]
        without_gradient = [index for index in skipped if self._slots[index][0].grad is None]
        for index in skipped:
            self._move_into_bucket(index)
        for bucket in self._buckets[len(self._started) :]:
            self._started.append(bucket.average(self._group, self._key))
        own = creation.asarray(self._used, device="cpu")
        used = collectives.all_reduce(own, "max", key=self._key, group=self._group)
        self._in_pass, self._used[:] = False, False
        started, self._started = self._started, []  # or they would keep the gradients alive
        _wait_for_all([*started, used])
        used_anywhere = used.numpy()
        for index in without_gradient:
            if not used_anywhere[index]:  # so that the optimizer goes on ignoring it
                self._slots[index][0].grad = None


def _wait_for_all(tensors: list[Tensor]) -> None:
    """Raises the first failure, but only once none is still being written."""
    errors = []
    for tensor in reversed(tensors):  # last first, so that this thread is usually woken only once
        try:
            block_until_ready(tensor)
        except AioflowError as error:
            errors.append(error)
    if errors:
        raise errors[-1]


def _call_if_alive(method: Callable[[], Any], index: int, _: torch.Tensor) -> None:
    if (bound := method()) is not None:
        bound(index)
