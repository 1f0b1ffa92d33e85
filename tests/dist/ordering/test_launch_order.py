"""NCCL launches need one order on all ranks: the simulator shows why, and ranks agree on one."""

import itertools
import random
from collections import deque

import pytest

from aioflow.dist.ordering.launch_order import LaunchOrder
from tests.dist.ranks import assert_all_pass
from tests.support import REAL_GPU

simulated = pytest.mark.skipif(REAL_GPU, reason="needs the simulator")


@pytest.mark.parametrize("seed", range(40))
def test_ranks_agree_whatever_the_groups_and_delays(seed):
    draw = random.Random(seed)
    members = {(0, n): draw.sample(range(4), draw.randint(2, 4)) for n in range(25)}
    ranks = [LaunchOrder() for _ in range(4)]
    launched = [[] for _ in ranks]
    unproposed = [(rank, ticket) for ticket, group in members.items() for rank in group]
    wires = {pair: deque() for pair in itertools.permutations(range(4), 2)}
    while unproposed or any(wires.values()):
        busy = [pair for pair, wire in wires.items() if wire]
        if unproposed and (not busy or draw.random() < 0.4):
            rank, ticket = unproposed.pop(draw.randrange(len(unproposed)))
            time = ranks[rank].propose(ticket, ticket, len(members[ticket]))
            for other in set(members[ticket]) - {rank}:
                wires[rank, other].append((ticket, rank, time))
        else:
            _, rank = pair = draw.choice(busy)
            ranks[rank].add_proposal(*wires[pair].popleft())
        launched[rank] += ranks[rank].due()
    assert sum(map(len, launched)) == sum(map(len, members.values()))
    # As NCCL would: a call runs only when it is first on all of its ranks.
    while any(launched):
        heads = [each[0] if each else None for each in launched]
        ticket = next(t for t in heads if t and all(heads[rank] == t for rank in members[t]))
        for rank in members[ticket]:
            del launched[rank][0]


@simulated
def test_the_simulator_says_when_launch_orders_differ():
    output = assert_all_pass(
        2,
        """
        import cupy
        from cupy.cuda import nccl
        from mpi4py import MPI
        ids = MPI.COMM_WORLD.bcast([nccl.get_unique_id() for _ in range(3)])
        one, *two = [nccl.NcclCommunicator(2, each, rank) for each in ids]
        nccl._PATIENCE = 0.2
        x = cupy.ones(8, "float32")
        def reduce(communicator, count):
            at = x.data.ptr
            communicator.allReduce(at, at, count, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
        def said(communicator):
            cupy.cuda.runtime.deviceSynchronize()
            try:
                communicator.check_async_error()
            except nccl.NcclError as error:
                print(error)
        reduce(two[rank], 8), reduce(two[1 - rank], 8)
        said(two[rank])
        nccl._PATIENCE = 30
        reduce(one, 4 + rank), reduce(one, 5 - rank)
        said(one)
        """,
    )
    assert output.count("launch orders differ") == 2 and "hangs: rank" in output


@simulated
def test_streams_and_refusals():
    assert_all_pass(
        2,
        """
        import cupy
        from cupy.cuda import nccl
        t, stream = af.ones(3, device=f"cuda:{rank}"), af.Stream(f"cuda:{rank}")
        with stream:
            handle = af.submit(lambda: cupy.cuda.get_current_stream().ptr).result()
            af.dist.all_reduce(t, overlap=False), af.dist.all_reduce(t).numpy()
        assert [each == handle for _, each in nccl.launches] == [True, False]

        def error_of(tensor):
            try:
                tensor.numpy()
            except Exception as error:
                return str(error)

        assert "on a GPU" in error_of(af.dist.all_reduce(t.to_device("cpu") if rank else t))
        assert "from one GPU" in error_of(af.dist.all_reduce(t.to_device("cuda:0")))
        nccl.available = rank == 0
        assert "need NCCL" in error_of(af.dist.all_reduce(t))
        nccl.available = True
        assert af.dist.all_reduce(t).numpy()[0] == 2
        """,
    )
