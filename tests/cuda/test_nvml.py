"""The driver's own figures, through `aioflow inspect memory`."""

import json
import os
import subprocess
import sys

import aioflow as af
from tests.monitor.fixtures import fake_nvml  # noqa: F401


def test_inspect_memory_lists_the_gpu_that_holds_our_tensor(cupy, request):
    env = request.getfixturevalue("fake_nvml") if hasattr(cupy, "simulator") else {}
    kept = af.ones(1 << 20, dtype=af.float32)
    af.synchronize()
    command = [sys.executable, "-m", "aioflow_cli", "inspect", "memory", "--json"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    found = json.loads(done.stdout)
    assert found["gpu_problem"] is None, done.stderr
    address = cupy.cuda.runtime.deviceGetPCIBusId(0).lower()
    (gpu,) = [
        each for each in found["gpus"] if (each["pci_bus_id"] or "").lower().endswith(address)
    ]
    assert gpu["used"] is None or kept.nbytes <= gpu["used"] <= gpu["total"]
