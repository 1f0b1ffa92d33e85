"""Graphs against PyTorch and JAX, and what compiling and repeating them costs."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from harness import Figure, against, medians

import aioflow as af

_EXPRESSION = "`tanh(a*b+c)*a+(b-c)*(a+c)*0.5` as a graph, 8M float32"
_STEPS = 200
_RATE = 5e-3


def _expression(xp: Any, a: Any, b: Any, c: Any) -> Any:
    return xp.tanh(a * b + c) * a + (b - c) * (a + c) * 0.5


def _operands() -> Any:
    return np.random.default_rng(0).standard_normal((3, 8_000_000), np.float32)


def graph_expression() -> Iterator[Figure]:
    import jax
    import torch

    host = _operands()
    ours, theirs = [af.asarray(row) for row in host], [torch.from_numpy(row) for row in host]
    placed = [jax.device_put(row) for row in host]
    graph = af.graph(lambda a, b, c: _expression(af, a, b, c))
    jitted = jax.jit(lambda a, b, c: _expression(jax.numpy, a, b, c))
    compiled = torch.compile(lambda a, b, c: _expression(torch, a, b, c))
    contenders = {
        "aioflow": lambda: graph(*ours).numpy(),
        "PyTorch": lambda: _expression(torch, *theirs).numpy(),
        "jax.jit": lambda: np.asarray(jitted(*placed)),
        "torch.compile": lambda: compiled(*theirs).numpy(),
    }
    with torch.inference_mode():
        seconds = medians(contenders, rounds=9, tolerance=1e-4, settle=0.05)
    beside = f"; torch.compile {seconds.pop('torch.compile') * 1e3:.1f} ms"
    figure = against(_EXPRESSION, seconds, 0.5, unit="ms")
    yield Figure(figure.work, figure.detail + beside, figure.value, "x", figure.target)


def graph_memory() -> Iterator[Figure]:
    host = _operands()
    ours = [af.asarray(row) for row in host]
    graph = af.graph(lambda a, b, c: _expression(af, a, b, c))
    af.synchronize()
    before = _restart_peak()
    for _ in range(20):
        result = graph(*ours).numpy()
        ends = result[::1000].copy()
        del result
    extra = _status("VmHWM") - before
    np.testing.assert_allclose(ends, _expression(np, *host[:, ::1000]), rtol=1e-4, atol=1e-4)
    detail = f"peak grew by {extra / 1e6:.1f} MB for an output of 32 MB"
    yield Figure("extra memory of that graph", detail, extra / host[0].nbytes, "x", 1.2)


def _restart_peak() -> int:
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    return _status("VmRSS")


def _status(field: str) -> int:
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith(field))


def _digits() -> tuple[list[Any], list[Any]]:
    """The sizes of configs/digits.yaml: the initial parameters, and batches of 64."""
    rng = np.random.default_rng(0)
    shapes = (64, 128), (128,), (128, 10), (10,)
    parameters = [rng.standard_normal(shape, np.float32) * 0.1 for shape in shapes]
    features = rng.standard_normal((_STEPS, 64, 64), np.float32)
    targets = np.eye(10, dtype=np.float32)[features[..., :10].argmax(axis=-1)]
    return parameters, list(zip(features, targets, strict=True))


def _our_step(parameters: list[af.Tensor], state: list[af.Tensor]) -> Callable[..., af.Tensor]:
    w1, b1, w2, b2 = parameters

    @af.graph
    def step(x: af.Tensor, targets: af.Tensor) -> af.Tensor:
        hidden = af.maximum(x @ w1 + b1, 0.0)
        logits = hidden @ w2 + b2
        logits -= af.max(logits, axis=1, keepdims=True)
        log_probabilities = logits - af.log(af.sum(af.exp(logits), axis=1, keepdims=True))
        d_logits = (af.exp(log_probabilities) - targets) / x.shape[0]
        d_hidden = (d_logits @ w2.T) * af.astype(hidden > 0, af.float32)
        gradients = [
            x.T @ d_hidden,
            af.sum(d_hidden, axis=0),
            hidden.T @ d_logits,
            af.sum(d_logits, axis=0),
        ]
        steps = state[8]
        steps += 1
        rate = _RATE * af.sqrt(1 - 0.999**steps) / (1 - 0.9**steps)
        for parameter, gradient, mean, square in zip(
            parameters, gradients, state[:4], state[4:8], strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            parameter -= rate * mean / (af.sqrt(square) + 1e-8)
        return -af.sum(targets * log_probabilities)

    return step


def _train_with_pytorch(torch: Any, initial: list[Any], batches: list[Any]) -> float:
    """The same arithmetic, with no autograd, in PyTorch's fused and multi-tensor ops."""
    w1, b1, w2, b2 = parameters = [torch.tensor(each) for each in initial]
    means, squares = ([torch.zeros_like(each) for each in parameters] for _ in range(2))
    for steps, (x, targets) in enumerate(batches, 1):
        hidden = torch.addmm(b1, x, w1).relu_()
        log_probabilities = torch.addmm(b2, hidden, w2).log_softmax(1)
        d_logits = log_probabilities.exp().sub_(targets).div_(x.shape[0])
        d_hidden = (d_logits @ w2.T).mul_(hidden > 0)
        gradients = [x.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_logits, d_logits.sum(0)]
        rate = _RATE * (1 - 0.999**steps) ** 0.5 / (1 - 0.9**steps)
        torch._foreach_lerp_(means, gradients, 0.1)
        torch._foreach_mul_(squares, 0.999)
        torch._foreach_addcmul_(squares, gradients, gradients, 0.001)
        roots = torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, 1e-8)
        torch._foreach_addcdiv_(parameters, means, roots, -rate)
        loss = -(targets * log_probabilities).sum()
    return float(loss)


