"""Scenarios for every rank: our DistributedDataParallel beside torch's, on the same modules."""

import copy
import dataclasses
import functools
import gc
import os
import tempfile
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aioflow as af
import aioflow.torch
from aioflow.torch import DistributedDataParallel


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 40, 3), nn.BatchNorm2d(40), nn.Flatten())
        self.stem.to(memory_format=torch.channels_last)
        self.heads = nn.ModuleList(nn.Linear(160, 30) for _ in range(3))
        self.frozen = nn.Parameter(torch.randn(30), requires_grad=False)

    def forward(self, x, heads=(0, 1, 2)):
        hidden = self.stem(x)
        return {"out": sum(self.heads[each](hidden) for each in heads) * self.frozen}


@functools.cache
def join_gloo(rank, ranks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{tempfile.gettempdir()}/gloo"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)


def both(rank, ranks, dtype=torch.float32, unused=False):
    """Ranks start from different weights. Small buckets make several of them."""
    join_gloo(rank, ranks)
    torch.manual_seed(rank)
    module = Branches().to(dtype)
    module.stem[1].running_mean += rank
    theirs = nn.parallel.DistributedDataParallel(
        copy.deepcopy(module), find_unused_parameters=unused
    )
    return DistributedDataParallel(
        module, [rank], bucket_bytes=10_000, gradient_as_bucket_view=True
    ), theirs


def backward(model, x, **options):
    model(x, **options)["out"].float().square().mean().backward()


def assert_same(ours, theirs, **tolerance):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), **tolerance)
    found, expected = ({n: p.grad for n, p in m.named_parameters()} for m in (ours, theirs))
    torch.testing.assert_close(found, expected, **tolerance)


def batch(dtype=torch.float32):
    return torch.randn(4, 2, 4, 4, dtype=dtype)


async def training_follows_torchs(rank, ranks):
    models = both(rank, ranks)
    assert_same(*models, rtol=0, atol=0)
    optimizers = [torch.optim.SGD(model.parameters(), 0.01, 0.9) for model in models]
    for step in range(4):
        x = batch()
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            await aioflow.torch.submit(backward, model, x)
            optimizer.step()
        assert_same(*models)
    gradients = [p.grad for p in models[0].parameters() if p.requires_grad]
    assert 1 < len({each.untyped_storage().data_ptr() for each in gradients}) < len(gradients)
    assert gradients[0].is_contiguous(memory_format=torch.channels_last)


async def parameters_that_some_or_all_ranks_skip(rank, ranks):
    models = both(rank, ranks, unused=True)
    for heads in ([rank % 2], [2], [0, 1, 2] if rank else [1]):
        x = batch()
        for model in models:
            model.zero_grad()
            backward(model, x, heads=heads)
        assert_same(*models)
        if len(heads) == 1 and heads != [2] and rank:
            assert models[0].module.heads[2].weight.grad is None


async def accumulating_with_and_without_no_sync(rank, ranks):
    models = both(rank, ranks, unused=True)
    first, second, third = batch(), batch(), batch()
    for model in models:
        with model.no_sync():
            backward(model, first, heads=[0])
    assert_same(*models)
    own = models[0].module.heads[0].bias.grad[0].item()
    assert len(set((await af.dist.all_gather(own)).tolist())) == ranks
    for x in (second, third):
        for model in models:
            backward(model, x, heads=[1])
        assert_same(*models)


async def bfloat16_and_autocast(rank, ranks):
    for dtype in (torch.bfloat16, torch.float32):
        models, x = both(rank, ranks, dtype), batch(dtype)
        for model in models:
            with torch.autocast("cpu", torch.bfloat16):
                output = model(x)["out"]
            output.float().square().mean().backward()
        assert_same(*models, rtol=0.02, atol=0.002)  # gloo rounds after every addition
        assert models[0].module.heads[0].weight.grad.dtype == dtype


async def buckets_start_while_backward_runs(rank, ranks):
    """The first layer's backward waits until the last layer's gradient has been averaged."""
    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), bucket_bytes=4)
    seen = []

    def look(_):
        af.synchronize()
        seen.append(model.module[1].bias.grad.item())

    model.module[0].weight.register_hook(look)
    (model(torch.ones(2)) * rank).sum().backward()
    assert seen == [pytest.approx((ranks - 1) / 2)]


async def large_gradients_are_averaged_in_place_while_backward_runs(rank, ranks):
    layers = nn.Linear(2, 2), nn.Linear(2, 1024), nn.Linear(1024, 1024, bias=False)
    model, weight, seen = DistributedDataParallel(nn.Sequential(*layers)), layers[2].weight, []
    nn.init.zeros_(layers[1].weight), nn.init.ones_(layers[1].bias)

    def look(_):
        af.synchronize()
        seen.append(weight.grad[-1, -1].item())

    weight.register_hook(lambda gradient: seen.append(gradient.data_ptr()))
    layers[0].weight.register_hook(look)
    (model(torch.ones(1, 2)) * rank).sum().backward()
    assert seen == [weight.grad.data_ptr(), pytest.approx((ranks - 1) / 2)]
    freed = weakref.ref(weight.grad.untyped_storage())
    model.zero_grad()
    assert freed() is None


