"""Which neighbouring grid cells also predict a target, as YOLOv5 chooses them."""

from __future__ import annotations

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.cuda.kernels import steps
from aioflow.devices.interface import Array, DType, Shape
from aioflow.fused import common
from aioflow.tensor import Op, Tensor, apply

_FEW_ROWS = 1 << 12
_BLOCK_ROWS = 1 << 15

_CUDA = """
__device__ bool near_edge(Real x, Real g) { return x > 1 && x - floor(x) < g; }

extern "C" __global__ void target_offsets(
    bool* out, long long n, Real g,
    const T* gxy, long long gxy_row, long long gxy_column,
    const T* gxi, long long gxi_row, long long gxi_column
) {
    FOR_EACH(i, n) {
        out[i] = true;
        out[n + i] = near_edge(gxy[i * gxy_row], g);
        out[2 * n + i] = near_edge(gxy[i * gxy_row + gxy_column], g);
        out[3 * n + i] = near_edge(gxi[i * gxi_row], g);
        out[4 * n + i] = near_edge(gxi[i * gxi_row + gxi_column], g);
    }
}
"""


def target_offsets(gxy: Tensor, gxi: Tensor, g: float) -> Tensor:
    """A bool `[5, n]` from two float `[n, 2]` tensors of one dtype.

    Row 0 is true. Rows 1 and 2 are `(gxy % 1 < g) & (gxy > 1)` for columns 0 and 1, and rows 3 and
    4 are the same for `gxi`. NaN and infinity give false. `g` is rounded to the tensors' dtype.

    `gxy` holds the targets' centres in grid units, and `gxi` the same measured from the far corner.
    """
    return apply(TARGET_OFFSETS, (gxy, gxi), options(g))


def options(g: float) -> dict[str, float]:
    return {"g": g if type(g) is float else common.number("target_offsets", "g", g, -np.inf)}


def _shape(gxy: Shape, gxi: Shape, g: float) -> Shape:
    return 5, common.same_rows(gxy, gxi, 2)


def _dtype(gxy: Array, gxi: Array, g: float) -> DType:
    common.same_float_dtype(gxy, gxi)
    return np.dtype(bool)


@common.ignore_float_errors
def _compute(device: Device, out: Array, gxy: Array, gxi: Array, g: float) -> None:
    rows = len(gxy)
    limit = gxy.dtype.type(g)  # rounded, as `x < g` would round it
    if device is not CPU:
        arguments = common.COMPUTE_DTYPES[gxy.dtype].type(limit), gxy, *steps(gxy), gxi, *steps(gxi)
        kernel = common.kernel_for(gxy.dtype, _CUDA, "target_offsets")
        kernel.launch_over(rows, out, rows, *arguments)
    elif rows <= _FEW_ROWS:
        _fill(out, gxy, gxi, limit)
    else:
        dense = gxy.flags.c_contiguous and gxi.flags.c_contiguous and gxy.dtype != np.float16
        fill = _fill_from_dense if dense else _fill
        common.in_blocks(lambda at: fill(out[:, at], gxy[at], gxi[at], limit), rows, _BLOCK_ROWS)


def _fill(out: Array, gxy: Array, gxi: Array, g: Array) -> None:
    x = np.empty((4, len(gxy)), common.COMPUTE_DTYPES[gxy.dtype])
    x[:2], x[2:] = gxy.T, gxi.T
    inside = x > 1.0
    x -= np.floor(x)  # above 1 this is exactly `x % 1`, which is 20 times slower
    out[0] = True
    np.logical_and(inside, x < g, out[1:])


def _fill_from_dense(out: Array, gxy: Array, gxi: Array, g: Array) -> None:
    """For contiguous inputs. It transposes bytes rather than floats, which saves a third."""
    out[0] = True
    for x, (first, second) in ((gxy, out[1:3]), (gxi, out[3:])):
        fraction = np.floor(x)
        near = np.subtract(x, fraction, fraction) < g
        near &= x > 1.0
        pairs = near.view("<u2")[:, 0]
        np.copyto(first.view(np.uint8), pairs, "unsafe")  # keeps the low byte
        np.greater(pairs, 1, second)


TARGET_OFFSETS = Op("target_offsets", _shape, _dtype, _compute)
