"""Whether time stays linear and memory flat as unawaited work grows. One process a sample."""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from harness import Figure

import aioflow as af

SMALL, LARGE = 100_000, 1_000_000


def backlog() -> Iterator[Figure]:
    for style in ("plain", "async"):
        samples: dict[int, list[list[float]]] = {SMALL: [], LARGE: []}
        for _ in range(3):
            for count, taken in samples.items():
                output = subprocess.check_output([sys.executable, __file__, style, str(count)])
                taken.append(json.loads(output))
        for column, (what, unit, target) in enumerate(
            [("time", "s", 11), ("peak memory", "MB", 1.2)]
        ):
            small, large = (
                statistics.median(s[column] for s in samples[n]) for n in (SMALL, LARGE)
            )
            work = f"1,000,000 unawaited against 100,000, {style} code: {what}"
            yield Figure(
                work, f"{large:.1f} {unit}, {small:.1f} {unit}", large / small, "x", target
            )


def _sample(style: str, count: int) -> list[float]:
    counter, ran = af.Resource("counter"), [0]

    def step() -> None:
        ran[0] += 1

    async def with_throttle() -> None:
        for _ in range(count):
            af.submit(step, writes=[counter])
            await af.throttle()

    start = time.perf_counter()
    if style == "async":
        asyncio.run(with_throttle())
    else:
        for _ in range(count):
            af.submit(step, writes=[counter])
    af.synchronize()
    assert ran[0] == count
    # Not getrusage, whose peak is inherited from the parent.
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return [time.perf_counter() - start, int(status["VmHWM"].split()[0]) * 1024 / 1e6]


BENCHMARKS = [backlog]

if __name__ == "__main__":
    print(json.dumps(_sample(sys.argv[1], int(sys.argv[2]))))
