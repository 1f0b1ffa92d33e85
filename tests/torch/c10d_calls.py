"""Scenarios for every rank: the calls of torch.distributed, on our back end."""

import copy
import inspect
import os
import warnings
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp, checkpoint
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.nn.parallel import DistributedDataParallel

import aioflow as af
import aioflow.torch


def same(found, expected):
    torch.testing.assert_close(found, expected)


def inputs(ranks, *shape, dtype=torch.float32):
    return torch.randint(4, (ranks, *shape), generator=torch.Generator().manual_seed(0)).to(dtype)


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


async def it_starts(rank, ranks):
    dist.init_process_group("aioflow")
    assert (dist.get_backend(), dist.get_rank(), dist.get_world_size()) == ("aioflow", rank, ranks)


async def reductions(rank, ranks):
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for length in (1, 3000):
            every = inputs(ranks, length, 2, dtype=dtype)
            cases = {ReduceOp.SUM: every.sum(0), ReduceOp.MIN: every.amin(0)}
            cases |= {ReduceOp.MAX: every.amax(0), ReduceOp.PRODUCT: every.double().prod(0)}
            if dtype.is_floating_point:
                cases[ReduceOp.AVG] = every.float().mean(0)
            for op, expected in cases.items():
                t = every[rank].clone().T
                dist.all_reduce(t, op)
                same(t, expected.T.to(dtype))
    bits, scaled = torch.tensor(1 << rank).view([1] * rank), torch.ones(2)
    dist.all_reduce(bits, ReduceOp.BOR)
    dist.all_reduce(scaled, dist._make_nccl_premul_sum(0.5))
    assert (bits.item(), scaled[0]) == (2**ranks - 1, ranks / 2)
    sparse = torch.eye(ranks)[rank].to_sparse()
    dist.all_reduce(sparse)
    same(sparse.to_dense(), torch.ones(ranks))


async def a_large_buffer_again_and_again(rank, ranks):
    t = torch.ones(3 << 20)[1:]
    for _ in range(3):
        dist.all_reduce(t)
    assert (t == ranks**3).all()
    t.untyped_storage().resize_(0)  # as FSDP does


async def every_collective(rank, ranks):
    last = ranks - 1
    for length in (1, 1500):
        every = inputs(ranks, ranks, length, dtype=torch.bfloat16)
        own, total = every[rank], every.sum(0)
        dist.broadcast(t := own.clone(), last)
        same(t, every[last])
        dist.reduce(t := own.clone(), last)
        same(t, total if rank == last else own)
        dist.all_gather(list(out := torch.empty_like(every)), own)
        same(out, every)
        dist.all_gather_single(out := own.new_empty(ranks * ranks, length), own)
        same(out, every.flatten(0, 1))
        dist.gather(own, list(out := torch.zeros_like(every)) if rank == last else None, last)
        assert rank != last or out.equal(every)
        dist.scatter(t := torch.empty_like(own), list(every) if rank == last else None, last)
        same(t, own)
        dist.reduce_scatter(t := torch.empty_like(own[0]), list(own))
        same(t, total[rank])
        dist.reduce_scatter_single(t := own.new_empty(length, 2)[:, 0], own)
        same(t, total[rank])
        dist.all_to_all(list(t := torch.empty_like(own)), list(own))
        same(t, every[:, rank])
        dist.all_to_all_single(t := torch.empty_like(own), own)
        same(t, every[:, rank])
        same(functional.all_reduce(own, "sum", dist.group.WORLD) + 0, total)


async def empty_tensors(rank, ranks):
    t = torch.empty(0, 3)
    dist.all_reduce(t), dist.broadcast(t, 0), dist.all_gather([t.clone() for _ in range(ranks)], t)
    dist.all_gather_single(t.clone(), t), dist.reduce_scatter_single(t.clone(), t)
    dist.all_to_all_single(t.clone(), t, [0] * ranks, [0] * ranks)
    dist.all_reduce(still_matched := torch.ones(1))
    assert still_matched == ranks


async def unequal_sizes(rank, ranks):
    parts = [torch.full((r * 900,), float(r)) for r in range(ranks)]
    dist.all_gather(out := [torch.empty_like(each) for each in parts], parts[rank])
    same(out, parts)
    dist.reduce_scatter(t := torch.empty_like(parts[rank]), parts)
    same(t, parts[rank] * ranks)
    out, sizes = torch.empty(rank * 900 * ranks), list(map(len, parts))
    dist.all_to_all_single(out, torch.cat(parts), [rank * 900] * ranks, sizes)
    assert (out == rank).all()


async def objects(rank, ranks):
    every = ["x" * 5000 * r for r in range(ranks)]
    dist.all_gather_object(found := [None] * ranks, every[rank])
    assert found == every
    dist.gather_object(every[rank], found := None if rank else [None] * ranks)
    assert rank or found == every
    dist.broadcast_object_list(found := [rank], ranks - 1)
    dist.scatter_object_list(own := [None], every)
    assert (found, own) == ([ranks - 1], [every[rank]])


