"""Complete IoU in NumPy. Arrays are indexed by box, then by x or y, then by row."""

from __future__ import annotations

import math

import numpy as np

from aioflow.devices.interface import Array
from aioflow.fused import common

_BLOCK_ROWS = 1 << 15
_ASPECT_SCALE = 4 / math.pi**2


@common.ignore_float_errors
def compute(results: list[Array], box1: Array, box2: Array, grad: Array, eps: float) -> None:
    def fill(rows: slice) -> None:
        weights = grad[rows] if np.ndim(grad) else grad
        _fill([each[rows] for each in results], box1[rows], box2[rows], weights, eps)

    if len(box1) <= _BLOCK_ROWS:
        _fill(results, box1, box2, grad, eps)
    else:
        common.in_blocks(fill, len(box1), _BLOCK_ROWS)


def _fill(results: list[Array], box1: Array, box2: Array, grad: Array, eps: float) -> None:
    boxes = np.empty((2, 4, len(box1)), common.COMPUTE_DTYPES[box1.dtype])
    boxes[0], boxes[1] = box1.T, box2.T
    tiny = np.finfo(boxes.dtype).tiny
    centre, size, width, height = boxes[:, :2], boxes[:, 2:], boxes[:, 2], boxes[:, 3]
    half = size * 0.5
    low, high = centre - half, centre + half

    gap = np.minimum(high[0], high[1]) - np.maximum(low[0], low[1])
    overlap = np.maximum(gap, 0.0)
    intersection, area = overlap[0] * overlap[1], width * height
    union = area[0] + area[1] - intersection + eps
    iou = intersection / union

    hull = np.maximum(high[0], high[1]) - np.minimum(low[0], low[1])
    offset = centre[0] - centre[1]
    diagonal = _squared_length(hull) + eps
    distance = _squared_length(offset) / diagonal

    angle = np.arctan(width / np.where(height == 0, tiny, height))
    angle_diff = angle[0] - angle[1]
    aspect = _ASPECT_SCALE * angle_diff * angle_diff
    alpha = aspect / (aspect + np.maximum(1 - iou, 0.0) + eps)  # rounding can take IoU past 1
    results[0][...] = iou - distance - alpha * aspect
    if len(results) == 1:
        return

    # `d_x` is the derivative of the result with respect to `x`. The hull encloses both boxes.
    d_gap = (1 + iou) / union * overlap[::-1] * (gap >= 0)
    d_hull = 2 * distance / diagonal * hull
    d_offset = -2 / diagonal * offset
    d_angle = -2 * _ASPECT_SCALE * alpha * angle_diff / np.maximum(width**2 + height**2, tiny)
    # An edge bounds either the overlap or the hull. Of two equal edges, each does half of both.
    even, odd = 0.5 * (d_gap + d_hull), 0.5 * (d_gap - d_hull)
    high_inside, low_inside = np.sign(high[1] - high[0]), np.sign(low[0] - low[1])
    d_centre = odd * (high_inside - low_inside) + d_offset
    d_size = odd * (0.5 * (high_inside + low_inside))

    grads = np.empty_like(boxes)
    grads[0, :2], grads[1, :2] = d_centre, -d_centre
    grads[0, 2:], grads[1, 2:] = even + d_size, even - d_size
    grads[:, 2:] -= iou / union * size[:, ::-1]
    d_angle[1] *= -1
    grads[:, 2] += d_angle * height
    grads[:, 3] -= d_angle * width
    grads *= grad
    results[1].T[...], results[2].T[...] = grads


def _squared_length(vector: Array) -> Array:
    squares = vector * vector
    return squares[0] + squares[1]
