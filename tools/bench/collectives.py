"""All-reduce on two ranks, against torch.distributed and bare mpi4py."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import ranks
from harness import Figure, against, describe, medians, speed_up

import aioflow as af

# Bytes, calls a turn, and how many times as fast as gloo.
SIZES = {"4 B": (4, 400, 4), "1 MiB": (1 << 20, 100, 3), "25 MiB": (25 << 20, 8, 3)}
LATE_SECONDS, OTHERS = 0.05, 8


def all_reduce() -> Iterator[Figure]:
    yield from ranks.on_ranks(_all_reduce, "cpu")


def gpu_all_reduce() -> Iterator[Figure]:
    ranks.require_gpus(ranks.RANKS)
    yield from ranks.on_ranks(_all_reduce, "cuda")


def late_input() -> Iterator[Figure]:
    yield from ranks.on_ranks(_late_input)


def _all_reduce(kind: str) -> Iterator[Figure]:
    with ranks.torch_world(kind), asyncio.Runner() as runner:
        for size, (nbytes, calls, target) in SIZES.items():
            contenders = _contenders(runner, ranks.own_device(kind), nbytes, calls)
            seconds = medians(contenders, before=ranks.line_up)
            bare, work = seconds.pop("mpi4py", None), f"awaited all-reduce of {size}"
            yield speed_up(work, seconds, target if kind == "cpu" else 1, per=calls)
            if bare is not None and size == "25 MiB":
                pair = {"aioflow": seconds["aioflow"], "mpi4py": bare}
                yield against("the same against bare MPI", pair, 1.25, per=calls, unit="ms")


def _contenders(runner: asyncio.Runner, device: str, nbytes: int, calls: int) -> dict[str, Any]:
    """All work in place. Each call doubles the values, which each turn therefore sets anew."""
    import torch
    from mpi4py import MPI

    host = np.zeros(nbytes // 4, np.float32)
    ours, theirs = af.asarray(host, device=device), torch.tensor(host, device=device)
    start = 2.0**-100 * (1 + af.dist.rank())
    world = ranks.mpi_world()

    async def awaited() -> float:
        for call in range(calls):
            if call % 200 == 0:
                ours[-1] = start
            await af.dist.all_reduce(ours, out=ours).ready()
        return float(await ours[-1])

    def blocking(array: Any, reduce: Any) -> float:
        for call in range(calls):
            if call % 200 == 0:
                array[-1] = start
            reduce(array)
        return float(array[-1])

    def through_torch(tensor: Any) -> None:
        torch.distributed.all_reduce(tensor)
        if tensor.is_cuda:
            torch.cuda.synchronize()

    contenders = {
        "aioflow": lambda: runner.run(awaited()),
        "gloo" if device == "cpu" else "torch NCCL": lambda: blocking(theirs, through_torch),
    }
    if device == "cpu":
        contenders["mpi4py"] = lambda: blocking(host, lambda a: world.Allreduce(MPI.IN_PLACE, a))
    return contenders


def _late_input() -> Iterator[Figure]:
    """One input is late on one rank. How long do the collectives issued after it take?"""
    late, others = af.ones(1 << 18, dtype=af.float32), af.ones(1 << 18, dtype=af.float32)
    slow = af.Stream(name="slow")

    def wait_for_the_others(keyed: bool) -> float:
        if af.dist.rank() == 1:
            af.submit(time.sleep, LATE_SECONDS, writes=[late], stream=slow)
        af.dist.all_reduce(late, key="late" if keyed else None)
        totals = [af.dist.all_reduce(others, key=n if keyed else None) for n in range(OTHERS)]
        return sum(total[0].item() for total in totals)

    def settle() -> None:
        af.synchronize()
        ranks.line_up()

    contenders = {
        "with keys": lambda: wait_for_the_others(True),
        "in the one order": lambda: wait_for_the_others(False),
    }
    seconds = medians(contenders, before=settle)
    work = f"{OTHERS} all-reduces of 1 MiB behind one that is {LATE_SECONDS * 1e3:.0f} ms late"
    ratio = seconds["in the one order"] / seconds["with keys"]
    yield Figure(work, describe(seconds, unit="ms"), ratio, "x", 1, at_least=True)


BENCHMARKS = [all_reduce, late_input]
GPU_BENCHMARKS = [gpu_all_reduce]