async def messages(rank, ranks):
    if ranks == 1:
        return
    after, before = (rank + 1) % ranks, (rank - 1) % ranks
    out, own = torch.empty(3000, 2).T, torch.full((2, 3000), float(rank))
    moves = [dist.P2POp(dist.irecv, out, before), dist.P2POp(dist.isend, own, after)]
    for work in dist.batch_isend_irecv(moves):
        work.wait()
    assert (out == before).all()
    if rank:
        dist.send(torch.tensor(rank), 0, tag=7)
        dist.send_object_list([rank], 0)
    for source in () if rank else range(1, ranks):
        assert dist.recv(t := torch.tensor(0), tag=7) == t
        dist.recv_object_list(found := [None], source)
        assert found == [source]


async def subgroups(rank, ranks):
    members = sorted({0, ranks - 1})
    ends = dist.new_group(members)
    if rank in members:
        dist.broadcast(t := torch.tensor(rank), ranks - 1, ends)
        assert t == ranks - 1
        dist.destroy_process_group(ends)


async def async_calls_move_while_python_does_not_wait(rank, ranks):
    parts, t = [torch.zeros(9000) for _ in range(ranks)], torch.ones(9000)
    if rank:
        await af.dist.barrier()
    work = dist.all_gather(parts, t, async_op=True)
    future = work.get_future().then(lambda done: sum(done.value()))
    if not rank:
        assert ranks == 1 or not work.is_completed()
        await af.dist.barrier()
    same(future.wait(), t * ranks)
    dist.all_reduce(t, async_op=True)
    dist.barrier()
    assert (t == ranks).all()


async def ddp_with_a_hook_and_sparse_gradients(rank, ranks):
    torch.manual_seed(0)
    for sparse in (False, True):
        plain = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=sparse), torch.nn.Linear(4, 1))
        model = DistributedDataParallel(copy.deepcopy(plain))
        if not sparse:
            model.register_comm_hook(None, default_hooks.allreduce_hook)
        model(torch.tensor([rank])).mean().backward()
        plain(torch.arange(ranks)).mean().backward()
        same(model.module[0].weight.grad.to_dense(), plain[0].weight.grad.to_dense())


async def torchs_checkpoints(rank, ranks):
    folder = os.path.join(os.environ["TMPDIR"], "checkpoint")
    saved, loaded = {f"of {rank}": torch.tensor(rank)}, {f"of {ranks - 1}": torch.tensor(-1)}
    with warnings.catch_warnings(action="ignore"):
        checkpoint.async_save(saved, checkpoint_id=folder).result()
        checkpoint.load(loaded, checkpoint_id=folder)
    assert list(loaded.values()) == [ranks - 1]
    model = torch.nn.Linear(1, 1, bias=False)
    from_first = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if rank else {"weight": torch.ones(1, 1)}, options=from_first)
    assert model.weight == 1


async def a_group_keeps_no_tensor_alive(rank, ranks):
    dist.all_reduce(t := torch.ones(1))
    watched = weakref.ref(t)
    del t
    assert watched() is None


async def torchs_default_timeout_holds_unless_ours_is_set(rank, ranks):
    assert dist.new_group()._timeout is None
    with mock.patch.dict(os.environ):
        del os.environ["AIOFLOW_COLLECTIVE_TIMEOUT"]
        assert dist.new_group()._timeout == 1800


async def errors_name_each_ranks_own_line(rank, ranks):
    if ranks == 1:
        return
    t = torch.ones(ranks)
    line = next_line()
    usual, odd = lambda: dist.all_reduce(t), lambda: dist.reduce(t, 0)
    with pytest.raises(af.CollectiveMismatch, match=rf"rank 0: reduce\(sum, root=0\) .* {line}"):
        usual() if rank else odd()
    with pytest.raises(af.CollectiveMismatch, match="disagree on the lengths of scatter"):
        dist.scatter(torch.ones(1 + rank), None if rank else list(t.view(-1, 1)))
    with pytest.raises(af.CollectiveError if rank else ValueError, match="does not make an output"):
        dist.all_gather_single(torch.ones(ranks + (not rank)), torch.ones(1))
    model = DistributedDataParallel(torch.nn.Linear(ranks, 1))
    loss = model(t).sum()
    with pytest.raises(RuntimeError, match="different collectives") as caught:
        line = next_line()
        loss.backward() if rank else dist.barrier()
    assert str(caught.value).count(f"issued at {line}") == ranks


async def a_late_rank_is_named(rank, ranks):
    brief = dist.new_group(timeout=timedelta(seconds=0.05))
    if rank == 1:
        dist.barrier()
    if ranks > 1:
        with pytest.raises(af.CollectiveError, match=r"not arrive within 0\.05 s") as caught:
            dist.barrier(brief)
        assert "dist.barrier(brief)" in caught.value.__notes__[0]
    if rank != 1:
        dist.barrier()


async def it_starts_again(rank, ranks):
    dist.destroy_process_group()
    dist.init_process_group("aioflow")
    dist.all_reduce(t := torch.ones(1))
    assert t == ranks
