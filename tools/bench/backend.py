"""The torch.distributed back end against gloo, on two ranks that have a group of each.

Sharing a process, gloo's steps also gain from the back end's setting of malloc. In the row that
says "apart" they do not, as in a script that names gloo.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import ranks
from harness import Figure, medians, speed_up

SIZES = {"1 MiB": (1 << 20, 50), "25 MiB": (25 << 20, 4)}  # bytes, and calls a turn
MLP = "a 13M-parameter MLP"


def backend_all_reduce() -> Iterator[Figure]:
    yield from ranks.on_ranks(_all_reduce)


def backend_ddp() -> Iterator[Figure]:
    yield from ranks.on_ranks(_ddp)
    seconds = ranks.apart(_mlp_alone, "aioflow", "gloo")
    yield speed_up(f"a step of torch's DDP on {MLP}, apart", seconds, 1.3, unit="ms")


def _groups() -> dict[str, Any]:
    import torch.distributed

    import aioflow.torch  # noqa: F401

    return {name: torch.distributed.new_group(backend=name) for name in ("aioflow", "gloo")}


def _all_reduce() -> Iterator[Figure]:
    import torch

    def turn(group: Any, t: Any, calls: int) -> Callable[[], float]:
        def run() -> float:
            t[-1] = 1 + group.rank()
            for _ in range(calls):
                torch.distributed.all_reduce(t, group=group)
            return float(t[-1])

        return run

    with ranks.torch_world("cpu"):
        groups = _groups()
        for size, (nbytes, calls) in SIZES.items():
            t = torch.zeros(nbytes // 4)
            contenders = {name: turn(group, t, calls) for name, group in groups.items()}
            seconds = medians(contenders, before=ranks.line_up)
            yield speed_up(f"`torch.distributed.all_reduce` of {size}", seconds, 2.5, per=calls)


def _models() -> dict[str, tuple[Any, tuple[int, ...], float]]:
    """Each with the shape of its input, and its target."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    hidden = [each for _ in range(3) for each in (nn.Linear(2048, 2048), nn.ReLU())]
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    return {
        MLP: (nn.Sequential(*hidden, nn.Linear(2048, 256)), (32, 2048), 1.3),
        "a small transformer": (nn.TransformerEncoder(layer, 4), (4, 64, 256), 1.0),
    }


def _mlp_alone(backend: str) -> Iterator[Any]:
    import torch

    module, shape, _ = _models()[MLP]
    with ranks.torch_world("cpu"):
        torch.manual_seed(torch.distributed.get_rank())
        yield from ranks.timed(_step(module, torch.randn(shape), _groups()[backend]), 25)


def _ddp() -> Iterator[Figure]:
    import torch

    models = _models()
    with ranks.torch_world("cpu"):
        groups = _groups()
        torch.manual_seed(torch.distributed.get_rank())
        for work, (module, shape, target) in models.items():
            x = torch.randn(shape)
            steps = {name: _step(copy.deepcopy(module), x, group) for name, group in groups.items()}
            seconds = medians(steps, tolerance=1e-5, before=ranks.line_up)
            yield speed_up(f"a step of torch's DDP on {work}", seconds, target, unit="ms")


def _step(module: Any, x: Any, group: Any) -> Callable[[], float]:
    import torch

    model = torch.nn.parallel.DistributedDataParallel(
        module, process_group=group, gradient_as_bucket_view=True
    )
    optimizer = torch.optim.SGD(module.parameters(), 1e-3, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step


BENCHMARKS = [backend_all_reduce, backend_ddp]
