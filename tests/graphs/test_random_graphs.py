"""Seeded random functions give the same as graphs as they do eagerly, on each device."""

import itertools
import os
import random

import numpy as np
import pytest

import aioflow as af
from aioflow.graphs.backends import cpu, native
from aioflow.graphs.codegen import cuda
from aioflow.graphs.execution import tiering
from aioflow.graphs.passes import partition
from aioflow.tensor.core import blockwise

SHAPE = (4, 6, 6)
SEEDS = int(os.environ.get("AIOFLOW_TEST_GRAPH_SEEDS", "40"))


@af.op(shape=lambda x: x)
def halved(x):
    return x / 2


def random_function(seed, length):
    def function(a, b, row, state):
        choose = random.Random(seed)
        generator = af.random.Generator(seed)
        values = [a, b, a * row]

        def pick():
            return choose.choice(values[-4:] if choose.random() < 0.7 else [*values, state])

        def reduced(x):
            name = choose.choice(["sum", "mean", "max", "min", "var", "std"])
            axis = choose.choice([None, 0, 1, 2, 2, 2, (0, 1), (0, 2)])
            keepdims = axis not in (None, 0, (0, 1)) or choose.random() < 0.5
            return af.tanh(getattr(af, name)(x, axis=axis, keepdims=keepdims))

        def update():
            target, other = pick(), pick()
            match choose.randrange(5):
                case 0:
                    target += other
                case 1:
                    target *= 0.5
                case 2:
                    target[1:] -= other[:-1]
                case 3:
                    target[:, 2] = row
                case 4:
                    target[...] = other.mT
            return af.sin(target)

        makers = [
            lambda: pick() + pick(),
            lambda: pick() - pick() * 0.25,
            lambda: af.tanh(pick() * pick()),
            lambda: af.maximum(pick(), row),
            lambda: af.where(a > 0, pick(), -pick()),
            lambda: af.astype(af.astype(pick(), af.float32), af.float64),
            lambda: a + b,
            lambda: af.softmax(pick(), axis=choose.randrange(3)),
            lambda: af.gelu(af.layer_norm(pick(), row, eps=0.1), "tanh"),
            lambda: pick() + af.sum(af.tanh(pick()), axis=choose.randrange(1, 3))[:, None] / 6,
            lambda: pick() - af.sum(af.sigmoid(pick()), axis=0) / 4,
            lambda: pick() * reduced(pick()),
            lambda: (x := pick()) - reduced(x * x),
            lambda: af.tanh(pick() @ pick()),
            lambda: pick().mT,
            lambda: af.flip(pick(), axis=1),
            lambda: af.reshape(af.reshape(pick() + 1, (-1, 4)) * 0.5, SHAPE),
            lambda: pick()[[3, 1, 0, 0]],
            lambda: af.concat([pick()[:1], pick()[1:]]),
            lambda: halved(pick()),
            lambda: pick() + generator.normal(SHAPE),
            lambda: af.ones(SHAPE) * np.arange(6.0),
            update,
            update,
        ]
        for _ in range(length):
            values.append(choose.choice(makers)())
        return {"last": values[-1], "some": [pick(), pick()[1]], "total": af.sum(pick() * 2)}

    return function


def outcomes(function, seed):
    rng = np.random.default_rng(seed)
    state, found = af.asarray(rng.normal(size=SHAPE)), []
    step = function(state)
    for _ in range(3):
        a, row = af.asarray(rng.normal(size=SHAPE)), af.asarray(rng.normal(size=6))
        b = af.asarray(rng.normal(size=(5, 6, 6)))[1:]
        results = step(a, b, row)
        found += [+each for each in (results["last"], *results["some"], results["total"], a, b)]
    return [each.numpy() for each in (*found, state)]


@pytest.mark.parametrize(
    ("device", "plan"),
    [
        *itertools.product(["cpu"], ["small", "large", "native", "native large"]),
        ("cuda", "small"),
        ("cuda", "large"),
    ],
)
def test_random_graphs_equal_eager(aioflow_session, device, plan, monkeypatch):
    af.configure(device=device, native="native" in plan)
    monkeypatch.setattr(tiering, "_LOADING_MICROSECONDS", 1)  # so it takes over at the second call
    monkeypatch.setattr(tiering, "_MICROSECONDS_PER_NODE", 0)
    if "large" in plan:
        monkeypatch.setattr(blockwise, "BLOCK_ELEMENTS", 24)
        monkeypatch.setattr(cpu, "_MIN_BLOCKWISE_ELEMENTS", 2)
        monkeypatch.setattr(partition, "_MIN_BRANCH_MICROSECONDS", 3 if device == "cpu" else 7)
        monkeypatch.setattr(native, "SPLIT_ELEMENTS", 64)
        monkeypatch.setattr(cuda, "_LONGEST_FOR_A_BLOCK", 20)
    seeds = SEEDS // (20 if device == "cuda" else 5 if "native" in plan else 1)
    for seed in range(1000 * len(plan), 1000 * len(plan) + seeds):
        function = random_function(seed, 20)

        def eager(state, function=function):
            return lambda *arguments: function(*arguments, state)

        expected = outcomes(eager, seed)
        found = outcomes(lambda state, eager=eager: af.graph(eager(state)), seed)
        for one, other in zip(found, expected, strict=True):
            np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5, err_msg=f"seed {seed}")
