"""Dynamic batching: its speed on a model bound by reading its weights, and a long soak."""

import asyncio
import itertools
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import Figure

import aioflow as af

_CALLERS = 64
_WIDTHS = (1024, 2688, 2688, 1024)  # 51 MB of float32
_MAX_WAIT = 0.002
_ROUNDS = 5
_REQUESTS_EACH = 8

Ask = Callable[[Any], Awaitable[Any]]


async def _load(ask: Ask, rows: Any, expected: Any) -> tuple[float, float]:
    """Requests a second and the p99 latency, with each caller asking again once it is answered."""
    latencies, answers = [], np.empty_like(expected)

    async def caller(first: int) -> None:
        for index in range(first, len(rows), _CALLERS):
            began = time.perf_counter()
            answers[index] = await ask(rows[index])
            latencies.append(time.perf_counter() - began)

    began = time.perf_counter()
    await asyncio.gather(*map(caller, range(_CALLERS)))
    seconds = time.perf_counter() - began
    np.testing.assert_allclose(answers, expected, atol=1e-3)
    return len(rows) / seconds, float(np.percentile(latencies, 99))


def batched_mlp() -> Iterator[Figure]:
    import batched
    from threadpoolctl import ThreadpoolController

    random = np.random.default_rng(0)
    weights = [
        random.standard_normal(shape, np.float32) * shape[0] ** -0.5
        for shape in itertools.pairwise(_WIDTHS)
    ]
    rows = random.standard_normal((_CALLERS * _REQUESTS_EACH, _WIDTHS[0]), np.float32)

    def forward(x: Any) -> Any:
        for weight in weights[:-1]:
            x = np.maximum(x @ weight, 0)
        return x @ weights[-1]

    def model(items: list[Any]) -> list[Any]:
        return list(forward(np.stack(items)))

    def alone(row: Any) -> Awaitable[Any]:
        return asyncio.to_thread(forward, row)

    # All run the same NumPy function. Threads that each take a row may do best with BLAS on one.
    contenders: dict[str, tuple[Ask, int | None]] = {
        "aioflow": (af.batched(model, max_size=_CALLERS, max_wait=_MAX_WAIT), None),
        "batched": (
            batched.aio.dynamically(model, batch_size=_CALLERS, timeout_ms=_MAX_WAIT * 1e3),
            None,
        ),
        "to_thread": (alone, None),
        "to_thread, one BLAS thread": (alone, 1),
    }
    expected, blas = forward(rows), ThreadpoolController()
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}

    async def take_turns() -> None:
        for _ in range(_ROUNDS + 1):
            for name, (ask, threads) in contenders.items():
                await asyncio.sleep(0.15)  # BLAS's threads spin after their last job
                # Where threads fight over BLAS's own, a whole round would take many seconds.
                count = 2 * _CALLERS if name == "to_thread" else len(rows)
                with blas.limit(limits=threads):
                    samples[name].append(await _load(ask, rows[:count], expected[:count]))

    asyncio.run(take_turns())
    rate, p99 = (
        {name: statistics.median(each[field] for each in samples[name][1:]) for name in samples}
        for field in (0, 1)
    )
    alone_names = [name for name in contenders if name.startswith("to_thread")]
    work = f"a 51 MB MLP, {_CALLERS} callers"
    detail = ", ".join(f"{name} {value:,.0f}/s" for name, value in rate.items())
    ratio = rate["aioflow"] / max(rate[name] for name in alone_names)
    yield Figure(f"{work}: throughput against `to_thread`", detail, ratio, "x", 4, at_least=True)
    detail = ", ".join(f"{name} {value * 1e3:.0f} ms" for name, value in p99.items())
    ratio = p99["aioflow"] / min(p99[name] for name in alone_names)
    yield Figure(f"{work}: p99 against `to_thread`", detail, ratio, "x", 1)


def batched_soak() -> Iterator[Figure]:
    import psutil

    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.serving.soak import soak

    process, resident = psutil.Process(), []
    counts = asyncio.run(soak(100_000, lambda: resident.append(process.memory_info().rss)))
    work = "100,000 batched requests, a fifth cancelled, with resets"
    detail = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())
    faults = counts["wrong"] + counts["lost"]
    yield Figure(f"{work}: wrong, crossed or lost", detail, faults, "", 0)
    tenth = len(resident) // 10
    early, late = (statistics.median(resident[n * tenth :][:tenth]) / 2**20 for n in (1, 9))
    detail = f"resident {early:.1f} MiB in the second tenth, {late:.1f} MiB in the last"
    yield Figure(f"{work}: growth", detail, late - early, " MiB", 2)


BENCHMARKS = [batched_mlp, batched_soak]
