"""The fused ops beside the same work in PyTorch."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from harness import Figure, against, medians

import aioflow as af


def _repeated(work: Callable[[], Any], times: int) -> Callable[[], Any]:
    def run() -> Any:
        for _ in range(times - 1):
            work()
        return work()

    return run


def _target_offsets(rows: int, times: int, target: float) -> Figure:
    import torch

    centres = np.random.default_rng(0).uniform(0, 80, (rows, 2)).astype(np.float32)
    ours = af.asarray(centres), af.asarray(80 - centres)
    gxy, gxi = torch.from_numpy(centres), torch.from_numpy(80 - centres)

    def pytorch() -> Any:
        left, up = ((gxy % 1 < 0.5) & (gxy > 1)).T
        right, down = ((gxi % 1 < 0.5) & (gxi > 1)).T
        return torch.stack((torch.ones_like(left), left, up, right, down)).numpy()

    contenders = {
        "aioflow": _repeated(lambda: af.fused.target_offsets(*ours, 0.5).numpy(), times),
        "PyTorch": torch.inference_mode()(_repeated(pytorch, times)),
    }
    seconds = medians(contenders, settle=0.02)
    return against(f"`target_offsets`, n = {rows:,}", seconds, target, per=times)


def target_offsets() -> Iterator[Figure]:
    yield _target_offsets(300, 500, 0.5)
    yield _target_offsets(100_000, 20, 0.7)


def _unfused_ciou(box1: Any, box2: Any, eps: float = 1e-7) -> Any:
    """With x and y in one tensor, which halves the ops of the usual way to write it."""
    import torch

    (centre1, size1), (centre2, size2) = box1.chunk(2, 1), box2.chunk(2, 1)
    half1, half2 = size1 / 2, size2 / 2
    low1, high1, low2, high2 = centre1 - half1, centre1 + half1, centre2 - half2, centre2 + half2
    (w1, h1), (w2, h2) = size1.unbind(1), size2.unbind(1)
    across, down = (high1.minimum(high2) - low1.maximum(low2)).clamp(0).unbind(1)
    shared = across * down
    iou = shared / (w1 * h1 + w2 * h2 - shared + eps)
    diagonal = (high1.maximum(high2) - low1.minimum(low2)).square().sum(1) + eps
    aspect = 4 / math.pi**2 * ((w2 / h2).atan() - (w1 / h1).atan()).square()
    with torch.no_grad():
        alpha = aspect / (aspect - iou + (1 + eps))
    return iou - (centre1 - centre2).square().sum(1) / diagonal - alpha * aspect


def ciou_with_gradient() -> Iterator[Figure]:
    import torch

    times = 50
    host = np.random.default_rng(0).uniform(1, 4, (2, 1000, 4)).astype(np.float32)
    ours = [af.asarray(each) for each in host]
    theirs = [torch.from_numpy(each).requires_grad_() for each in host]
    ones = torch.ones(1000)

    def aioflow() -> Any:
        return [each.numpy() for each in af.fused.ciou_with_grad(*ours)]

    def pytorch() -> Any:
        value = _unfused_ciou(*theirs)
        return [
            each.numpy() for each in (value.detach(), *torch.autograd.grad(value, theirs, ones))
        ]

    contenders = {
        "aioflow": lambda: np.column_stack(_repeated(aioflow, times)()),
        "PyTorch": lambda: np.column_stack(_repeated(pytorch, times)()),
    }
    seconds = medians(contenders, tolerance=1e-5, settle=0.02)
    yield against("`ciou` with its gradient, n = 1,000", seconds, 0.5, per=times)


BENCHMARKS = [target_offsets, ciou_with_gradient]
