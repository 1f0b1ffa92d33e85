"""What starting and ending cost: the import, exit, a reset, and growth over many resets."""

import asyncio
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

import psutil
from harness import ROUNDS, Figure, against, describe, medians

import aioflow as af

RESETS = 1000
_SETTLE = 0.02  # long enough for the threads to go back to sleep in their loops


def importing() -> Iterator[Figure]:
    """As whole processes. The import leaves NumPy and the tensors to their first use."""
    programs = {
        "NumPy and asyncio": "import numpy, asyncio",
        "aioflow": "import aioflow",
        "with a first op": "import aioflow as af; af.ones(3) + 1",
    }
    run = {
        name: partial(subprocess.call, [sys.executable, "-c", code])
        for name, code in programs.items()
    }
    seconds = medians(run)
    beside = describe({"with a first op": seconds.pop("with a first op")}, unit="ms")
    yield against(f"import aioflow ({beside})", seconds, 1.25, unit="ms")


def idle_exit() -> Iterator[Figure]:
    """From the program's last line until the process is gone, with and without a session."""
    samples: dict[str, list[float]] = {"idle": [], "unused": []}
    for _ in range(ROUNDS):
        for state, taken in samples.items():
            last_line = float(subprocess.check_output([sys.executable, __file__, state]))
            taken.append((time.monotonic() - last_line) * 1e3)
    idle, unused = map(statistics.median, samples.values())
    detail = f"idle session {idle:.1f} ms, imported only {unused:.1f} ms"
    yield Figure("what an idle session adds to exit", detail, idle - unused, " ms", 50)


def idle_reset() -> Iterator[Figure]:
    session, stream, samples = af.session(), af.Stream(), []
    for _ in range(10 * ROUNDS):
        _use_every_kind_of_thread(stream)
        time.sleep(_SETTLE)
        threads, start = session.stats().threads, time.perf_counter()
        session.reset()
        samples.append((time.perf_counter() - start) * 1e3)
        assert session.stats().threads == 0
    detail = f"{threads} threads ended, slowest {max(samples):.1f} ms"
    yield Figure("reset of an idle session", detail, statistics.median(samples), " ms", 10)


def growth() -> Iterator[Figure]:
    process, stream = psutil.Process(), af.Stream()

    def after(rounds: int) -> tuple[float, ...]:
        for _ in range(rounds):
            _use_every_kind_of_thread(stream)
            af.session().reset()
        time.sleep(_SETTLE)  # the system counts a joined thread for a moment longer
        return process.num_threads(), process.num_fds(), process.memory_info().rss / 1e6

    kinds = [("threads", "", 0), ("file descriptors", "", 0), ("resident memory", " MB", 10)]
    for (what, unit, target), first, last in zip(kinds, after(1), after(RESETS), strict=True):
        work = f"growth over {RESETS:,} rounds of work and reset: {what}"
        yield Figure(
            work, f"from {first:.0f}{unit} to {last:.0f}{unit}", last - first, unit, target
        )


def _use_every_kind_of_thread(stream: af.Stream) -> None:
    with stream:
        tensor = af.ones(1_000_000) + 1
    assert af.submit(asyncio.sleep, 0, af.sum(tensor * 2)).result() == 4_000_000


BENCHMARKS = [importing, idle_exit, idle_reset, growth]

if __name__ == "__main__":
    if sys.argv[1] == "idle":
        kept = af.Stream()
        _use_every_kind_of_thread(kept)
    time.sleep(_SETTLE)
    print(time.monotonic(), flush=True)
