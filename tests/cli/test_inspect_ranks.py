"""`aioflow inspect ranks` on ranks that are stuck for good."""

import json
import os
import subprocess
import sys
import time

import pytest

from tests.dist.ranks import MPIEXEC

COMMAND = [sys.executable, "-m", "aioflow_cli", "inspect", "ranks"]
ONLY_GLOO = """\
import threading, torch, torch.distributed as dist, aioflow.torch
dist.init_process_group("gloo")
if dist.get_rank() == 1:
    threading.Event().wait()
dist.all_reduce(torch.ones(1), async_op=True).wait()
"""
AWAITING = """\
import asyncio, aioflow as af
async def main():
    if af.dist.rank() == 1:
        await af.dist.recv(0)
    await af.dist.all_reduce(1, key=3)
asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("source", "odd", "usual"),
    [
        (ONLY_GLOO, (None, None, 1), ("all_reduce", None, 2)),
        (AWAITING, ("recv", "rank 0", 0), ("all_reduce with key 3", "rank 1", 1)),
    ],
    ids=["gloo", "awaiting"],
)
def test_the_odd_rank_comes_first(source, odd, usual, tmp_path):
    """Under mpiexec, `init_process_group` itself issues one collective."""
    script = tmp_path / f"stuck_{os.getpid()}.py"
    script.write_text(source)
    expected = [([1], f"{script}:4", *odd), ([0, 2], f"{script}:5", *usual)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    launch = [MPIEXEC, "-n", "3", sys.executable, script]
    with subprocess.Popen(launch, env=env, stdin=subprocess.DEVNULL) as job:
        try:
            found, deadline = None, time.monotonic() + 50
            while found != expected and time.monotonic() < deadline and job.poll() is None:
                jobs = json.loads(subprocess.check_output([*COMMAND, "--json"]))["jobs"]
                groups = [g for each in jobs if each["name"] == script.name for g in each["groups"]]
                fields = "ranks", "line", "collective", "waiting_for", "issued"
                found = [tuple(map(group.get, fields)) for group in groups]
            assert found == expected
            screen = subprocess.check_output(COMMAND, text=True)
        finally:
            job.terminate()
    rows = screen.partition(f"{script.name}: 3 ranks\n")[2].splitlines()
    assert rows[1].startswith("1 ") and source.splitlines()[3].strip() in rows[1]
    assert rows[2].startswith("0, 2 ") and usual[0] in rows[2]
