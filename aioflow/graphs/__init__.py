"""`@af.graph`: a function of tensors, traced once for each signature and then replayed.

`tracing` records the function's ops as `nodes`. `simplify` drops the dead and repeated ones,
`regions` fuses the rest, and `branches` cuts them into tasks. `lowering` turns a task into plain
calls on planned `memory`. A call of the `program` issues one instruction for each task (`replay`).
Before that, `guards` test that the `places` which the function read still hold the same.

What a region becomes is up to one of three `backends`: `cpu` calls NumPy, while `native` and `gpu`
generate a kernel (`codegen`). On a GPU, `capturing` replays runs of kernels as CUDA graphs.
"""

from aioflow.graphs.decorator import Graph, graph
from aioflow.graphs.tracing import TraceError

__all__ = ["Graph", "TraceError", "graph"]
