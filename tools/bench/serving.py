"""Serving: batching a model bound by reading its weights, priorities, and long soaks."""

import asyncio
import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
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


def priority_behind_backfill() -> Iterator[Figure]:
    """The model sleeps, as the host does for an accelerator, so that batches take equally long."""
    size, most_queued, batch_seconds, interactive_count = 16, 1024, 0.025, 400

    @af.batched(max_size=size, max_queue=most_queued, priority=lambda item: item[0])
    def model(items: list[tuple[int, int]]) -> list[int]:
        time.sleep(batch_seconds)
        return [2 * number for _, number in items]

    async def backfill() -> None:
        for number in itertools.count():
            try:
                assert await model((1, number)) == 2 * number
            except af.Overloaded:
                await asyncio.sleep(batch_seconds / 2)

    async def interactive(number: int, arrives: float) -> float | None:
        await asyncio.sleep(arrives)
        began = time.perf_counter()
        with contextlib.suppress(af.Overloaded):
            assert await model((0, number)) == 2 * number
            return time.perf_counter() - began
        return None

    async def run() -> list[float | None]:
        # More than the queue holds, and after 2 s all have waited long enough to be promoted.
        load = [asyncio.create_task(backfill()) for _ in range(most_queued + 3 * size)]
        arrivals = 2 + np.random.default_rng(0).exponential(0.02, interactive_count).cumsum()
        latencies = await asyncio.gather(*itertools.starmap(interactive, enumerate(arrivals)))
        for task in load:
            assert task.cancel(), task.exception()
        return latencies

    answered = [each for each in asyncio.run(run()) if each is not None]
    stats, p99 = model.stats(), float(np.percentile(answered, 99))
    work = f"{interactive_count} interactive requests behind a backfill that fills the queue"
    detail = (
        f"p99 {p99 * 1e3:.0f} ms, a batch {stats.run_seconds.mean * 1e3:.0f} ms, "
        f"mean wait of all {stats.wait_seconds.mean:.1f} s"
    )
    yield Figure(f"{work}: p99", detail, p99 / stats.run_seconds.mean, " batch times", 2.5)
    detail = f"{stats.shed} of the backfill's were shed for them"
    yield Figure(f"{work}: refused", detail, interactive_count - len(answered), "", 0)


def batched_soak() -> Iterator[Figure]:
    memory = _Memory()
    counts = asyncio.run(_soaks().soak(100_000, memory.sample))
    work = "100,000 batched requests, a fifth cancelled, with resets"
    yield _faults(work, counts)
    yield memory.growth(work)


def streaming_soak() -> Iterator[Figure]:
    memory = _Memory()
    counts, leaked = asyncio.run(_soaks().soak_streams(20_000, memory.sample))
    work = "20,000 streams of a toy model, a third abandoned, with resets"
    yield _faults(work, counts)
    yield Figure(f"{work}: slots shared or not freed", "`on_leave` is counted too", leaked, "", 0)
    yield memory.growth(work)


def _soaks() -> Any:
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.serving import soak

    return soak


def _faults(work: str, counts: dict[str, int]) -> Figure:
    detail = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())
    faults = counts["wrong"] + counts["lost"]
    return Figure(f"{work}: wrong, crossed or lost", detail, faults, "", 0)


class _Memory:
    def __init__(self) -> None:
        self._resident: list[float] = []

    def sample(self) -> None:
        self._resident.append(psutil.Process().memory_info().rss / 2**20)

    def growth(self, work: str) -> Figure:
        tenth = len(self._resident) // 10
        early, late = (statistics.median(self._resident[n * tenth :][:tenth]) for n in (1, 9))
        detail = f"resident {early:.1f} MiB in the second tenth, {late:.1f} MiB in the last"
        return Figure(f"{work}: growth", detail, late - early, " MiB", 2)


BENCHMARKS = [batched_mlp, priority_behind_backfill, batched_soak, streaming_soak]
