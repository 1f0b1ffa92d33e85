"""The fused ops as plain torch code."""

import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")


def target_offsets(gxy, gxi, g):
    left, up = ((gxy % 1 < g) & (gxy > 1)).T
    right, down = ((gxi % 1 < g) & (gxi > 1)).T
    return torch.stack((torch.ones_like(left), left, up, right, down))


def ciou(box1, box2, eps=1e-7):
    (x1, y1, w1, h1), (x2, y2, w2, h2) = box1.T, box2.T

    def overlap_and_hull(centre1, size1, centre2, size2):
        low1, high1 = centre1 - size1 / 2, centre1 + size1 / 2
        low2, high2 = centre2 - size2 / 2, centre2 + size2 / 2
        overlap = (high1.minimum(high2) - low1.maximum(low2)).clamp(0)
        return overlap, high1.maximum(high2) - low1.minimum(low2)

    (across, width), (down, height) = (
        overlap_and_hull(x1, w1, x2, w2),
        overlap_and_hull(y1, h1, y2, h2),
    )
    iou = across * down / (w1 * h1 + w2 * h2 - across * down + eps)
    distance = ((x1 - x2) ** 2 + (y1 - y2) ** 2) / (width**2 + height**2 + eps)
    aspect = 4 / math.pi**2 * (torch.atan(w2 / h2) - torch.atan(w1 / h1)) ** 2
    alpha = (aspect / (aspect - iou + 1 + eps)).detach()
    return iou - distance - alpha * aspect


def ciou_with_grad(box1, box2, grad=1.0, eps=1e-7):
    """From NumPy arrays, in double precision."""
    boxes = [torch.from_numpy(each.astype(np.float64)).requires_grad_() for each in (box1, box2)]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, its threads spend seconds waiting for each other
    try:
        value = ciou(*boxes, eps)
        grads = torch.autograd.grad((value * torch.tensor(grad, dtype=torch.float64)).sum(), boxes)
    finally:
        torch.set_num_threads(threads)
    return [each.numpy() for each in (value.detach(), *grads)]


def random_boxes(rows, dtype=np.float64):
    """Pairs that overlap, nest and lie apart."""
    random = np.random.default_rng(rows)
    centres, sizes = random.uniform(-2, 2, (2, rows, 2)), random.uniform(0.5, 5, (2, rows, 2))
    return np.concatenate([centres, sizes], axis=2).astype(dtype)
