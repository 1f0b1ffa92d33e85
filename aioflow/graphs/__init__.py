"""`@af.graph`: a function of tensors, traced once for each signature and then replayed.

`decorator` is the public object, and `cache` finds the compiled program for a call's signature.
A program is made in stages, which share the intermediate representation in `ir`:

    trace/      records the function's ops, and guards the other values that it reads
    passes/     simplifies and fuses the ops, splits them into tasks, and plans their memory
    backends/   turns each fused region into a call: NumPy, native CPU code or a CUDA kernel
    codegen/    writes the LLVM IR and the CUDA C for the last two
    execution/  issues and runs the tasks of each call
"""

from aioflow._platform.pickling import keep_former_module
from aioflow.graphs.buckets import Bucket
from aioflow.graphs.decorator import Graph, graph
from aioflow.graphs.trace.recorder import TraceError

__all__ = ["Bucket", "Graph", "TraceError", "graph"]

keep_former_module("aioflow.graphs.tracing", TraceError)