def graph_training_step() -> Iterator[Figure]:
    import torch

    initial, batches = _digits()
    parameters = [af.asarray(each) for each in initial]
    state = [*map(af.zeros_like, parameters * 2), af.zeros((), dtype=af.float32)]
    step = _our_step(parameters, state)
    ours = [tuple(map(af.asarray, batch)) for batch in batches]
    theirs = [tuple(map(torch.from_numpy, batch)) for batch in batches]

    def aioflow() -> float:
        for tensor, value in zip(parameters + state, initial + [0] * len(state), strict=True):
            tensor[...] = value
        for batch in ours:
            loss = step(*batch)
        return float(loss)

    contenders = {
        "aioflow": aioflow,
        "PyTorch": lambda: _train_with_pytorch(torch, initial, theirs),
    }
    with torch.inference_mode():
        seconds = medians(contenders, tolerance=0.05, settle=0.02)
    yield against("the digits training step as a graph", seconds, 0.7, per=_STEPS)


def graph_first_call() -> Iterator[Figure]:
    x, weights = af.ones((16, 16)), af.eye(16)

    def first_call(ops: int) -> float:
        def function(x: Any, weights: Any, xp: Any = af) -> Any:
            for layer in range(ops // 5):
                x = xp.tanh((x @ weights) * 0.9 + layer) - x
            return x

        start = time.perf_counter()
        result = af.graph(function)(x, weights).numpy()
        seconds = time.perf_counter() - start
        np.testing.assert_allclose(result, function(np.ones((16, 16)), np.eye(16), np))
        return seconds

    cold = first_call(100)
    samples = [[first_call(ops) for ops in (100, 1000, 10_000)] for _ in range(5)]
    small, medium, large = map(statistics.median, zip(*samples, strict=True))
    detail = f"the first in its process, imports included; later ones {small * 1e3:.1f} ms"
    yield Figure("first call of a 100-op graph", detail, cold * 1e3, " ms", 50)
    detail = f"1,000 ops {medium * 1e3:.0f} ms, 10,000 ops {large * 1e3:.0f} ms"
    yield Figure("its time for each op, 10,000 ops to 100", detail, large / small / 100, "x", 1.5)


BENCHMARKS = [graph_expression, graph_memory, graph_training_step, graph_first_call]
