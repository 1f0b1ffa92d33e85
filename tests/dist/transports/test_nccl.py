"""NCCL on the simulator: which stream it runs on, what is refused, and why launch order matters."""

import pytest

from tests.dist.ranks import assert_all_pass
from tests.support import REAL_GPU

pytestmark = pytest.mark.skipif(REAL_GPU, reason="needs the simulator")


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
