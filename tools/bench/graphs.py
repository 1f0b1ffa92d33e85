"""Graphs against PyTorch, JAX and CuPy, and what compiling and repeating them costs.

On the CPU each target is measured twice: with NumPy alone, and with the `native` extra.
"""

import asyncio
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from harness import JOBS, REHEARSAL, Figure, against, medians
from installs import INSTALLS, for_each_install, with_each_install

import aioflow as af

_EXPRESSION = "`tanh(a*b+c)*a+(b-c)*(a+c)*0.5` as a graph"
_ELEMENTS = 4096 if REHEARSAL else 8_000_000
_STEPS = 3 if REHEARSAL else 200
_RATE = 5e-3


def _expression(xp: Any, a: Any, b: Any, c: Any) -> Any:
    return xp.tanh(a * b + c) * a + (b - c) * (a + c) * 0.5


def _operands() -> Any:
    return np.random.default_rng(0).standard_normal((3, _ELEMENTS), np.float32)


def graph_expression() -> Iterator[Figure]:
    import jax
    import torch

    host = _operands()
    ours, theirs = [af.asarray(row) for row in host], [torch.from_numpy(row) for row in host]
    placed = [jax.device_put(row) for row in host]
    graph = af.graph(partial(_expression, af))
    graph.warmup(*ours)
    jitted = jax.jit(partial(_expression, jax.numpy))
    compiled = torch.compile(lambda a, b, c: _expression(torch, a, b, c))
    contenders = with_each_install(lambda: graph(*ours).numpy()) | {
        "PyTorch": lambda: _expression(torch, *theirs).numpy(),
        "jax.jit": lambda: np.asarray(jitted(*placed)),
        "torch.compile": lambda: compiled(*theirs).numpy(),
    }
    with torch.inference_mode():
        seconds = medians(contenders, rounds=9, tolerance=1e-4, settle=0.05)
    work = f"{_EXPRESSION}, 8M float32"
    yield from for_each_install(work, seconds, 0.5, "torch.compile", unit="ms")


def graph_memory() -> Iterator[Figure]:
    host = _operands()
    ours = [af.asarray(row) for row in host]
    expected = _expression(np, *host[:, ::1000])
    assert_close = np.testing.assert_allclose  # importing it takes several MB
    for install, native in INSTALLS.items():
        af.configure(native=native)
        graph = af.graph(partial(_expression, af))
        start = _restart_peak()
        graph.warmup(*ours)
        af.session().reset()  # so that no cached block serves the output
        before = _restart_peak()
        for _ in range(20):
            assert_close(graph(*ours).numpy()[::1000], expected, 1e-4, 1e-4)
        extra = _status("VmHWM") - before
        detail = f"peak grew by {extra / 1e6:.1f} MB for an output of 32 MB"
        detail += f"; loading the compiler took {(before - start) / 1e6:.0f} MB, once" * native
        yield Figure(f"its extra memory, {install}", detail, extra / host[0].nbytes, "x", 1.2)


def _restart_peak() -> int:
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    return _status("VmRSS")


def _status(field: str) -> int:
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith(field))


class _Training:
    """The model, optimizer and sizes of configs/digits.yaml, on batches of random rows."""

    def __init__(self) -> None:
        sys.path.insert(0, str(JOBS))
        import digits

        rng = np.random.default_rng(0)
        self.features = rng.standard_normal((1437, 64), np.float32)
        self.targets = np.eye(10, dtype=np.float32)[self.features[:, :10].argmax(axis=1)]
        self.batches = rng.integers(0, len(self.features), (_STEPS, 64))
        self._model = digits.Perceptron(64, 128, 10, af.random.Generator(0))
        self._optimizer = digits.Adam(self._model.parameters, _RATE)
        self.initial = [each.numpy().copy() for each in self._model.parameters]
        self._tables = af.asarray(self.features), af.asarray(self.targets)
        self._batches = [af.asarray(each) for each in self.batches]
        self.graph = af.graph(self.step)
        self.graph.warmup(self._batches[0])

    def step(self, rows: af.Tensor) -> af.Tensor:
        loss, gradients = self._model.loss_and_gradients(*[each[rows] for each in self._tables])
        self._optimizer.step(gradients)
        return loss

    def run(self, step: Callable[[af.Tensor], af.Tensor]) -> float:
        optimizer = self._optimizer
        for tensor, value in zip(optimizer.parameters, self.initial, strict=True):
            tensor[...] = value
        for tensor in (*optimizer.means, *optimizer.squares, optimizer.steps):
            tensor[...] = 0
        for rows in self._batches:
            loss = step(rows)
        return float(loss)


