"""Interleaved timing and reporting, shared by the benchmarks."""

from __future__ import annotations

import dataclasses
import gc
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

# A rehearsal only shows that the GPU benchmarks run; its figures mean nothing.
REHEARSAL = os.environ.get("AIOFLOW_BENCH_REHEARSAL") == "1"
ROUNDS = 1 if REHEARSAL else 15
ROOT = Path(__file__).parents[2]
JOBS = ROOT / "configs" / "jobs"
_SAVED = ROOT / "out" / "bench"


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


class NotRun(Exception):
    """This machine lacks something that the benchmark needs."""


def save_figures(benchmark: str, figures: list[Figure]) -> None:
    _SAVED.mkdir(parents=True, exist_ok=True)
    records = [dataclasses.asdict(figure) for figure in figures]
    (_SAVED / f"{benchmark}.json").write_text(json.dumps(records, default=float))


def saved_figures(benchmark: str) -> list[Figure]:
    return [Figure(**each) for each in json.loads((_SAVED / f"{benchmark}.json").read_text())]


def medians(
    contenders: Mapping[str, Callable[[], Any]],
    *,
    rounds: int = ROUNDS,
    warmups: int = 2,
    tolerance: float = 0.0,
    settle: float = 0.0,
    before: Callable[[], object] = tuple,
) -> dict[str, float]:
    """Each contender's median seconds, taking turns. Their results must agree in every round.

    `settle` is a pause before each turn, for thread pools that spin after their last job, and
    `before` is called last before it.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    gc.collect()
    gc.freeze()  # or each collection below would walk all that the peers have imported
    for turn in range(-warmups, rounds):
        results = []
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            gc.collect()
            time.sleep(settle)
            before()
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
    best_peer = min(value for name, value in seconds.items() if name != "aioflow")
    detail = describe(seconds, per=per, unit=unit)
    return Figure(work, detail, seconds["aioflow"] / best_peer, "x", target)


def speed_up(work: str, seconds: dict[str, float], target: float, **scale: Any) -> Figure:
    """How many times as fast as its fastest peer aioflow is."""
    share = against(work, seconds, target, **scale)
    return dataclasses.replace(share, value=1 / share.value, at_least=True)


def describe(seconds: dict[str, float], *, per: int = 1, unit: str = "µs") -> str:
    scale = {"µs": 1e6, "ms": 1e3}[unit] / per
    return ", ".join(f"{name} {value * scale:.1f} {unit}" for name, value in seconds.items())
