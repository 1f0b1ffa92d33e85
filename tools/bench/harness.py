"""Interleaved timing and reporting, shared by the benchmarks."""

from __future__ import annotations

import dataclasses
import gc
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

# A rehearsal only shows that the GPU benchmarks run; its figures mean nothing.
REHEARSAL = os.environ.get("AIOFLOW_BENCH_REHEARSAL") == "1"
ROUNDS = 1 if REHEARSAL else 15


@dataclasses.dataclass(frozen=True)
class Figure:
    work: str
    detail: str
    value: float
    unit: str
    target: float
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.value >= self.target if self.at_least else self.value <= self.target

    def __str__(self) -> str:
        bound = "at least" if self.at_least else "at most"
        verdict = "met" if self.met else "MISSED"
        return (
            f"| {self.work} | {self.detail} | {self.value:.2f}{self.unit} "
            f"| {bound} {self.target:g}{self.unit} | {verdict} |"
        )


Benchmark = Callable[[], Iterator[Figure]]


def medians(
    contenders: Mapping[str, Callable[[], Any]],
    *,
    rounds: int = ROUNDS,
    tolerance: float = 0.0,
    settle: float = 0.0,
) -> dict[str, float]:
    """Each contender's median seconds, taking turns. Their results must agree in every round.

    `settle` is a pause before each turn, for thread pools that spin after their last job.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for turn in range(-2, rounds):  # the first two warm up
        results = []
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            gc.collect()
            time.sleep(settle)
            start = time.perf_counter()
            results.append(contenders[name]())
            if turn >= 0:
                times[name].append(time.perf_counter() - start)
        for result in results[1:]:
            np.testing.assert_allclose(result, results[0], rtol=tolerance, atol=tolerance)
    return {name: statistics.median(samples) for name, samples in times.items()}


def against(
    work: str, seconds: dict[str, float], target: float, *, per: int = 1, unit: str = "µs"
) -> Figure:
    """aioflow's time as a share of its fastest peer's."""
    scale = {"µs": 1e6, "ms": 1e3}[unit] / per
    detail = ", ".join(f"{name} {value * scale:.1f} {unit}" for name, value in seconds.items())
    best_peer = min(value for name, value in seconds.items() if name != "aioflow")
    return Figure(work, detail, seconds["aioflow"] / best_peer, "x", target)
