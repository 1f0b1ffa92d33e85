"""`af.data.Pipeline` against SPDL, on batch inference and on stages that do nothing."""

import asyncio
import io
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Figure, medians, speed_up
from loading import BATCH, FILES, SIDE, _jpegs

READS, DECODERS, WRITERS, PICTURES = 64, 2, 2, 1536
# What its manual offers for speed: a quicker hand-over to the loop, and no statistics.
TUNED = {"use_thread_output_queue": True, "task_hook_factory": lambda _: []}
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


def _ours(paths: list[str], decoders: int = DECODERS) -> float:
    import aioflow as af

    pictures = af.data.Pipeline(paths).map(read, concurrency=READS)
    batches = pictures.map(decode, concurrency=decoders).batch(BATCH)
    return sum(batches.map(model).map(write, concurrency=WRITERS))


def _drain(builder: Any, threads: int, **options: Any) -> float:
    pipeline = builder.add_sink(16).build(num_threads=threads, **options)
    with pipeline.auto_stop():
        return sum(pipeline)


def _spdl(paths: list[str], **options: Any) -> float:
    """In order of completion, its default and its faster way. Ours keeps the input's order."""
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(paths).pipe(read, concurrency=READS)
    builder = builder.pipe(decode, concurrency=DECODERS).aggregate(BATCH).pipe(np.stack)
    return _drain(builder.pipe(model).pipe(write, concurrency=WRITERS), DECODERS + 2, **options)


def _paths(folder: str, count: int) -> list[str]:
    return [f"{folder}/{number % FILES}.jpg" for number in range(count)]


def pipeline_inference() -> Iterator[Figure]:
    from threadpoolctl import threadpool_limits

    with _jpegs() as folder, threadpool_limits(1):  # the stages are the parallelism
        paths = _paths(folder, PICTURES)
        contenders = {
            "aioflow": partial(_ours, paths),
            "SPDL": partial(_spdl, paths),
            "SPDL tuned": partial(_spdl, paths, **TUNED),
        }
        seconds = medians(contenders, rounds=5, warmups=1, tolerance=1e-4)
    yield speed_up("batch inference, a picture", seconds, 1.1, per=PICTURES)


def pipeline_slowest_stage() -> Iterator[Figure]:
    """Which is decoding. If its threads take every core, the other stages' CPU time comes out of
    its own, so one thread is shown too."""
    from threadpoolctl import threadpool_limits

    def alone(threads: int) -> float:
        with ThreadPoolExecutor(threads) as pool:
            deque(pool.map(decode, files), maxlen=0)
        return expected

    with _jpegs() as folder, threadpool_limits(1):
        paths = _paths(folder, PICTURES)
        files = [Path(path).read_bytes() for path in paths]
        batches = (files[at : at + BATCH] for at in range(0, PICTURES, BATCH))
        expected = sum(model([*map(decode, batch)]).sum() for batch in batches)
        for threads in (1, DECODERS):
            contenders = {
                "aioflow": partial(_ours, paths, threads),
                "alone": partial(alone, threads),
            }
            seconds = medians(contenders, rounds=3, warmups=0, tolerance=1e-4)
            work = f"batch inference against decoding alone on {threads} thread(s), a picture"
            yield speed_up(work, seconds, 0.9, per=PICTURES)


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

    async def nothing(item: int) -> int:
        return item

    def ours(stage: Any) -> float:
        return sum(af.data.Pipeline(items).map(stage).map(stage).map(stage))

    def spdl(stage: Any, **options: Any) -> float:
        builder = PipelineBuilder().add_source(items)
        return _drain(builder.pipe(stage).pipe(stage).pipe(stage), 3, **options)

    items = range(3000)
    for kind, stage in {"plain": abs, "async": nothing}.items():
        contenders = {
            "aioflow": partial(ours, stage),
            "SPDL": partial(spdl, stage),
            "SPDL tuned": partial(spdl, stage, **TUNED),
        }
        seconds = medians(contenders, rounds=3, warmups=1)
        yield speed_up(f"three empty {kind} stages, an item", seconds, 2, per=len(items))


BENCHMARKS = [pipeline_inference, pipeline_slowest_stage, pipeline_memory, pipeline_overhead]

if __name__ == "__main__":
    _ours(_paths(sys.argv[1], int(sys.argv[2])))
    print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
