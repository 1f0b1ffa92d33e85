"""`af.persistent`: shared state that one caller's failure does not spoil for the others."""

from __future__ import annotations

from aioflow.runtime import type_name
from aioflow.tensor.core.tensor import Tensor
from aioflow.tensor.core.tracing import tracer


def persistent(t: Tensor, /) -> Tensor:
    """Mark `t`, with all views of its memory, as shared state such as a KV cache. Returns `t`.

    A write that fails or is cancelled leaves it as NumPy would, and usable. The failure goes to the
    scope, graph call or batch that issued the write: until that has seen it, its own work on `t`
    fails too, so it gets no answer made from stale values. With no scope, the next drain raises it.
    Copies and pickles of `t` are ordinary tensors.
    """
    if not isinstance(t, Tensor):
        raise TypeError(f"persistent: expected a tensor, not {type_name(t)}")
    if (trace := tracer.get()) is not None:
        trace.refuse("mark a tensor as persistent")
    if t._buffer.failed_writes is None:
        t._buffer.failed_writes = []
    return t
