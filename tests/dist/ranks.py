"""Running a program, or a module's scenarios, on real ranks."""

import asyncio
import contextlib
import importlib
import inspect
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import aioflow as af
from tests.support import LIMIT, REAL_GPU, SIMULATOR_PATH, python_command

ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"


# Leaves a rank only what a Kubernetes operator would set.
_WITHOUT_MPI = """
os.environ.update(RANK=str(rank), WORLD_SIZE=os.environ["PMI_SIZE"], LOCAL_RANK=str(rank))
del os.environ["PMI_RANK"], os.environ["PMI_SIZE"]
sys.modules["mpi4py"] = None
"""


@contextlib.contextmanager
def _reserved_port():
    """Bound but not listening, so that only a server that asks for this very port gets it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield str(holder.getsockname()[1])


def on_ranks(count, source, *args, env=None, survivors=False, timeout=80, transport="mpi"):
    """With `survivors`, a rank's death does not make MPI end the others."""
    prelude = "import numpy as np\nrank = int(os.environ['PMI_RANK'])\n"
    prelude += _WITHOUT_MPI * (transport == "gloo")
    command = python_command(prelude + textwrap.dedent(source), *args)
    if survivors:  # the launcher sees only a shell that exits
        shell = ["sh", "-c", 'trap "" USR1; "$@"; exit 1', "sh"]
        command = ["-disable-auto-cleanup", *shell, *command]
    command = [MPIEXEC, "-n", str(count), *command]
    paths = [str(ROOT), *[SIMULATOR_PATH] * (not REAL_GPU), *sys.path]
    with tempfile.TemporaryDirectory() as scratch, _reserved_port() as port:
        fixed = {
            "PYTHONPATH": os.pathsep.join(paths),
            "OMP_NUM_THREADS": "1",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
            "TMPDIR": scratch,
            "SIMULATED_GPUS": str(count),
            "AIOFLOW_COLLECTIVE_TIMEOUT": str(LIMIT),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        if transport == "gloo":
            fixed |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        environment = os.environ | fixed | (env or {})
        with subprocess.Popen(command, env=environment, text=True, **pipes) as launcher:
            try:
                output = launcher.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                launcher.send_signal(signal.SIGTERM)
                raise AssertionError(f"the ranks hung:\n{launcher.communicate()[1]}") from None
    return subprocess.CompletedProcess(command, launcher.returncode, *output)


def assert_all_pass(count, source, *args, **options):
    done = on_ranks(count, source, *args, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def play(count, *modules, device="cpu", **options):
    """Run every public coroutine function of `modules` in one job, which saves starting many."""
    names = [module.__name__ for module in modules]
    source = f"from tests.dist.ranks import _play; _play({names!r}, {device!r})"
    output = assert_all_pass(count, source, **options)
    assert output.split() == list(_scenarios(modules)) != []


def _scenarios(modules):
    found = [each for module in modules for each in vars(module).items()]
    return {name: f for name, f in found if inspect.iscoroutinefunction(f) and name[0] != "_"}


def _play(names, device):
    af.configure(device=f"cuda:{af.dist.local_rank()}" if device == "cuda" else device)

    async def main():
        for name, scenario in _scenarios(map(importlib.import_module, names)).items():
            await scenario(af.dist.rank(), af.dist.world_size())
            await af.drain()
            await af.dist.barrier()
            if simulator := sys.modules.get("cupy.simulator"):
                assert not simulator.races, f"{name}: {simulator.races[0]}"
            if af.dist.rank() == 0:
                print(name)

    asyncio.run(main())