def _by_hand_in_pytorch(torch: Any, training: _Training) -> float:
    """With no autograd and no `torch.optim`: only its fused kernels, called directly."""
    features, targets = map(torch.from_numpy, (training.features, training.targets))
    w1, b1, w2, b2 = parameters = [torch.tensor(each) for each in training.initial]
    means, squares = ([torch.zeros_like(each) for each in parameters] for _ in range(2))
    steps = torch.zeros(())
    settings = {"lr": _RATE, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0, "eps": 1e-8}
    settings |= {"amsgrad": False, "maximize": False}
    with torch.inference_mode():
        for rows in torch.from_numpy(training.batches):
            x, wanted = features.index_select(0, rows), targets.index_select(0, rows)
            hidden = torch.addmm(b1, x, w1).relu_()
            log_probabilities = torch.addmm(b2, hidden, w2).log_softmax(1)
            d_logits = log_probabilities.exp().sub_(wanted).div_(len(x))
            d_hidden = (d_logits @ w2.T).mul_(hidden > 0)
            gradients = [x.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_logits, d_logits.sum(0)]
            steps += 1
            torch._fused_adamw_(parameters, gradients, means, squares, [], [steps] * 4, **settings)
            loss = -(wanted * log_probabilities).sum()
    return float(loss)


