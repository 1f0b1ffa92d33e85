"""Running a program, or a module's scenarios, on real ranks."""

import asyncio
import importlib
import inspect
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import aioflow as af
from tests.support import LIMIT, REAL_GPU, SIMULATOR_PATH, python_command

ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"


def on_ranks(count, source, *args, env=None, survivors=False, timeout=80):
    """With `survivors`, a rank's death does not make MPI end the others."""
    prelude = "import numpy as np\nrank = int(os.environ['PMI_RANK'])\n"
    command = python_command(prelude + textwrap.dedent(source), *args)
    if survivors:  # the launcher sees only a shell that exits
        shell = ["sh", "-c", 'trap "" USR1; "$@"; exit 1', "sh"]
        command = ["-disable-auto-cleanup", *shell, *command]
    command = [MPIEXEC, "-n", str(count), *command]
    paths = [str(ROOT), *[SIMULATOR_PATH] * (not REAL_GPU), *sys.path]
    with tempfile.TemporaryDirectory() as scratch:
        fixed = {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "",  # so that the ranks' lines are not torn
            "OMP_NUM_THREADS": "1",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
            "TMPDIR": scratch,
            "SIMULATED_GPUS": str(count),
            "AIOFLOW_COLLECTIVE_TIMEOUT": str(LIMIT),
        }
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


def play(count, *modules, device="cpu", env=None):
    """Run every public coroutine function of `modules` in one job, which saves starting many."""
    names = [module.__name__ for module in modules]
    source = f"from tests.dist.ranks import _play; _play({names!r}, {device!r})"
    output = assert_all_pass(count, source, env=env)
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
