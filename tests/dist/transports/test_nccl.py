"""NCCL on the simulator: which stream it runs on, what is refused, and why launch order matters."""

import pytest

from tests.dist.ranks import assert_all_pass, on_ranks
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


@pytest.mark.parametrize("where", ["connecting", "launching"])
def test_a_rank_stuck_inside_nccl_fails_and_exits_without_aborting_under_the_call(where):
    done = on_ranks(
        2,
        """
        import cupy
        from cupy.cuda import nccl
        from aioflow.devices.cuda import nccl as ours
        ours._RETURN_TIMEOUT = 0.1
        mark = os.path.join(os.environ["TMPDIR"], "stuck")
        def lose_the_peer(*_):
            if rank == 1:
                while not os.path.exists(mark):
                    time.sleep(0.01)
                os._exit(0)
            open(mark, "w").close()
            threading.Event().wait()
        t = af.ones(3, device=f"cuda:{rank}")
        if sys.argv[1] == "connecting":
            nccl.NcclCommunicator._gather = lose_the_peer
        else:
            af.dist.all_reduce(t).numpy()
            nccl.before_launch = lose_the_peer
        try:
            af.dist.all_reduce(t).numpy()
        except af.CollectiveError:
            try:
                af.synchronize()
            except af.DeviceError as error:
                print(error)
            print("failed", cupy.simulator.races, flush=True)
        """,
        where,
        survivors=True,
    )
    assert "failed []" in done.stdout, done.stderr
    assert ("never returned" in done.stdout) == (where == "launching")