def _with_autograd(torch: Any, training: _Training) -> float:
    features, targets = map(torch.from_numpy, (training.features, training.targets))
    labels = targets.argmax(1)
    w1, b1, w2, b2 = parameters = [torch.tensor(x, requires_grad=True) for x in training.initial]
    optimizer = torch.optim.AdamW(parameters, _RATE, weight_decay=0, fused=True)
    for rows in torch.from_numpy(training.batches):
        hidden = torch.addmm(b1, features.index_select(0, rows), w1).relu_()
        loss = torch.nn.functional.cross_entropy(torch.addmm(b2, hidden, w2), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return float(loss.detach()) * len(rows)


def graph_training_step() -> Iterator[Figure]:
    import torch

    training = _Training()
    contenders = with_each_install(lambda: training.run(training.graph)) | {
        "PyTorch by hand": lambda: _by_hand_in_pytorch(torch, training),
        "with autograd": lambda: _with_autograd(torch, training),
    }
    seconds = medians(contenders, tolerance=0.05, settle=0.02)
    work = "the digits training step as a graph"
    yield from for_each_install(work, seconds, 0.7, "with autograd", per=_STEPS)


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


class _Decoder:
    """A Llama-like decode step of 30 narrow layers with a KV cache: about 1,400 ops."""

    _WIDTH, _HEADS, _SLOTS, _CONTEXT = 96, 6, 8, 64

    def __init__(self) -> None:
        random, width = np.random.default_rng(0), self._WIDTH

        def weights(*shape: int) -> af.Tensor:
            return af.asarray(random.standard_normal(shape, np.float32) / 20)

        cache = (self._SLOTS, self._HEADS, self._CONTEXT, width // self._HEADS)
        self.embeddings, self.angles = weights(100, width), weights(self._CONTEXT, cache[-1] // 2)
        self.layers = [
            {name: weights(width, width) for name in ("q", "k", "v", "out", "gate", "up", "down")}
            | {name: weights(width) + 1 for name in ("norm1", "norm2")}
            | {name: af.zeros(cache, dtype=af.float32) for name in ("keys", "values")}
            for _ in range(30)
        ]

    def step(self, tokens: Any, slots: Any, positions: Any) -> Any:
        x, angles = self.embeddings[tokens], self.angles[positions][:, None]
        cos, sin, half = af.cos(angles), af.sin(angles), angles.shape[-1]
        seen = (af.arange(self._CONTEXT) <= positions[:, None])[:, None, None]

        def normed(x: Any, scale: Any) -> Any:
            return x / af.sqrt(af.mean(x * x, axis=-1, keepdims=True) + 1e-5) * scale

        def rotated(x: Any) -> Any:
            low, high = x[..., :half], x[..., half:]
            return af.concat([low * cos - high * sin, high * cos + low * sin], axis=-1)

        for layer in self.layers:
            h = normed(x, layer["norm1"])
            q, k, v = [(h @ layer[name].T).reshape(len(x), self._HEADS, -1) for name in "qkv"]
            layer["keys"][slots, :, positions] = rotated(k)
            layer["values"][slots, :, positions] = v
            scores = rotated(q)[:, :, None] @ layer["keys"][slots].mT / 4
            mixed = af.softmax(af.where(seen, scores, -1e30), axis=-1) @ layer["values"][slots]
            x = x + mixed.reshape(len(x), -1) @ layer["out"].T
            h = normed(x, layer["norm2"])
            gate = h @ layer["gate"].T
            x = x + (gate * af.sigmoid(gate) * (h @ layer["up"].T)) @ layer["down"].T
        return x @ self.embeddings.T


async def _longest_stall(call: Callable[[], Any]) -> tuple[float, Any]:
    """The longest gap between a 1 ms timer's ticks until `call`'s result is there, and that."""

    async def result() -> Any:
        return await (await called if asyncio.iscoroutine(called := call()) else called)

    longest, task = 0.0, asyncio.create_task(result())
    while not task.done():
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - start)
    return longest, task.result()


def graph_loop_stall() -> Iterator[Figure]:
    model = _Decoder()
    arguments = af.arange(4), af.arange(4), af.arange(4) + 3
    expected = model.step(*arguments).numpy()

    def compiled_on_the_loop(graph: Any) -> Any:
        graph.explain(*arguments)
        return graph(*arguments)

    ways: dict[str, Callable[[Any], Any]] = {
        "a plain call": lambda graph: graph(*arguments),
        "`call_async`": lambda graph: graph.call_async(*arguments),
        "compiling on the loop": compiled_on_the_loop,
        "eager ops": lambda _: model.step(*arguments),
    }
    stalls: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(9):
        for name, way in ways.items():
            gc.collect()
            with af.graph(model.step) as graph:
                stall, found = asyncio.run(_longest_stall(partial(way, graph)))
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
            stalls[name].append(stall * 1e3)
    typical = {name: statistics.median(each) for name, each in stalls.items()}
    others = ", ".join(f"{name} {typical[name]:.0f} ms" for name in list(ways)[2:])
    for name, target in (("a plain call", 100), ("`call_async`", 50)):
        work = f"the loop's longest stall in the first decode step of 30 layers, {name}"
        detail = f"at worst {max(stalls[name]):.0f} ms; {others}"
        yield Figure(work, detail, typical[name], " ms", target)


def gpu_graph_expression() -> Iterator[Figure]:
    import cupy

    host = _operands()
    ours, theirs = [af.asarray(row, device="cuda") for row in host], cupy.asarray(host)
    graph = af.graph(partial(_expression, af))

    def repeated(function: Callable[..., Any], a: Any, b: Any, c: Any) -> float:
        for _ in range(_STEPS):
            result = function(a, b, c)
        return float(result[-1])

    contenders = {
        "aioflow": lambda: repeated(graph, *ours),
        "CuPy": lambda: repeated(partial(_expression, cupy), *[theirs[at] for at in range(3)]),
    }
    seconds = medians(contenders, tolerance=1e-4)
    yield against(f"{_EXPRESSION} on a GPU, {_ELEMENTS:,} float32", seconds, 0.5, per=_STEPS)


def gpu_graph_training_step() -> Iterator[Figure]:
    af.configure(device="cuda")
    training = _Training()
    contenders = {
        "aioflow": lambda: training.run(training.graph),
        "without a graph": lambda: training.run(training.step),
    }
    seconds = medians(contenders, tolerance=0.05)
    yield against("the digits training step as a graph on a GPU", seconds, 0.5, per=_STEPS)


BENCHMARKS = [
    graph_expression,
    graph_memory,
    graph_training_step,
    graph_first_call,
    graph_loop_stall,
]
GPU_BENCHMARKS = [gpu_graph_expression, gpu_graph_training_step]
