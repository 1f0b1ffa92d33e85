"""Shared by the tests of monitoring and of its commands."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

import aioflow as af
from tests.monitor.jobs import Job

__all__ = ["fake_nvml", "runtime_dir", "start_job"]


@pytest.fixture
def runtime_dir(monkeypatch):
    """A folder that holds the sockets of this test's processes alone."""
    af.session()  # so that the test runner's own is elsewhere
    with tempfile.TemporaryDirectory(prefix="af-") as parent:
        folder = Path(parent, "run")
        monkeypatch.setenv("AIOFLOW_RUNTIME_DIR", str(folder))
        yield folder


@pytest.fixture
def start_job(runtime_dir, tmp_path):
    with contextlib.ExitStack() as clean_up:

        def start(source, name="job.py", **env):
            job = Job(tmp_path / name, source, env)
            clean_up.enter_context(job.process)
            clean_up.callback(job.process.kill)
            return job

        yield start


@pytest.fixture(scope="session")
def fake_nvml(tmp_path_factory):
    """The environment in which nvidia-ml-py loads the fake library."""
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).parents[1] / "fakes" / "nvml.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
    paths = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join(paths)}
