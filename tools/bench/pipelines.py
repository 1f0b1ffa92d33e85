"""`af.data.Pipeline` against SPDL, on batch inference and on stages that do nothing."""

import asyncio
import io
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import Figure, medians, speed_up
from loading import BATCH, FILES, SIDE, _jpegs

READS, DECODERS, WRITERS, PICTURES = 64, 2, 2, 768
WEIGHTS = np.random.default_rng(0).random((3 * SIDE, 64), np.float32)


async def read(path: str) -> bytes:
    await asyncio.sleep(0.03)
    return Path(path).read_bytes()


def decode(data: bytes) -> np.ndarray:
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(data)).resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def model(batch: Any) -> np.ndarray:
    rows = np.asarray(batch).reshape(-1, 3 * SIDE).astype(np.float32)
    return (rows @ WEIGHTS).reshape(BATCH, -1).mean(1)


async def write(scores: np.ndarray) -> float:
    return await asyncio.sleep(0.02, float(scores.sum()))


def _ours(paths: list[str]) -> float:
    import aioflow as af

    pictures = af.data.Pipeline(paths).map(read, concurrency=READS)
    batches = pictures.map(decode, concurrency=DECODERS).batch(BATCH)
    return sum(batches.map(model).map(write, concurrency=WRITERS))


def _drain(builder: Any, threads: int) -> float:
    pipeline = builder.add_sink(16).build(num_threads=threads)
    with pipeline.auto_stop():
        return sum(pipeline)


def _spdl(paths: list[str]) -> float:
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(paths).pipe(read, concurrency=READS)
    builder = builder.pipe(decode, concurrency=DECODERS).aggregate(BATCH).pipe(np.stack)
    return _drain(builder.pipe(model).pipe(write, concurrency=WRITERS), DECODERS + 2)


def _paths(folder: str, count: int) -> list[str]:
    return [f"{folder}/{number % FILES}.jpg" for number in range(count)]


def pipeline_inference() -> Iterator[Figure]:
    """Decoding is the slowest stage. BLAS has one thread in both, as SPDL's stages expect."""
    from concurrent.futures import ThreadPoolExecutor

    from threadpoolctl import threadpool_limits

    with _jpegs() as folder, threadpool_limits(1), ThreadPoolExecutor(DECODERS) as pool:
        paths = _paths(folder, PICTURES)
        contenders = {"aioflow": lambda: _ours(paths), "SPDL": lambda: _spdl(paths)}
        seconds = medians(contenders, rounds=3, warmups=1, tolerance=1e-4)
        yield speed_up("batch inference", seconds, 1.1, unit="ms")
        files = [Path(path).read_bytes() for path in paths]
        began = time.perf_counter()
        sum(1 for _ in pool.map(decode, files))
        alone = {"aioflow": seconds["aioflow"], "decoding alone": time.perf_counter() - began}
        yield speed_up("batch inference, against its slowest stage", alone, 0.9, unit="ms")


def pipeline_memory() -> Iterator[Figure]:
    with _jpegs() as folder:
        small, large = (
            int(subprocess.check_output([sys.executable, __file__, folder, str(count)]))
            for count in (PICTURES, 10 * PICTURES)
        )
    detail = f"{small / 1e3:.0f} MB, then {large / 1e3:.0f} MB"
    yield Figure("peak memory with ten times the input", detail, large / small, "x", 1.1)


def pipeline_overhead() -> Iterator[Figure]:
    from spdl.pipeline import PipelineBuilder

    import aioflow as af

    items = range(3000)
    contenders = {
        "aioflow": lambda: sum(af.data.Pipeline(items).map(abs).map(abs).map(abs)),
        "SPDL": lambda: _drain(
            PipelineBuilder().add_source(items).pipe(abs).pipe(abs).pipe(abs), 3
        ),
    }
    seconds = medians(contenders, rounds=3, warmups=1)
    yield speed_up("an empty pipeline of three stages", seconds, 2, per=len(items))


BENCHMARKS = [pipeline_inference, pipeline_memory, pipeline_overhead]

if __name__ == "__main__":
    _ours(_paths(sys.argv[1], int(sys.argv[2])))
    print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
