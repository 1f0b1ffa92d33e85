"""The torch.distributed back end, on real ranks under each launcher."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.dist.ranks import on_ranks, play
from tests.torch import c10d_calls

LAUNCHERS = {
    "torchrun": [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ],
    "aioflow": ["-m", "aioflow_cli", "run", "--ranks", "2"],
}


@pytest.mark.parametrize(("count", "transport"), [(1, "mpi"), (3, "mpi"), (2, "gloo")])
def test_every_call(count, transport):
    play(count, c10d_calls, transport=transport)


def losses(launcher, backend, folder):
    script = Path(__file__).with_name("same_losses.py")
    folder.mkdir()
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *LAUNCHERS[launcher], script, backend, folder]
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.timeout(600)
def test_ddp_fsdp2_and_the_trainer_give_gloos_losses(tmp_path):
    expected = losses("torchrun", "gloo", tmp_path / "gloo")
    assert [len(each) for each in expected[0].values()] == [4, 4, 5]
    for launcher in LAUNCHERS:
        assert losses(launcher, "aioflow", tmp_path / launcher) == expected


@pytest.mark.parametrize("transport", ["mpi", "gloo"])
def test_a_rank_that_is_killed_fails_the_backward_pass_of_the_other(transport):
    source = """
        import torch, aioflow.torch
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # how MPICH tells survivors
        torch.distributed.init_process_group("aioflow")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        loss = model(torch.ones(1))
        torch.distributed.barrier()
        if rank:
            af.dist.recv(0).numpy()
            os.kill(os.getpid(), signal.SIGKILL)
        af.dist.send(1, 1)
        loss.backward()
    """
    errors = on_ranks(2, source, survivors=True, transport=transport).stderr
    assert "all_reduce failed: rank 1 was killed or crashed" in errors
    assert "<string>" in errors.partition("was issued at:\n")[2].splitlines()[0]
    assert "terminate called" not in errors


def test_a_recv_that_fails_is_named_by_its_tag():
    source = """
        import torch, aioflow.torch
        torch.distributed.init_process_group("aioflow")
        if rank == 0:
            try:
                torch.distributed.recv(torch.ones(1), 1, tag=7)
            except af.CollectiveError as error:
                print(error, file=sys.stderr)
    """
    errors = on_ranks(2, source).stderr
    assert "recv with tag 7" in errors
    assert "torch group" not in errors
