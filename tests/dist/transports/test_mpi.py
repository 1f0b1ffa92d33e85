"""Starting MPI, and sharing it with the program's own mpi4py."""

import pytest

from tests.dist.ranks import assert_all_pass
from tests.support import run_python


@pytest.mark.parametrize("first", ["af.dist.rank()", "from mpi4py import MPI"])
def test_beside_mpi4py_children_and_blocking_mode(first):
    assert_all_pass(
        2,
        f"""
        import warnings
        {first}
        af.dist.rank()
        from mpi4py import MPI
        assert MPI.COMM_WORLD.allreduce(1) == 2
        totals = [af.dist.all_reduce(1, key=key) for key in (rank, 1 - rank)]
        assert [total.item() for total in totals] == [2, 2]
        warnings.simplefilter("ignore", DeprecationWarning)
        if not os.fork():
            try:
                af.dist.all_reduce(1).item()
            except af.ForkError:
                os._exit(af.dist.rank() - rank)
            os._exit(1)
        assert os.wait()[1] == 0
        af.dist.all_reduce(af.ones(9000))  # exit finishes it
        """,
        env={"AIOFLOW_BLOCKING": "1"},
    )


def test_without_an_mpi_world_missing_torch_names_the_extra():
    done = run_python(
        "sys.modules['torch'] = None; print(af.dist.rank()); af.dist.all_reduce(1).item()",
        env={"RANK": "1", "WORLD_SIZE": "2"},
    )
    assert (done.returncode, done.stdout) == (1, "1\n") and "the `torch` extra" in done.stderr


def test_missing_mpi_names_the_extra():
    done = run_python(
        "sys.modules['mpi4py'] = None; af.dist.all_reduce(1).item()",
        env={"PMI_RANK": "0", "PMI_SIZE": "2"},
    )
    assert done.returncode == 1 and "the `mpi` extra" in done.stderr
