"""A ResNet-50 training step: on two ranks against torch's DDP, and alone against plain torch."""

import asyncio
import contextlib
import os
import resource
import sys
from collections.abc import Callable, Iterator
from typing import Any

import ranks
from harness import JOBS, ROUNDS, Figure, medians, speed_up

BATCHES = [int(each) for each in os.environ.get("AIOFLOW_BENCH_BATCHES", "1 2 4 8 16").split()]
TARGETS = {"cpu": {1: 1.1}, "cuda": {1: 1.7, 16: 1.15}}  # no slower at the other sizes
PEER, UNTUNED = "torch DDP", "with its defaults"


def data_parallel() -> Iterator[Figure]:
    """Sharing a process, torch's class also gains from our setting of malloc. Apart it does not."""
    yield from ranks.on_ranks(_speeds, "cpu")
    seconds, work = ranks.apart(_alone, "aioflow", PEER), "ResNet-50 step on two ranks, batch 1"
    yield speed_up(f"{work}, apart", seconds, TARGETS["cpu"][1], unit="ms")


def data_parallel_memory(kind: str = "cpu") -> Iterator[Figure]:
    peaks = [ranks.on_ranks(_peaks, kind, name) for name in ("aioflow", PEER, UNTUNED)]
    for batch, own, peer, untuned in zip(BATCHES, *peaks, strict=True):
        detail = f"aioflow {own >> 20} MiB, {PEER} {peer >> 20}, {UNTUNED} {untuned >> 20}"
        yield Figure(f"ResNet-50 peak memory of a rank, batch {batch}", detail, own / peer, "x", 1)


def awaited_step(kind: str = "cpu") -> Iterator[Figure]:
    import aioflow.torch

    ours, theirs = (_trainer(ranks.own_device(kind), lambda module: module) for _ in range(2))

    async def awaited(step: Callable[[], Any]) -> Any:
        return await aioflow.torch.submit(step, stream=stream)

    stream = aioflow.Stream(ranks.own_device(kind))
    with asyncio.Runner() as runner:
        for batch in (1, 4):
            contenders = {
                "aioflow": lambda batch=batch: runner.run(awaited(ours(batch))),
                "plain torch": lambda batch=batch: theirs(batch)(),
            }
            seconds = medians(contenders, tolerance=_tolerance(kind), settle=0.05)
            yield speed_up(
                f"ResNet-50 step in one process, batch {batch}", seconds, 0.98, unit="ms"
            )


def gpu_data_parallel() -> Iterator[Figure]:
    ranks.require_gpus(ranks.RANKS)
    yield from ranks.on_ranks(_speeds, "cuda")
    yield from data_parallel_memory("cuda")


def gpu_awaited_step() -> Iterator[Figure]:
    ranks.require_gpus(1)
    yield from awaited_step("cuda")


def _speeds(kind: str) -> Iterator[Figure]:
    with ranks.torch_world(kind):
        steps = {
            name: _trainer(ranks.own_device(kind), _wrapper(name)) for name in ("aioflow", PEER)
        }
        for batch in BATCHES:
            contenders = {name: step(batch) for name, step in steps.items()}
            rounds = ROUNDS if batch <= 4 or kind == "cuda" else min(ROUNDS, 7)
            seconds = medians(
                contenders, rounds=rounds, tolerance=_tolerance(kind), before=ranks.line_up
            )
            work = f"ResNet-50 step on two ranks, batch {batch}"
            yield speed_up(work, seconds, TARGETS[kind].get(batch, 1), unit="ms")


def _alone(name: str) -> Iterator[Any]:
    with ranks.torch_world("cpu"):
        yield from ranks.timed(_trainer("cpu", _wrapper(name))(1), 9)


def _peaks(kind: str, name: str) -> Iterator[int]:
    """Each contender has processes of its own. The batches grow, so one peak follows another."""
    import torch

    with ranks.torch_world(kind) if name != "aioflow" else contextlib.nullcontext():
        step = _trainer(ranks.own_device(kind), _wrapper(name))
        for batch in BATCHES:
            for _ in range(3):
                step(batch)()
            if kind == "cuda":
                yield torch.cuda.max_memory_allocated()
            else:
                yield resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def _wrapper(name: str) -> Callable[[Any], Any]:
    if name == "aioflow":
        from aioflow.torch import DistributedDataParallel

        return DistributedDataParallel
    from torch.nn import parallel

    return lambda module: parallel.DistributedDataParallel(
        module, gradient_as_bucket_view=name == PEER
    )


def _trainer(device: str, wrap: Callable[[Any], Any]) -> Callable[[int], Callable[[], Any]]:
    """Gives the whole step for a batch size: forward, backward and SGD with momentum."""
    import torch

    sys.path.append(str(JOBS))
    from resnet import ResNet50

    torch.manual_seed(0)
    module = ResNet50().to(device)
    model = wrap(module)
    optimizer = torch.optim.SGD(module.parameters(), 1e-3, 0.9, fused=True)
    torch.manual_seed(int(os.environ.get("PMI_RANK", 0)))
    pictures = torch.randn(max(BATCHES), 3, 224, 224, device=device)
    labels = torch.randint(1000, (len(pictures),), device=device)

    def step(batch: int) -> list[float]:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(pictures[:batch]), labels[:batch])
        loss.backward()
        optimizer.step()
        return [loss.item(), *module.conv1.weight.grad[0, 0, 0].tolist()]

    return lambda batch: lambda: step(batch)


def _tolerance(kind: str) -> float:
    return 1e-5 if kind == "cpu" else 1e-2  # cuDNN's sums have no fixed order


BENCHMARKS = [data_parallel, data_parallel_memory, awaited_step]
GPU_BENCHMARKS = [gpu_data_parallel, gpu_awaited_step]
