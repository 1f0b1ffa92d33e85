"""Small solvers, where the cost of each op is all there is, against NumPy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from harness import Figure, against, medians
from installs import for_each_install, with_each_install

import aioflow as af

_STENCIL_STEPS = 500
_SOLVES = 10


def _smooth(u: Any) -> None:
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def _diffuse(xp: Any, step: Callable[[Any], None], start: Any) -> Any:
    u = xp.array(start)
    for _ in range(_STENCIL_STEPS):
        step(u)
    return np.asarray(u)


def _descend(a: Any, x: Any, r: Any, p: Any, squares: Any) -> Any:
    ap = a @ p
    alpha = squares / (p @ ap)
    x, r = x + alpha * p, r - alpha * ap
    left = r @ r
    return x, r, r + (left / squares) * p, left


def _solve(step: Callable[..., Any], a: Any, b: Any) -> Any:
    for _ in range(_SOLVES):
        x, r, p, squares = b * 0, b, b, b @ b
        while squares > 1e-20:
            x, r, p, squares = step(a, x, r, p, squares)
    return np.asarray(x)


def _figures(work: str, numpy: Any, eager: Any, graph: Any) -> Iterator[Figure]:
    contenders = {"aioflow": eager, "NumPy": numpy} | with_each_install(graph)
    seconds = medians(contenders, tolerance=1e-6)
    eagerly = {"aioflow": seconds.pop("aioflow"), "NumPy": seconds["NumPy"]}
    yield against(f"{work}, op by op", eagerly, 1.3, unit="ms")
    yield from for_each_install(f"{work}, as a graph", seconds, 0.7, unit="ms")


def stencil() -> Iterator[Figure]:
    start, graph = np.random.default_rng(0).random((64, 64)), af.graph(_smooth)
    graph.warmup(start)
    runs = [(np, _smooth), (af, _smooth), (af, graph)]
    work = f"{_STENCIL_STEPS} steps of a 64x64 stencil"
    yield from _figures(work, *[partial(_diffuse, *run, start) for run in runs])


def conjugate_gradient() -> Iterator[Figure]:
    for size in (64, 256):
        rng = np.random.default_rng(0)
        root, b = rng.standard_normal((size, size)), rng.standard_normal(size)
        a = root @ root.T / size + 0.1 * np.eye(size)
        ours, graph = (af.asarray(a), af.asarray(b)), af.graph(_descend)
        graph.warmup(a, b, b, b, np.zeros(()))
        runs = [(_descend, a, b), (_descend, *ours), (graph, *ours)]
        work = f"conjugate gradient, {size} unknowns"
        yield from _figures(work, *[partial(_solve, *run) for run in runs])


BENCHMARKS = [stencil, conjugate_gradient]
