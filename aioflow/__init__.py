"""Array and GPU work from asyncio: write sequential code, and await what you need.

Importing this package loads only the runtime, whose exit hooks must be in place from here on.
NumPy and the tensors (`_namespace`) load with the first name that is used, and each capability
with the first of its own.
"""

import importlib as _importlib
import typing as _typing

# `_platform` comes first, since it decides whether the core is loaded compiled.
from aioflow import _platform as _platform
from aioflow import runtime as _runtime
from aioflow.monitor import service as _service

if _typing.TYPE_CHECKING:
    from aioflow import cuda as cuda
    from aioflow import data as data
    from aioflow import dist as dist
    from aioflow import fft as fft
    from aioflow import fused as fused
    from aioflow import linalg as linalg
    from aioflow import metrics as metrics
    from aioflow import serving as serving
    from aioflow._namespace import *  # noqa: F403
    from aioflow.checkpoints import load as load
    from aioflow.checkpoints import save as save
    from aioflow.graphs import Bucket as Bucket
    from aioflow.graphs import Graph as Graph
    from aioflow.graphs import TraceError as TraceError
    from aioflow.graphs import graph as graph
    from aioflow.jobs.progress import progress as progress
    from aioflow.monitor.trace.tracing import trace_to as trace_to
    from aioflow.serving import batched as batched
    from aioflow.serving import iterate as iterate
    from aioflow.serving import streaming as streaming
    from aioflow.tensor.core.dtypes import bfloat16 as bfloat16
else:
    _MODULES = "cuda", "data", "dist", "fft", "fused", "linalg", "serving"
    _MODULE_OF = {
        "Bucket": "graphs",
        "Graph": "graphs",
        "TraceError": "graphs",
        "batched": "serving",
        "bfloat16": "tensor.core.dtypes",
        "graph": "graphs",
        "iterate": "serving",
        "load": "checkpoints",
        "progress": "jobs.progress",
        "save": "checkpoints",
        "streaming": "serving",
        "trace_to": "monitor.trace.tracing",
    }

    def __getattr__(name):
        message = f"module 'aioflow' has no attribute {name!r}"
        # Tools probe every module for private names, and the tensors import `devices` as they load.
        if name == "devices" or (name[:1] == "_" and not name.startswith(("__all__", "__array_"))):
            raise AttributeError(message)
        # Always first: threads that entered the tensors by different modules could deadlock.
        namespace = _importlib.import_module("aioflow._namespace")
        globals().update({each: getattr(namespace, each) for each in namespace.__all__})
        globals()["__all__"] = sorted([*namespace.__all__, *_MODULES, *_MODULE_OF])
        if name in _MODULES or name == "metrics":  # that one needs an extra, so `*` leaves it out
            _importlib.import_module(f"aioflow.{name}")
        elif name in _MODULE_OF:
            globals()[name] = getattr(_importlib.import_module(f"aioflow.{_MODULE_OF[name]}"), name)
        if name not in globals():
            raise AttributeError(message + namespace.hint_for_missing(name))
        return globals()[name]

    def __dir__():
        return sorted({*__getattr__("__all__"), *globals()})


_runtime.install_exit_hooks()
_runtime.install_fork_hooks()
_service.install()
