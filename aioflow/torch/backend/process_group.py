"""torch's `ProcessGroup`, with each of its collectives as one call of `af.dist`.

Each keeps the name that the user called it by, so that the ranks compare and report that name.
Calls that involve a root or unequal sizes are an uneven all-to-all, whose lengths are compared too.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import islice
from typing import Any

import torch
import torch.distributed as c10d

from aioflow.dist import arithmetic, groups, issuing
from aioflow.dist.call import Call
from aioflow.runtime import CollectiveError, Node
from aioflow.tensor import Buffer, spec_of, tensor_on
from aioflow.torch.backend.memory import is_float8, share
from aioflow.torch.backend.work import Work
from aioflow.torch.tensors import to_torch

NAME = "aioflow"

Tensors = list[torch.Tensor]

_REDUCTIONS = {"AVG": "mean", "PRODUCT": "prod", "PREMUL_SUM": "sum"}  # the rest, in lower case
_TorchGroup: Any = c10d.ProcessGroup  # its stubs lack overloads that C++ calls, and vary by version


class ProcessGroup(_TorchGroup):  # type: ignore[misc]
    """Any thread may call it, as DDP's hooks do. The nth call meets each other rank's nth."""

    supports_splitting = supports_coalescing = False

    def __init__(
        self, store: Any, group: groups.Group, name: str, timeout: timedelta | None
    ) -> None:
        assert group.rank is not None
        super().__init__(group.rank, group.size)
        self._store = store
        self._group, self._position = group, group.rank
        self._name, self._description = name, ""
        # Collectives that nobody has waited for, oldest first. Each use is one atomic operation.
        self._unfinished: dict[Work, None] = {}
        self.set_timeout(timeout)

    # torch keeps the following on a group's C++ back ends, and a Python group has none.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupName(self, name: str) -> None:
        self._name = name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]

    def set_timeout(self, timeout: timedelta | None) -> None:
        """AIOFLOW_COLLECTIVE_TIMEOUT replaces torch's default, but no other timeout."""
        is_default = timeout == c10d.constants.default_pg_timeout
        replaced = is_default and "AIOFLOW_COLLECTIVE_TIMEOUT" in os.environ
        self._timeout = timeout.total_seconds() if timeout and not replaced else None

    def shutdown(self) -> None:
        self._unfinished.clear()

    abort = shutdown

    def barrier(self, opts: Any = None) -> Work:
        """As in gloo, it also waits for the group's earlier collectives."""
        earlier = list(self._unfinished)
        nodes = [issuing.start(self._call("barrier"), None)] if self._group.size > 1 else []

        def finish() -> None:
            for each in earlier:
                with contextlib.suppress(CollectiveError):  # its own `wait` raises that
                    each.wait()

        return Work(nodes, [], finish if earlier else None)

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        (t,) = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        call = self._call("all_reduce", opts=opts or c10d.ReduceOp.SUM)
        if not t.is_sparse:
            return self._run(call, _scaled(t, opts), t)
        dense = t.to_dense()
        return self._run(call, dense, dense, [t], lambda: t.copy_(dense.to_sparse(t.sparse_dim())))

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        call, (t,) = self._call("all_reduce", "reduce", opts, opts.rootRank), tensors
        out = t if self._position == opts.rootRank else torch.empty_like(t)
        return self._run(call, _scaled(t, opts), out, tensors)

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:
        (t,) = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        return self._run(self._call("broadcast", root=getattr(opts, "rootRank", opts)), t, t)

    def all_gather_single(self, out: torch.Tensor, t: torch.Tensor, opts: Any = None) -> Work:
        return self._run(self._call("all_gather"), t, out)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        (parts,), (t,) = outputs, inputs
        call = self._call("all_concat", "all_gather")
        call.expected_rows = _sizes(parts)
        return self._run_into(call, t.reshape(-1), parts)

    def reduce_scatter_single(self, out: torch.Tensor, t: torch.Tensor, opts: Any = None) -> Work:
        call = self._call("reduce_scatter", opts=opts or c10d.ReduceOp.SUM)
        return self._run(call, _scaled(t, opts).reshape(-1), out)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        (out,), (parts,) = outputs, inputs
        joined, sizes = _joined(parts, out), _sizes(parts)
        if len(set(sizes)) == 1:
            return self.reduce_scatter_single(out, joined, opts)
        call = self._call("all_reduce", "reduce_scatter", opts or c10d.ReduceOp.SUM)
        own = torch.split(joined, list(sizes))[self._position]
        return self._run(
            call, _scaled(joined, opts), joined, outputs, lambda: _copy([own], outputs)
        )

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        call, (t,) = self._call("all_to_all", "gather", root=opts.rootRank), inputs
        parts = outputs[0] if self._position == opts.rootRank else []
        call.sent_rows = self._only_at(opts.rootRank, t.numel())
        call.expected_rows = _sizes(parts) or self._only_at(0, 0)
        return self._run_into(call, t.reshape(-1), parts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        call, (out,) = self._call("all_to_all", "scatter", root=opts.rootRank), outputs
        parts = inputs[0] if self._position == opts.rootRank else []
        call.sent_rows = _sizes(parts) or self._only_at(0, 0)
        call.expected_rows = self._only_at(opts.rootRank, out.numel())
        return self._run(call, _joined(parts, out), out)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        call = self._call("all_to_all")
        call.sent_rows, call.expected_rows = _sizes(inputs), _sizes(outputs)
        return self._run_into(call, _joined(inputs, outputs[0]), outputs)

    def all_to_all_single(
        self,
        out: torch.Tensor,
        t: torch.Tensor,
        out_rows: Sequence[int],
        rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        call = self._call("all_to_all")
        call.sent_rows, call.expected_rows = self._split(t, rows), self._split(out, out_rows)
        return self._run(call, t.reshape(-1), out)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return Work.of_all([self.allreduce([t], opts) for t in tensors])

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        by_input = zip(zip(*outputs, strict=True), inputs, strict=True)
        return Work.of_all([self.allgather([list(parts)], [t]) for parts, t in by_input])

    def all_gather_single_coalesced(self, outs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return Work.of_all(list(map(self.all_gather_single, outs, inputs)))

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(outs, inputs, strict=True)
        return Work.of_all([self.reduce_scatter_single(out, t, opts) for out, t in pairs])

    # Their names in earlier versions of torch.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        call = issuing.message("send", groups.rank(), self._group.ranks[to], self._key(tag))
        call.timeout, call.tag, flat = self._timeout, tag, tensors[0].reshape(-1)
        shared = share(flat.clone() if to == self._position else flat)
        return Work([issuing.start(call, shared)], tensors)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        call = issuing.message("recv", self._group.ranks[source], groups.rank(), self._key(tag))
        return self._receive(call, tensors, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._receive(issuing.message_from_any(self._group, self._key(tag)), tensors, tag)

    def _receive(self, call: Call, tensors: Tensors, tag: int) -> Work:
        call.tag = tag
        (out,) = tensors
        like = share(out.new_empty(0))
        call.timeout, call.expected = self._timeout, ((out.numel(),), like.dtype)
        message = tensor_on(Buffer(spec_of(*call.expected, like.device)))
        node = issuing.fill(call, None, message, is_new=True)

        def finish() -> None:
            if out.numel():
                _copy([to_torch(message).view(out.dtype)], tensors)

        work = Work([node], tensors, finish)
        work.receiver = call, self._group.ranks
        return work

    def _key(self, tag: int) -> issuing.Key:
        return f"torch group {self._name} ({self._group._id[:6]}), tag", tag

    def _call(self, name: str, alias: str = "", opts: Any = None, root: int | None = None) -> Call:
        call = issuing.collective(name, self._group, None)
        call.alias, call.root, call.timeout = alias or name, root, self._timeout
        if opts is not None:
            op = getattr(opts, "reduceOp", opts)
            kind = getattr(op, "op", op).name
            call.reduction = _REDUCTIONS.get(kind) or kind.lower()
        return call

    def _only_at(self, position: int, count: int) -> tuple[int, ...]:
        return tuple(count * (each == position) for each in range(self._group.size))

    def _split(self, t: torch.Tensor, rows: Sequence[int]) -> tuple[int, ...]:
        """Elements for each rank. `_check` refuses those that do not add up."""
        ranks = self._group.size
        return tuple(n * math.prod(t.shape[1:]) for n in rows or [len(t) // ranks] * ranks)

    def _run_into(self, call: Call, t: torch.Tensor, parts: Tensors) -> Work:
        sizes = _sizes(parts)
        joined = (parts[0] if parts else t).new_empty(sum(sizes))
        return self._run(
            call, t, joined, parts, lambda: _copy(torch.split(joined, list(sizes or [0])), parts)
        )

    def _run(
        self,
        call: Call,
        t: torch.Tensor,
        out: torch.Tensor,
        outputs: Tensors | None = None,
        finish: Callable[[], object] | None = None,
    ) -> Work:
        """Issue `call`, which reads `t` and fills `out`."""
        outputs = [out] if outputs is None else outputs
        try:
            _check(call, t, out)
            if t is not out and not out.is_contiguous():  # it may have no view of that shape
                whole = out.new_empty(out.shape)
                return self._run(call, t, whole, outputs, lambda: out.data.copy_(whole))
            nodes = self._start(call, t, out)
        except (TypeError, ValueError, BufferError) as error:
            issuing.refuse(call, error)
            raise
        for oldest in list(islice(self._unfinished, 2)):  # their handles may have been dropped
            if oldest.is_completed():
                self._unfinished.pop(oldest, None)
        work = Work(nodes, outputs, finish)
        work.listed_in, self._unfinished[work] = self._unfinished, None
        return work

    def _start(self, call: Call, t: torch.Tensor, out: torch.Tensor) -> list[Node]:
        if self._group.size == 1:
            out.data.copy_(t.data.reshape(out.shape))
            return []
        source = target = share(_squeezed(t))
        if t is not out:
            shape, _ = arithmetic.result_of(call, source.shape, source.dtype) or ((), None)
            target = share(out.view(shape))
        return [issuing.fill(call, source, target, is_new=False)]


def _check(call: Call, t: torch.Tensor, out: torch.Tensor) -> None:
    ranks, size, name = call.group.size, t.numel(), call.alias
    if call.reduction == "mean" and not (t.is_floating_point() or t.is_complex()):
        raise TypeError(f"{name}: ReduceOp.AVG needs a floating tensor, not {t.dtype}")
    if call.reduction in arithmetic.BITWISE and (t.is_floating_point() or not t.is_cpu):
        raise TypeError(f"{name}: a bitwise op needs integers on the CPU")
    if call.reduction and is_float8(t):
        raise TypeError(f"{name}: {t.dtype} can be moved, but not reduced")
    if call.root is not None and not 0 <= call.root < ranks:
        raise ValueError(f"{name}: there is no rank {call.root} in a group of {ranks}")
    if t is out:
        return
    if (t.dtype, t.device) != (out.dtype, out.device):
        raise ValueError(
            f"{name}: the input is {t.dtype} on {t.device}, the output {out.dtype} on {out.device}"
        )
    for sizes, whole in ((call.sent_rows, t), (call.expected_rows, out)):
        if sizes is not None and (
            len(sizes) != ranks or sum(sizes) != whole.numel() or min(sizes) < 0
        ):
            raise ValueError(
                f"{name}: parts of {list(sizes)} elements do not split {whole.numel()} over "
                f"{ranks} ranks"
            )
    needed = {"all_gather": size * ranks, "reduce_scatter": size / ranks}.get(call.name)
    if needed not in (None, out.numel()):
        raise ValueError(
            f"{name}: over {ranks} ranks, an input of {size} elements does not make an output "
            f"of {out.numel()}"
        )


def _squeezed(t: torch.Tensor) -> torch.Tensor:
    """Scripts pass a scalar on one rank and shape (1,) on another, and gloo lets them."""
    if t.dim() != 1 and (not t.dim() or 1 in t.shape):
        return t.detach().view(1) if t.numel() == 1 else t.detach().squeeze()
    return t


def _scaled(t: torch.Tensor, opts: Any) -> torch.Tensor:
    """`t`, times the factor if the op is PREMUL_SUM."""
    op = getattr(opts, "reduceOp", None)
    if op is None or op.op != c10d.ReduceOp.PREMUL_SUM:
        return t
    scaled: torch.Tensor = t.detach() * op.__getstate__()[1]
    return scaled


def _sizes(parts: Tensors) -> tuple[int, ...]:
    return tuple(each.numel() for each in parts)


def _joined(parts: Tensors, like: torch.Tensor) -> torch.Tensor:
    return torch.cat([each.detach().reshape(-1) for each in parts] or [like.new_empty(0)])


def _copy(flats: Sequence[torch.Tensor], targets: Tensors) -> None:
    for flat, target in zip(flats if targets else (), targets, strict=True):
        target.data.copy_(flat.view(target.shape))
