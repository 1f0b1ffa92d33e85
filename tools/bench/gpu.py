"""The CUDA back end against CuPy used directly."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from harness import REHEARSAL, Figure, against, medians

import aioflow as af

OPS = 50 if REHEARSAL else 5_000
ELEMENTS = 1 << (14 if REHEARSAL else 27)
BATCH_ELEMENTS = 1 << (14 if REHEARSAL else 22)
BATCHES = 24
_GRAPH_OPS = 50
PASSES = 2 if REHEARSAL else 48  # enough compute for a batch to rival its copies


def host_cost_of_gpu_ops() -> Iterator[Figure]:
    """It needs no GPU. The time covers issuing, launching and retiring, on all threads."""
    import _idle_cupy
    import torch

    add = _idle_cupy.install().add

    def chain(step: Any) -> None:
        total = step
        for _ in range(OPS):
            total = total + step

    def aioflow() -> int:
        before = add.calls
        chain(ours)
        af.synchronize()
        return add.calls - before

    ours, theirs = af.ones(16, dtype=af.float32, device="cuda"), torch.ones(16)
    seconds = medians({"aioflow": aioflow, "PyTorch on the CPU": lambda: chain(theirs) or OPS})
    yield against(
        "host cost of a queued GPU add, on a CuPy that does nothing", seconds, 1.5, per=OPS
    )


def gpu_small_ops() -> Iterator[Figure]:
    import cupy

    def chain(step: Any) -> Any:
        total = step
        for _ in range(OPS):
            total = total + step
        return total

    ours, theirs = af.ones(16, dtype=af.float32, device="cuda"), cupy.ones(16, "f4")
    seconds = medians({"aioflow": lambda: chain(ours).numpy(), "CuPy": lambda: chain(theirs).get()})
    yield against("chain of 16-float adds on a GPU", seconds, 1.2, per=OPS)

    def short_chain(step: Any) -> Any:
        total = step
        for _ in range(_GRAPH_OPS):
            total = total + step
        return total

    def repeated(function: Any, step: Any) -> float:
        return float([function(step) for _ in range(OPS // _GRAPH_OPS)][-1][0])

    graph = af.graph(short_chain)
    seconds = medians(
        {"aioflow": lambda: repeated(graph, ours), "CuPy": lambda: repeated(short_chain, theirs)}
    )
    yield against(f"the same as graphs of {_GRAPH_OPS} adds", seconds, 0.3, per=OPS)


def gpu_large_ops() -> Iterator[Figure]:
    import cupy

    def steps(xp: Any, x: Any) -> float:
        y = x
        for _ in range(20):
            y = xp.tanh(y * x + x)
        return float(y[0])

    ours, theirs = af.ones(ELEMENTS, dtype=af.float32, device="cuda"), cupy.ones(ELEMENTS, "f4")
    seconds = medians({"aioflow": lambda: steps(af, ours), "CuPy": lambda: steps(cupy, theirs)})
    yield against(f"60 elementwise ops on {ELEMENTS:,} float32", seconds, 1.03, unit="ms")


def gpu_pipeline() -> Iterator[Figure]:
    import cupy

    batches = np.random.default_rng(0).random((BATCHES, BATCH_ELEMENTS), np.float32)

    def compute(xp: Any, x: Any) -> Any:
        for _ in range(PASSES):
            x = xp.tanh(x)
        return x

    def aioflow() -> list[float]:
        # The batches are not changed meanwhile, so they need no snapshot.
        hosts = [af.asarray(batch, copy=False, device="cpu") for batch in batches]
        results = [compute(af, host.to_device("cuda")).to_device("cpu") for host in hosts]
        return [float(result[-1]) for result in results]

    def one_stream() -> list[float]:
        results = [compute(cupy, cupy.asarray(batch)).get() for batch in batches]
        return [float(result[-1]) for result in results]

    seconds = medians({"aioflow": aioflow, "CuPy": one_stream}, tolerance=1e-6)
    detail = ", ".join(f"{name} {value * 1e3:.1f} ms" for name, value in seconds.items())
    speedup = seconds["CuPy"] / seconds["aioflow"]
    yield Figure("upload, compute, download", detail, speedup, "x", 1.5, at_least=True)


def gpu_await() -> Iterator[Figure]:
    async def waits() -> list[float]:
        ones, seconds = af.ones(16, device="cuda"), []
        for _ in range(OPS // 10):
            result = ones + ones
            await asyncio.sleep(0.002)  # the kernel has finished, but nobody has looked yet
            start = time.perf_counter()
            await result.ready()
            seconds.append(time.perf_counter() - start)
        assert (await result)[0] == 2
        return seconds

    seconds = asyncio.run(waits())
    detail = f"{len(seconds)} waits"
    yield Figure("awaiting a finished kernel", detail, statistics.median(seconds) * 1e6, " µs", 150)


BENCHMARKS = [host_cost_of_gpu_ops]
GPU_BENCHMARKS = [gpu_small_ops, gpu_large_ops, gpu_pipeline, gpu_await]