async def large_gradients_that_share_memory_or_are_missing(rank, ranks):
    class Offsets(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(1))
            self.large = nn.ParameterList(torch.zeros(1024, 1024) for _ in range(4))
            self.table = nn.Embedding(1024, 1024, sparse=True)

        def forward(self, x):
            total = self.scale * x + self.table(torch.tensor(0)).sum()
            for offset in self.large[: 2 if rank else 3]:
                total = total + offset.view(-1)  # each one's gradient is a view of `total`'s
            return total

    model, x = DistributedDataParallel(Offsets()), torch.ones(1 << 20)
    module, mean = model.module, (ranks + 1) / 2
    for passes in (1, 2):
        model(x).backward(x * (rank + 1))
        for offset, expected in zip(module.large[:3], [mean, mean, 1 / ranks], strict=True):
            torch.testing.assert_close(offset.grad.view(-1), x * expected * passes)
        assert module.large[3].grad is None
        assert module.scale.grad == module.table.weight.grad[0, 0] == passes * mean * len(x)


async def evaluating_needs_no_other_rank(rank, ranks):
    model = DistributedDataParallel(Branches())
    backward(model, batch())
    if rank == 0:
        with torch.no_grad():
            model.eval()(batch())
    backward(model.train(), batch())
    own = model.module.heads[0].bias.grad[0].item()
    assert (await af.dist.all_gather(own)).tolist() == [own] * ranks


async def checkpointing_and_a_rank_that_uses_no_parameter(rank, ranks):
    class Optional(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False) if rank else x * 2

    model = DistributedDataParallel(Optional(1, 1))
    model(torch.ones(1, requires_grad=True)).sum().backward()
    assert model.module.bias.grad.item() == pytest.approx((ranks - 1) / ranks)


async def outputs_in_a_dataclass(rank, ranks):
    """Rank 0 reaches no parameter, and the others reach theirs first in a nested pass."""
    Output = dataclasses.make_dataclass("Output", ["y"])

    class Optional(nn.Linear):
        def forward(self, x):
            return Output([checkpoint(super().forward, x, use_reentrant=True) if rank else x * 2])

    model = DistributedDataParallel(Optional(1, 1), find_unused_parameters=True)
    model(torch.ones(1, requires_grad=True)).y[0].sum().backward()
    assert model.module.bias.grad.item() == pytest.approx((ranks - 1) / ranks)


async def input_gradients_and_recomputing_need_no_other_rank(rank, ranks):
    model, x = DistributedDataParallel(nn.Linear(1, 1)), torch.ones(1, requires_grad=True)
    if rank == 0:
        torch.autograd.grad(model(x).sum(), x)
    output = model(x) if rank else checkpoint(model, x, use_reentrant=False)
    (output * rank).sum().backward()
    assert model.module.bias.grad.item() == pytest.approx((ranks - 1) / 2)


async def a_parameter_that_is_unfrozen_later(rank, ranks):
    module = nn.Linear(1, 1)
    module.weight.requires_grad_(False)
    model = DistributedDataParallel(module)
    (model(torch.ones(1)) * rank).sum().backward()
    module.requires_grad_(True).zero_grad()
    (model(torch.ones(1)) * rank).sum().backward()
    assert [p.grad.item() for p in module.parameters()] == [pytest.approx((ranks - 1) / 2)] * 2


async def a_failed_backward_fails_the_others_and_training_goes_on(rank, ranks):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), bucket_bytes=4)
    hook = model.module[0].weight.register_hook(lambda gradient: gradient * (1 / rank))
    expected = (af.CollectiveError, "rank 0, .*backward") if rank else (ZeroDivisionError, "zero")
    with pytest.raises(expected[0], match=expected[1]):
        model(torch.ones(2)).sum().backward()
    hook.remove()
    model.zero_grad()
    (model(torch.ones(2)) * rank).sum().backward()
    assert model.module[1].bias.grad.item() == pytest.approx((ranks - 1) / 2)


async def different_modules_are_named(rank, ranks):
    with pytest.raises(af.CollectiveMismatch, match=r"rank 0: weight \(1, 2\).*\n.*1: weight \(2,"):
        DistributedDataParallel(nn.Linear(2, 1 + rank))


async def a_group_and_a_dropped_wrapper(rank, ranks):
    if rank >= ranks - 2:
        module = nn.Linear(1, 1)
        model = DistributedDataParallel(module, group=af.dist.new_group([ranks - 1, ranks - 2]))
        (model(torch.ones(1)) * rank).sum().backward()
        assert module.bias.grad.item() == ranks - 1.5
        del model
        gc.collect()
        module.zero_grad()
        (module(torch.ones(1)) * rank).sum().backward()
        assert module.bias.grad.item() == rank
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
