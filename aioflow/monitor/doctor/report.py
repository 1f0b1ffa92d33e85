"""`aioflow doctor`: what is installed, and what can be used on this machine.

A broken driver or MPI library can hang or abort whatever loads it, so each is tried in a process of
its own, which runs `probes`.
"""

import contextlib
import importlib.metadata
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import IO

from aioflow.monitor.client import rpc
from aioflow.monitor.protocol import Record
from aioflow.monitor.socket_dir import socket_dir_path

_PROBES = ("cpu", "cuda", "mpi")
_PACKAGES = ("aioflow", "numpy", "uvloop", "nvidia-ml-py", "mpi4py", "torch")
_CUPY_BUILDS = ("cupy-cuda13x", "cupy-cuda12x", "cupy")


def examine(timeout: float) -> Record:
    """The report of `--json`. Only what is broken is a problem, not what is merely absent."""
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        probes = {name: stack.enter_context(_started(name)) for name in _PROBES}
        found = {name: _result(*probe, deadline) for name, probe in probes.items()}
    problems = [f"{name}: {each['broken']}" for name, each in found.items() if each.get("broken")]
    if problem := rpc.socket_dir_problem():
        problems.append(problem)
    cpu, cuda, mpi = found["cpu"], found["cuda"], found["mpi"]
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    versions["cupy"] = next(filter(None, map(_version, _CUPY_BUILDS)), None)
    versions["nvidia-driver"] = cuda.get("driver")
    return {
        "ok": not problems,
        "problems": problems,
        "platform": platform.platform(),
        "versions": versions,
        "core": cpu.get("core"),
        "devices": cpu.get("devices", []) + cuda.get("devices", []),
        "cuda_problem": cuda.get("broken") or cuda.get("problem"),
        "mpi": {
            "library": mpi.get("library"),
            "mpiexec": _mpiexec(),
            "problem": mpi.get("broken") or mpi.get("problem"),
        },
        "runtime_dir": socket_dir_path(),
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _mpiexec() -> str | None:
    """The MPI wheels put it beside Python, in a folder that need not be on the PATH."""
    return shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")


@contextlib.contextmanager
def _started(name: str) -> Iterator[tuple["subprocess.Popen[bytes]", IO[bytes]]]:
    # A file, not a pipe: a daemon that the library starts could keep a pipe open.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "aioflow.monitor.doctor.probes", name],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            yield process, output
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):  # stuck inside the driver
                    process.wait(1)


def _result(process: "subprocess.Popen[bytes]", output: IO[bytes], deadline: float) -> Record:
    try:
        code = process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return {"broken": "trying it did not end in time"}
    output.seek(0)
    last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    if code == 0:
        with contextlib.suppress(ValueError):
            return dict(json.loads(last_line))
    ending = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    return {"broken": f"trying it ended the process ({ending}) {last_line}".strip()}
