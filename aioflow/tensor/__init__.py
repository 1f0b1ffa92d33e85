"""Tensors and their ops.

One `a + b`: the operator in `tensor` finds its row in `table`; `dispatch` gets the result's `spec`
from the row's rules, then runs the op at once if it is tiny or else issues it; `kernels` fills the
result's buffer (`storage`) on the stream, with `fusing` for large expressions;
`fetching` hands the value back.
"""

from aioflow.tensor.tensor import Tensor

__all__ = ["Tensor"]
