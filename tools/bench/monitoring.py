"""What looking inside a job costs: the one who looks, and the job."""

import contextlib
import json
import os
import pty
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import ROUNDS, Figure, medians

import aioflow as af

PENDING = 100_000
OPS = 10_000
LONG_RUN = 500_000
COMMAND = [sys.executable, "-m", "aioflow_cli"]


def inspect_threads() -> Iterator[Figure]:
    def inspect(*options: str) -> bool:
        output = subprocess.check_output([*COMMAND, "inspect", "threads", *own_pid, *options])
        assert b"blocker" in output
        return True

    own_pid = "--pid", str(os.getpid())
    with _backlog():
        seconds = medians({"table": inspect, "JSON": lambda: inspect("--json")})
    detail = ", ".join(f"{name} {value:.2f} s" for name, value in seconds.items())
    work = f"`aioflow inspect threads` from start to exit, {PENDING:,} pending"
    yield Figure(work, detail, max(seconds.values()), " s", 0.5)


def watched_by_top() -> Iterator[Figure]:
    """In turns of a second, each of which sees one update. In the others `top` is stopped."""

    def microseconds_an_op(top_gets: signal.Signals) -> float:
        top.send_signal(top_gets)
        start, ops = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < 1:
            _submit_chain(OPS // 10)
            ops += OPS // 10
        return elapsed * 1e6 / ops

    af.session()
    (control,) = [each for each in threading.enumerate() if each.name == "aioflow-control"]
    clock = time.pthread_getcpuclockid(control.ident or 0)
    with _backlog(), _top() as top:
        before = time.clock_gettime(clock)
        turns = [
            list(map(microseconds_an_op, (signal.SIGSTOP, signal.SIGCONT))) for _ in range(ROUNDS)
        ]
        answering = (time.clock_gettime(clock) - before) / ROUNDS
    alone, watched = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(with_top / without for without, with_top in turns)
    detail = f"{watched:.2f} µs, {alone:.2f} µs alone; an answer takes {answering * 1e3:.1f} ms"
    work = f"chain of `submit` calls watched by `top`, {PENDING:,} others pending"
    yield Figure(work, detail, ratio, "x", 1.03)


def tracing() -> Iterator[Figure]:
    ones, stream = af.ones(16, dtype=af.float32), af.Stream()

    def add_chain(count: int) -> Any:
        with stream:
            total = ones
            for _ in range(count):
                total = total + ones
            return total.numpy()

    for work, chain in (("trivial `submit` calls", _submit_chain), ("16-float adds", add_chain)):
        plain, recording, saving = _traced(chain, OPS, ROUNDS)
        detail = f"{recording:.1f} µs, {plain:.1f} µs untraced; saving adds {saving:.1f} µs"
        yield Figure(f"tracing a chain of {work}", detail, recording / plain, "x", 1.25)
    plain, recording, saving = _traced(_submit_chain, LONG_RUN, 3)
    detail = f"{recording + saving:.1f} µs, {plain:.1f} µs untraced"
    work = f"tracing {LONG_RUN:,} `submit` calls, saving included"
    yield Figure(work, detail, (recording + saving) / plain, "x", 1.25)


def _traced(chain: Callable[[int], Any], count: int, rounds: int) -> list[float]:
    """Median microseconds an instruction: untraced, while recording, and to write the file."""
    samples = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        for _ in range(rounds):
            start = time.perf_counter()
            chain(count)
            plain = time.perf_counter() - start
            path.unlink(missing_ok=True)
            start = time.perf_counter()
            with af.trace_to(path):
                chain(count)
                recorded = time.perf_counter()
            samples.append((plain, recorded - start, time.perf_counter() - recorded))
        assert len(json.loads(path.read_bytes())["traceEvents"]) > OPS
    return [statistics.median(column) * 1e6 / count for column in zip(*samples, strict=True)]


def _increment(value: int) -> int:
    return value + 1


def _submit_chain(count: int) -> None:
    last = af.submit(_increment, 0)
    for _ in range(count - 1):
        last = af.submit(_increment, last)
    assert last.result() == count


@contextlib.contextmanager
def _backlog() -> Iterator[None]:
    af.configure(high_water=2 * PENDING)
    release = threading.Event()
    last = af.submit(release.wait, stream=af.Stream(), name="blocker")
    for _ in range(PENDING):
        last = af.submit(_increment, last)
    try:
        yield
    finally:
        release.set()


@contextlib.contextmanager
def _top() -> Iterator[subprocess.Popen[bytes]]:
    """Runs it on a terminal, from its first picture on."""
    screen, terminal = pty.openpty()
    command = [*COMMAND, "top", "--pid", str(os.getpid())]
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, env=env) as top:
        os.close(terminal)
        os.read(screen, 1)
        with subprocess.Popen(["cat"], stdin=screen, stdout=subprocess.DEVNULL) as reader:
            try:
                yield top
                assert top.poll() is None
            finally:
                reader.kill()
                top.kill()
    os.close(screen)


BENCHMARKS = [inspect_threads, watched_by_top, tracing]
