"""Complete IoU on a GPU, one thread for each row. It follows `boxes_cpu` line by line."""

from __future__ import annotations

import numpy as np

from aioflow.devices.cuda.kernels import steps
from aioflow.devices.interface import Array
from aioflow.fused import common

_CUDA = """
__device__ Real sign(Real x) { return (x > 0) - (x < 0); }

extern "C" __global__ void ciou(
    long long n, Real eps, Real tiny,
    const T* box1, long long box1_row, long long box1_column,
    const T* box2, long long box2_row, long long box2_column,
    T* value, long long value_row
#ifdef GRAD
    , T* grad1, long long grad1_row, T* grad2, long long grad2_row, GRAD_PARAMETERS
#endif
) {
    const Real aspect_scale = 0.4052847345693511;  // 4 / pi^2
    FOR_EACH(i, n) {
        Real size[2][2], gap[2], overlap[2], hull[2], offset[2], low_inside[2], high_inside[2];
        for (int axis = 0; axis < 2; axis++) {
            Real centre1 = box1[i * box1_row + axis * box1_column];
            Real centre2 = box2[i * box2_row + axis * box2_column];
            size[0][axis] = box1[i * box1_row + (axis + 2) * box1_column];
            size[1][axis] = box2[i * box2_row + (axis + 2) * box2_column];
            Real low1 = centre1 - size[0][axis] / 2, high1 = centre1 + size[0][axis] / 2;
            Real low2 = centre2 - size[1][axis] / 2, high2 = centre2 + size[1][axis] / 2;
            gap[axis] = fmin(high1, high2) - fmax(low1, low2);
            overlap[axis] = fmax(gap[axis], Real(0));
            hull[axis] = fmax(high1, high2) - fmin(low1, low2);
            offset[axis] = centre1 - centre2;
            high_inside[axis] = sign(high2 - high1), low_inside[axis] = sign(low1 - low2);
        }
        Real intersection = overlap[0] * overlap[1];
        Real area = size[0][0] * size[0][1] + size[1][0] * size[1][1] - intersection + eps;
        Real iou = intersection / area;
        Real diagonal = hull[0] * hull[0] + hull[1] * hull[1] + eps;
        Real distance = (offset[0] * offset[0] + offset[1] * offset[1]) / diagonal;
        Real angle_diff = atan(size[0][0] / (size[0][1] == 0 ? tiny : size[0][1]))
                  - atan(size[1][0] / (size[1][1] == 0 ? tiny : size[1][1]));
        Real aspect = aspect_scale * angle_diff * angle_diff;
        Real alpha = aspect / (aspect + fmax(1 - iou, Real(0)) + eps);
        value[i * value_row] = iou - distance - alpha * aspect;
#ifdef GRAD
        Real weight = GRAD;
        for (int box = 0; box < 2; box++) {
            T* out = box ? grad2 + i * grad2_row : grad1 + i * grad1_row;
            Real side = box ? -1 : 1;
            Real length = fmax(size[box][0] * size[box][0] + size[box][1] * size[box][1], tiny);
            Real d_angle = -2 * aspect_scale * alpha * angle_diff / length * side;
            for (int axis = 0; axis < 2; axis++) {
                Real d_gap = gap[axis] >= 0 ? (1 + iou) / area * overlap[1 - axis] : 0;
                Real d_hull = 2 * distance / diagonal * hull[axis];
                Real d_offset = -2 / diagonal * offset[axis];
                Real even = (d_gap + d_hull) / 2, odd = (d_gap - d_hull) / 2;
                Real d_centre = odd * (high_inside[axis] - low_inside[axis]) + d_offset;
                Real d_size = odd * (high_inside[axis] + low_inside[axis]) / 2;
                Real across = size[box][1 - axis];
                out[axis] = weight * side * d_centre;
                out[axis + 2] = weight * (even + side * d_size - iou / area * across
                                          + (axis ? -d_angle : d_angle) * across);
            }
        }
#endif
    }
}
"""
_ONE_WEIGHT = "#define GRAD_PARAMETERS Real grad\n#define GRAD grad\n" + _CUDA
_WEIGHTS = (
    "#define GRAD_PARAMETERS const T* grad, long long grad_row\n#define GRAD grad[i * grad_row]\n"
    + _CUDA
)


def compute(results: list[Array], box1: Array, box2: Array, grad: Array, eps: float) -> None:
    real = common.COMPUTE_DTYPES[box1.dtype].type
    arguments = [real(eps), np.finfo(real).tiny, box1, *steps(box1), box2, *steps(box2)]
    for each in results:
        arguments += each, steps(each)[0]
    if len(results) == 1:
        body = _CUDA
    elif isinstance(grad, float):
        body, arguments = _ONE_WEIGHT, [*arguments, real(grad)]
    else:
        body, arguments = _WEIGHTS, [*arguments, grad, steps(grad)[0] if grad.ndim else 0]
    common.kernel_for(box1.dtype, body, "ciou").launch_over(len(box1), len(box1), *arguments)
