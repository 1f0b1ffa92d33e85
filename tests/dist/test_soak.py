"""Graphs, fused ops and overlapped all-reduce together, for long enough that a leak shows."""

import asyncio
import gc
import math
import sys
import threading

import numpy as np
import psutil

import aioflow as af
from tests.dist.ranks import assert_all_pass

STEPS, ROWS, FEATURES, GRID = 500, 32, 6, 8.0
LR, MOMENTUM, BETAS = 8e-3, 0.9, (0.9, 0.999)


def test_four_ranks_train_a_box_regressor():
    assert assert_all_pass(4, "from tests.dist.test_soak import soak; soak()") == "done\n"


def examples(rank):
    """Boxes that are a linear function of the features, but for noise."""
    truth = np.random.default_rng(0).normal(0, 0.2, (FEATURES, 4))
    random = np.random.default_rng(1 + rank)
    x = random.normal(size=(ROWS, FEATURES))
    return x, x @ truth + [4, 4, 3, 3] + random.normal(0, 0.1, (ROWS, 4))


def fused_step(x, targets):
    weights, bias = af.zeros((FEATURES, 4)), af.asarray([3.0, 3.0, 2.0, 2.0])
    momentum, moments, count = af.zeros_like(weights), [[af.zeros(4)] for _ in "mv"], af.asarray(0)

    @af.graph
    def step(lr):
        cells = af.fused.target_offsets(targets[:, :2], GRID - targets[:, :2], 0.5)
        shares = af.mean(af.astype(cells, af.float64), axis=0) / ROWS
        value, slope, _ = af.fused.ciou_with_grad(x @ weights + bias, targets, grad=-shares)
        for_weights = af.dist.all_reduce(x.T @ slope, "mean")
        for_bias = af.dist.all_reduce(af.sum(slope, axis=0), "mean")
        count[...] += 1
        af.fused.sgd_step([weights], [for_weights], [momentum], lr=lr, momentum=MOMENTUM)
        af.fused.adamw_step([bias], [for_bias], *moments, step=count, lr=lr, weight_decay=0)
        return af.sum((1 - value) * shares)

    return step


def plain_loss(boxes, targets, alpha=None):
    (centre, size), (centre2, size2) = np.split(boxes, 2, -1), np.split(targets, 2, -1)
    low, high, low2, high2 = [
        c + s * side for c, s in [(centre, size), (centre2, size2)] for side in (-0.5, 0.5)
    ]
    overlap = (np.minimum(high, high2) - np.maximum(low, low2)).clip(0).prod(-1)
    iou = overlap / (size.prod(-1) + size2.prod(-1) - overlap + 1e-7)
    diagonal = ((np.maximum(high, high2) - np.minimum(low, low2)) ** 2).sum(-1) + 1e-7
    angle, angle2 = (np.arctan(each[..., 0] / each[..., 1]) for each in (size, size2))
    v = 4 / math.pi**2 * (angle - angle2) ** 2
    alpha = v / (v + 1 - iou + 1e-7) if alpha is None else alpha
    return 1 - iou + ((centre - centre2) ** 2).sum(-1) / diagonal + alpha * v, alpha


def unfused_losses(rates):
    """All four ranks' rows in one NumPy program, with gradients by finite differences."""
    x, targets = map(np.concatenate, zip(*map(examples, range(4)), strict=True))
    near = np.hstack([targets[:, :2], GRID - targets[:, :2]])
    shares = (1 + ((near % 1 < 0.5) & (near > 1)).sum(1)) / 5 / len(x)
    weights, bias = np.zeros((FEATURES, 4)), np.array([3.0, 3.0, 2.0, 2.0])
    momentum = mean = square = 0.0
    for count, lr in enumerate(rates, 1):
        boxes = x @ weights + bias
        losses, alpha = plain_loss(boxes, targets)
        nudged, _ = plain_loss(boxes + 1e-8 * np.eye(4)[:, None], targets, alpha)
        slope = ((nudged - losses) / 1e-8 * shares).T
        momentum = MOMENTUM * momentum + x.T @ slope
        mean += (1 - BETAS[0]) * (slope.sum(0) - mean)
        square += (1 - BETAS[1]) * (slope.sum(0) ** 2 - square)
        weights -= lr * momentum
        bias -= (
            lr * mean / (1 - BETAS[0] ** count) / ((square / (1 - BETAS[1] ** count)) ** 0.5 + 1e-8)
        )
        yield losses @ shares


def soak():
    rates, losses, footprints = np.linspace(LR, LR / 10, STEPS), np.zeros(STEPS), []
    af.configure(cores=1)
    step = fused_step(*map(af.asarray, examples(af.dist.rank())))

    async def train():
        for start in range(0, STEPS, 100):
            own = af.stack([step(af.asarray(lr)) for lr in rates[start : start + 100]])
            losses[start : start + 100] = await af.dist.all_reduce(own, "mean")
            gc.collect()
            memory = psutil.Process().memory_info().rss
            footprints.append((memory, sys.getallocatedblocks(), threading.active_count()))

    asyncio.run(train())
    memory, objects, threads = np.subtract(footprints[-1], footprints[1])
    # Caches add about 100 objects. An instruction leaked in each of 300 steps would add thousands.
    assert memory < 2 << 20 and objects < 1000 and threads == 0, footprints
    if af.dist.rank() == 0:
        assert losses[-1] < losses[0] / 4
        np.testing.assert_allclose(losses, list(unfused_losses(rates)), rtol=2e-3)
        print("done")
