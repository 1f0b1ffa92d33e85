"""Tensors and their ops. `core` is the route that every op takes, `interop` moves data in and out,
and `ops` has the public functions. Here is what the other packages build on."""

from aioflow.tensor import methods as _methods
from aioflow.tensor.core import dtypes, kernels, layout, shapes
from aioflow.tensor.core.blockwise import BLOCK_ELEMENTS, Blockwise, direct_call
from aioflow.tensor.core.dispatch import NUMBERS, Inputs, queue_for
from aioflow.tensor.core.fetch import COLLECTIVE_SNAPSHOT, awaited_array, block_until_ready
from aioflow.tensor.core.layout import Layout
from aioflow.tensor.core.memory_stats import allocated_holdings
from aioflow.tensor.core.multi_output import issue_step
from aioflow.tensor.core.op import NEVER_IN_CALLER, Op, Plan, Update
from aioflow.tensor.core.spec import Spec, spec_of
from aioflow.tensor.core.storage import Buffer, LateView, Scalar, Source, View, view_of
from aioflow.tensor.core.table import OPS, UFUNCS
from aioflow.tensor.core.tensor import Tensor, apply, tensor_on, tensor_through
from aioflow.tensor.core.tracing import Compute, Tracer, tracer
from aioflow.tensor.custom import run_custom_op
from aioflow.tensor.interop.dlpack import from_dlpack
from aioflow.tensor.interop.from_host import adopt, as_tensor, as_tensors, from_host, share_host
from aioflow.tensor.ops import creation, manipulation, nn, random, reductions, views

__all__ = [
    "BLOCK_ELEMENTS",
    "COLLECTIVE_SNAPSHOT",
    "NEVER_IN_CALLER",
    "NUMBERS",
    "OPS",
    "UFUNCS",
    "Blockwise",
    "Buffer",
    "Compute",
    "Inputs",
    "LateView",
    "Layout",
    "Op",
    "Plan",
    "Scalar",
    "Source",
    "Spec",
    "Tensor",
    "Tracer",
    "Update",
    "View",
    "adopt",
    "allocated_holdings",
    "apply",
    "as_tensor",
    "as_tensors",
    "awaited_array",
    "block_until_ready",
    "creation",
    "direct_call",
    "dtypes",
    "from_dlpack",
    "from_host",
    "issue_step",
    "kernels",
    "layout",
    "manipulation",
    "nn",
    "queue_for",
    "random",
    "reductions",
    "run_custom_op",
    "shapes",
    "share_host",
    "spec_of",
    "tensor_on",
    "tensor_through",
    "tracer",
    "view_of",
    "views",
]

_methods.complete_tensor()
