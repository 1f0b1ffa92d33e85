"""What an op costs, over everyday ops on square float32 tensors, against PyTorch and NumPy."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from harness import Figure, medians, saved_figures

import aioflow as af
from aioflow._platform import COMPILED

OPS = [
    "x + y",
    "x[1:] * y[:-1]",
    "x += y",
    "xp.exp(y)",
    "xp.sum(y, axis=0)",
    "xp.mean(y)",
    "xp.argmax(y)",
    "x @ y",
    "xp.where(y > 0.5, x, y)",
    "y[2]",
    "x[1] = y[0]",
    "xp.reshape(y, (-1,))",
    "xp.concat([x, y])",
]
_SECONDS_A_TURN = 0.01
_SETTLE = 0.12  # for the peers' thread pools, which spin after their last job
_THREADED_SIDE = 128


def compare(
    source: str, side: int, around: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> dict[str, float]:
    """Each library's seconds for one run of `source`, from issue to completion."""
    import torch

    assigns = " = " in source or "+=" in source
    names: dict[str, Any] = {}
    exec(
        f"def repeat(xp, x, y, count):\n    for _ in range(count):\n"
        f"        {source if assigns else 'result = ' + source}\n"
        f"    return {'x' if assigns else 'result'}",
        names,
    )
    repeat = names["repeat"]
    x, y = np.random.default_rng(0).random((2, side, side), np.float32)
    began = time.perf_counter()
    repeat(np, x.copy(), y, 5)
    count = min(max(int(5 * _SECONDS_A_TURN / (time.perf_counter() - began)), 20), 2000)
    operands: dict[str, Any] = {}

    def fresh() -> None:
        operands["aioflow"] = af.asarray(x), af.asarray(y)
        operands["PyTorch"] = torch.tensor(x), torch.tensor(y)
        operands["NumPy"] = x.copy(), y.copy()

    def aioflow() -> Any:
        with around():
            result = repeat(af, *operands["aioflow"], count)
        af.synchronize()
        return result

    def pytorch() -> Any:
        with torch.inference_mode():
            return repeat(torch, *operands["PyTorch"], count)

    contenders = {
        "aioflow": aioflow,
        "PyTorch": pytorch,
        "NumPy": lambda: repeat(np, *operands["NumPy"], count),
    }
    seconds = medians(
        contenders,
        rounds=7,
        tolerance=1e-3,
        settle=_SETTLE * (side >= _THREADED_SIDE),
        before=fresh,
    )
    return {name: value / count for name, value in seconds.items()}


def _sweep(
    work: str, side: int, target: float, *, worst: bool = False, **options: Any
) -> Iterator[Figure]:
    times = {source: compare(source, side, **options) for source in OPS}
    if os.environ.get("AIOFLOW_BENCH_DETAIL"):
        for source, each in times.items():
            print(
                f"{source:28}", *(f"{k} {v * 1e6:8.2f}" for k, v in each.items()), file=sys.stderr
            )
    means = {
        name: statistics.geometric_mean(each[name] for each in times.values())
        for name in ("aioflow", "PyTorch", "NumPy")
    }
    detail = ", ".join(f"{name} {value * 1e6:.2f} µs" for name, value in means.items())
    yield Figure(f"{work}, side {side}", detail, means["aioflow"] / means["PyTorch"], "x", target)
    if worst:
        shares = {
            source: each["aioflow"] / max(each["PyTorch"], each["NumPy"])
            for source, each in times.items()
        }
        source = max(shares, key=shares.__getitem__)
        yield Figure("its worst op, against the slower peer", f"`{source}`", shares[source], "x", 2)


def sweep() -> Iterator[Figure]:
    for side in (4, 32, 128, 512):
        yield from _sweep("13 everyday ops", side, 0.8, worst=True)


def sweep_interpreted() -> Iterator[Figure]:
    if COMPILED:
        command = [sys.executable, Path(__file__).parent, "--here", "sweep_interpreted"]
        subprocess.run(command, env=os.environ | {"AIOFLOW_PURE": "1"}, stdout=subprocess.DEVNULL)
        yield from saved_figures("sweep_interpreted")
        return
    for side in (4, 32):
        yield from _sweep("the same ops, interpreted", side, 1.5)


def sweep_on_a_stream() -> Iterator[Figure]:
    stream = af.Stream()
    yield from _sweep("the same ops on a named stream", 4, 2.0, around=lambda: stream)


BENCHMARKS = [sweep, sweep_interpreted, sweep_on_a_stream]
