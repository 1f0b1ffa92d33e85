"""MPICH's mpiexec: finding it, and running short tasks on a job's hosts through it."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from aioflow._platform import reaper
from aioflow.jobs import ports
from aioflow.jobs.config.errors import ConfigError, Location

__all__ = ["INSTALL", "command", "find", "free_port", "send_signal"]

INSTALL = "install aioflow with the `mpi` extra, or `pip install mpi4py mpich`"
_TASK_TIMEOUT = 30.0


def find(location: Location) -> str:
    beside_python = os.path.dirname(sys.executable)
    found = shutil.which("mpiexec", path=os.pathsep.join([beside_python, *os.get_exec_path()]))
    if found is None:
        raise ConfigError(location, f"ranks are started by mpiexec, and there is none; {INSTALL}")
    try:
        version = subprocess.run([found, "--version"], capture_output=True, check=False).stdout
    except OSError as error:
        raise ConfigError(location, f"cannot run {found}: {error.strerror}") from None
    if b"HYDRA" not in version:
        cause = f"{found} is not MPICH's; use it as `mpiexec -n N aioflow run ...`, or {INSTALL}"
        raise ConfigError(location, cause)
    return found


def command(mpiexec: str, ranks: int, hosts: Mapping[str, int]) -> list[str]:
    """What goes before a program, to run it once for each rank."""
    start = [mpiexec, "-disable-auto-cleanup", "-n", str(ranks)]
    if hosts:
        return [*start, "-hosts", ",".join(f"{name}:{count}" for name, count in hosts.items())]
    # With no hosts named, mpiexec would use a batch system's whole allocation.
    return [*start, "-launcher", "fork", "-hosts", "localhost", "-localhost", "localhost"]


def free_port(mpiexec: str, host: str, env: Mapping[str, str], port: int) -> int:
    """Like `ports.reserve` on `host`, though nothing holds the port afterwards."""
    _, output = _run_script(command(mpiexec, 1, {host: 1}), env, ports.__file__, str(port))
    match = re.search(rb"^(port|errno) (\d+)$", output, re.MULTILINE)
    if match is None:  # the host cannot be reached, which starting the ranks will report
        return port or ports.reserve(0)
    if match[1] == b"errno":
        raise OSError(int(match[2]), os.strerror(int(match[2])))
    return int(match[2])


def send_signal(
    launcher: Sequence[str], env: Mapping[str, str], number: int, pids: Sequence[int]
) -> bool:
    """Signal each rank on its own host, and say whether that worked.

    The mpiexec that runs them cannot: it dies of SIGUSR2 and SIGHUP, and uses SIGUSR1 itself.
    """
    arguments = reaper.SEND_SIGNAL, str(number), ",".join(map(str, pids))
    return _run_script(launcher, env, reaper.__file__, *arguments)[0]


def _run_script(
    launcher: Sequence[str], env: Mapping[str, str], *arguments: str
) -> tuple[bool, bytes]:
    """Whether it succeeded, and its output."""
    with subprocess.Popen(
        [*launcher, sys.executable, "-I", "-S", *arguments],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=_TASK_TIMEOUT)[0]
                return process.returncode == 0, output
            return False, b""
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # with any ssh that hangs
