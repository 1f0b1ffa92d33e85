"""How well heavy work uses the cores, and what it leaves for the caller."""

import asyncio
import hashlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from harness import Figure, against, medians

import aioflow as af


def _expression(xp: Any, a: Any, b: Any, c: Any) -> Any:
    return xp.tanh(a * b + c) * a + (b - c) * (a + c) * 0.5


def large_expression() -> Iterator[Figure]:
    import torch

    host = np.random.default_rng(0).standard_normal((3, 8_000_000), np.float32)
    ours, theirs = [af.asarray(row) for row in host], [torch.from_numpy(row) for row in host]

    def pytorch() -> Any:
        with torch.inference_mode():
            return _expression(torch, *theirs).numpy()

    contenders = {
        "aioflow": lambda: _expression(af, *ours).numpy(),
        "NumPy": lambda: _expression(np, *host),
        "PyTorch": pytorch,
    }
    seconds = medians(contenders, tolerance=1e-4, settle=0.05)
    yield against("`tanh(a*b+c)*a+(b-c)*(a+c)*0.5`, 8M float32", seconds, 0.8, unit="ms")


def independent_work() -> Iterator[Figure]:
    def derive(salt: int) -> int:  # releases the GIL and touches almost no memory
        return hashlib.pbkdf2_hmac("sha256", b"bench", bytes([salt]), 40_000)[0]

    cores = af.session().options.cores
    salts = range(8 * cores)
    with ThreadPoolExecutor(cores) as pool:  # shows what the machine itself allows
        seconds = medians(
            {
                "aioflow": lambda: [
                    each.result() for each in [af.submit(derive, s) for s in salts]
                ],
                "ThreadPoolExecutor": lambda: list(pool.map(derive, salts)),
                "one by one": lambda: [derive(salt) for salt in salts],
            }
        )
    detail = ", ".join(f"{name} {value * 1e3:.0f} ms" for name, value in seconds.items())
    speedup = seconds["one by one"] / seconds["aioflow"]
    work = f"independent GIL-free instructions, {cores} cores"
    yield Figure(work, detail, speedup, "x", 0.9 * cores, at_least=True)


def timer_lateness() -> Iterator[Figure]:
    host = np.random.default_rng(0).standard_normal((2000, 2000), np.float32)
    matrix = af.asarray(host)

    async def lateness() -> list[float]:
        late = []
        for _ in range(8):
            products = [matrix @ matrix for _ in range(4)]
            work = asyncio.gather(*[product.ready() for product in products])
            while not work.done():
                due = time.perf_counter() + 0.001
                await asyncio.sleep(0.001)
                late.append(time.perf_counter() - due)
        np.testing.assert_allclose(await products[-1], host @ host, atol=1e-2)
        return late

    late = np.array(asyncio.run(lateness())) * 1e3
    detail = f"median {np.median(late):.2f} ms over {len(late):,} timers"
    yield Figure(
        "p99 lateness of a 1 ms timer during matmuls", detail, np.percentile(late, 99), " ms", 2
    )


BENCHMARKS = [large_expression, independent_work, timer_lateness]
