"""The calls that users make. Each returns at once, and cannot be cancelled."""

from __future__ import annotations

import copy
from typing import Any, Literal

from aioflow import devices
from aioflow.devices import Device
from aioflow.dist import arithmetic, groups, issuing
from aioflow.dist.call import Call
from aioflow.dist.groups import Group
from aioflow.dist.issuing import Key
from aioflow.runtime import Instruction, entered_scope, submit, type_name
from aioflow.tensor import Spec, Tensor, as_tensor, creation, spec_of, tracer

Reduction = Literal["sum", "mean", "min", "max", "prod", "product"]


def all_reduce(
    t: Any,
    op: Reduction = "sum",
    *,
    out: Tensor | None = None,
    overlap: bool = True,
    key: Key | None = None,
    group: Group | None = None,
) -> Tensor:
    """Every rank's `t`, combined element by element. `out=t` does it in place.

    The dtype is kept, except that the mean of integers or bools is float64.
    """
    call = new_call("all_reduce", group, key)
    call.reduction = _reduction(call, op)
    return run(call, t, out, overlap)


def reduce_scatter(
    t: Any,
    op: Reduction = "sum",
    *,
    out: Tensor | None = None,
    overlap: bool = True,
    key: Key | None = None,
    group: Group | None = None,
) -> Tensor:
    """This rank's part of `all_reduce(t, op)`, whose first axis is split evenly over the ranks."""
    call = new_call("reduce_scatter", group, key)
    call.reduction = _reduction(call, op)
    return run(call, t, out, overlap)


def broadcast(
    t: Any,
    root: int = 0,
    *,
    out: Tensor | None = None,
    overlap: bool = True,
    key: Key | None = None,
    group: Group | None = None,
) -> Tensor:
    """The `t` of rank `root`. The other ranks' `t` gives only the shape and dtype."""
    call = new_call("broadcast", group, key)
    set_root(call, root)
    return run(call, t, out, overlap)


def all_gather(
    t: Any,
    *,
    out: Tensor | None = None,
    overlap: bool = True,
    key: Key | None = None,
    group: Group | None = None,
) -> Tensor:
    """Every rank's `t`, stacked along a new first axis."""
    return run(new_call("all_gather", group, key), t, out, overlap)


def all_concat(
    t: Any, *, overlap: bool = True, key: Key | None = None, group: Group | None = None
) -> Tensor:
    """Every rank's `t`, joined by rank along the first axis, whose length may differ on each."""
    call = new_call("all_concat", group, key)
    refuse_tracing("all_concat")
    return run(call, t, None, overlap)


def all_to_all(
    t: Any,
    *,
    out: Tensor | None = None,
    overlap: bool = True,
    key: Key | None = None,
    group: Group | None = None,
) -> Tensor:
    """Split the first axis evenly over the ranks, and join the parts that come back, by rank."""
    return run(new_call("all_to_all", group, key), t, out, overlap)


def barrier(*, key: Key | None = None, group: Group | None = None) -> Instruction[None]:
    """Ends once every rank has issued it. It does not wait for compute; `af.drain` does."""
    call = new_call("barrier", group, key)
    refuse_tracing("barrier")
    if call.group.size == 1:
        return submit(_barrier_of_one, name="barrier")
    return Instruction(issuing.start(call, None))


def send(t: Any, to: int, *, key: Key | None = None) -> Instruction[None]:
    """Send `t` to rank `to`. Messages with the same key arrive in issue order."""
    call = issuing.message("send", groups.rank(), groups.checked_rank("send", to), key)
    refuse_tracing("send")
    tensor = as_tensor("send", t)
    if call.group.size == 1:
        tensor = copy.copy(tensor)
        tensor._record()  # its array becomes the message, so the buffer may not be reused
    return Instruction(issuing.start(call, tensor))


def recv(
    source: int,
    *,
    out: Tensor | None = None,
    device: Device | str | None = None,
    key: Key | None = None,
) -> Tensor:
    """The next message with this key from rank `source`.

    It brings its shape and dtype, which must be those of `out` if that is given. It must have been
    sent from the same kind of device as `out` is on, or `device`, or else the default device.
    """
    call = issuing.message("recv", groups.checked_rank("recv", source), groups.rank(), key)
    refuse_tracing("recv")
    if out is None:
        return issuing.exchange(call, None, spec_of(None, None, devices.find(device)))
    _check_writable(call, out)
    if device is not None and devices.find(device) is not out.device:
        raise ValueError(f"recv: device is {device}, but out is on {out.device}")
    call.expected = out.shape, out.dtype
    message = issuing.exchange(call, None, spec_of(*call.expected, out.device))
    scope = entered_scope.set(None)  # cancelling the copy would lose the message
    try:
        out[...] = message
    finally:
        entered_scope.reset(scope)
    return out


def run(call: Call, t: Any, out: Tensor | None, overlap: bool) -> Tensor:
    """Check and issue a collective or, inside `@af.graph`, record it for each replay."""
    tensor = t if type(t) is Tensor else as_tensor(call.name, t)
    trace = tracer.get()
    if out is not None:
        _check_writable(call, out)
    try:
        spec = issuing.result_spec(call, tensor, out)
    except (TypeError, ValueError) as error:
        if trace is None:
            issuing.refuse(call, error)
        raise
    if call.group.size == 1:
        return _on_one_rank(call, tensor, spec, out)
    if trace is None:
        return issuing.exchange(call, tensor, spec if out is None else out, overlap=overlap)

    def replay(real: Tensor, real_out: Tensor | None = None) -> list[Tensor]:
        result = run(call.copy(), real, real_out, overlap)
        return [result] if real_out is None else []

    if out is None:
        return trace.call_out(call.name, replay, [tensor], [], [spec])[0]
    trace.call_out(call.name, replay, [tensor], [out], [])
    return out


def new_call(name: str, group: Group | None, key: Key | None, alias: str = "") -> Call:
    call = issuing.collective(name, groups.member_group(alias or name, group), key)
    call.alias = alias or name
    return call


def set_root(call: Call, root: int) -> None:
    if groups.checked_rank(call.alias, root) not in call.group.ranks:
        raise ValueError(f"{call.alias}: the root, rank {root}, is not in {call.group}")
    call.root = call.group.ranks.index(root)


def _reduction(call: Call, op: str) -> str:
    name = "prod" if op == "product" else op
    if not isinstance(name, str) or name not in arithmetic.UFUNCS:
        raise ValueError(f"{call.name}: op is one of {', '.join(arithmetic.UFUNCS)}, not {op!r}")
    return name


def _check_writable(call: Call, out: Any) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"{call.name}: out must be a tensor, not {type_name(out)}")
    if out._view is not None and not out._view.writable:
        raise ValueError(f"{call.name}: out is read-only (a broadcast, or a read-only array's)")


def refuse_tracing(name: str) -> None:
    if (trace := tracer.get()) is not None:
        trace.refuse(f"call {name}")


def _on_one_rank(call: Call, t: Tensor, spec: Spec, out: Tensor | None) -> Tensor:
    result = t[None] if call.name == "all_gather" else t
    if out is not None:
        out[...] = result
        return out
    return copy.copy(result) if spec.dtype is None else creation.astype(result, spec.dtype)


def _barrier_of_one() -> None:
    """A barrier with no other rank to wait for."""
