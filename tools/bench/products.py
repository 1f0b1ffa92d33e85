"""A few rows times a model's matrices, as in one step of decoding, against torch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from harness import Figure, against, medians

import aioflow as af

# The projections of a small Llama: 135 million weights, far more than a cache holds.
_WIDTH, _KEYS, _HIDDEN, _VOCABULARY, _LAYERS = 576, 192, 1536, 49152, 30
_SHAPES = [(_WIDTH, _WIDTH), (_KEYS, _WIDTH), (_KEYS, _WIDTH), (_WIDTH, _WIDTH)]
_SHAPES += [(_HIDDEN, _WIDTH), (_HIDDEN, _WIDTH), (_WIDTH, _HIDDEN)]


def _step(linear: Callable[[Any, Any], Any], layers: Any, head: Any, x: Any) -> Any:
    for query, key, value, output, gate, up, down in layers:
        mixed = linear(x, query) + linear(x, key)[:, :1] + linear(x, value)[:, :1]
        x = x + linear(mixed, output)
        x = x + linear(linear(x, gate) * linear(x, up), down)
    return linear(x, head)


def _linear(x: Any, weights: Any) -> Any:
    return x @ weights.T


def _ours(step: Callable[[Any], Any], x: Any) -> Any:
    return step(x).numpy()[:, :256].astype(np.float32)


def _theirs(step: Callable[[Any], Any], x: Any) -> Any:
    return step(x)[:, :256].float().numpy()


def few_rows() -> Iterator[Figure]:
    import torch

    torch.set_grad_enabled(False)
    torch.manual_seed(0)

    shared = af.from_dlpack
    for name in ("float32", "float16", "bfloat16"):
        dtype = getattr(torch, name)
        layers = [[(torch.randn(s) / 200).to(dtype) for s in _SHAPES] for _ in range(_LAYERS)]
        head = (torch.randn(_VOCABULARY, _WIDTH) / 200).to(dtype)
        theirs = partial(_step, torch.nn.functional.linear, layers, head)
        eager = partial(_step, _linear, [list(map(shared, each)) for each in layers], shared(head))
        graph = af.graph(eager)
        for rows in (1, 2, 4, 8):
            x = torch.randn(rows, _WIDTH).to(dtype)
            graph.warmup(shared(x))
            contenders = {
                "eager": partial(_ours, eager, shared(x)),
                "graph": partial(_ours, graph, shared(x)),
                "torch": partial(_theirs, theirs, x),
            }
            tolerance = 1e-4 if name == "float32" else 0.05
            seconds = medians(contenders, rounds=9, tolerance=tolerance, settle=0.02)
            for ours, how in ("eager", "op by op"), ("graph", "as a graph"):
                pair = {"aioflow": seconds[ours], "torch": seconds["torch"]}
                work = f"the products of a decode step, {name}, batch {rows}, {how}"
                yield against(work, pair, 1.0, unit="ms")


BENCHMARKS = [few_rows]
