"""The checks of `aioflow doctor`. Each runs in a process of its own and prints one line of JSON."""

import importlib
import importlib.util
import json
import os
import sys
from typing import Any

from aioflow import devices
from aioflow._platform import core_status, usable_memory
from aioflow.monitor import nvml
from aioflow.monitor.protocol import Record
from aioflow.runtime import Stream, configure, session
from aioflow.tensor import creation, reductions


def _cpu() -> Record:
    _compute_on(devices.CPU)
    cores = session().options.cores
    cpu = _device("cpu", f"{cores} usable cores", usable_memory(), None)
    return {"devices": [cpu], "core": core_status()}


def _cuda() -> Record:
    found: Record = {
        "driver": nvml.driver_version(),
        "problem": devices.cuda_problem(),
        "devices": [],
    }
    gpus: list[Any] = devices.present()[1:]
    for gpu in gpus:
        try:
            about = gpu._describe()
            _compute_on(gpu)  # the first kernel is what needs the CUDA libraries
        except Exception as error:
            found["broken"] = f"{gpu} cannot compute: {type(error).__name__}: {error}"
        else:
            entry = _device(gpu.name, about["name"], about["total_bytes"], about["pci_bus_id"])
            found["devices"].append(entry)
    return found


def _mpi() -> Record:
    if importlib.util.find_spec("mpi4py") is None:
        return {"problem": "mpi4py is not installed; only jobs of several ranks need it"}
    os.environ["MPI4PY_RC_INITIALIZE"] = "false"  # the version can be asked without
    version = importlib.import_module("mpi4py.MPI").Get_library_version()
    return {"library": " ".join(version.strip("\0 \n").partition("\n")[0].split())}


def _compute_on(device: devices.Device) -> None:
    with Stream(device):
        numbers = creation.arange(4.0, device=device)[None]
        twos = creation.ones((4, 1), device=device) * 2
        total = reductions.sum(numbers @ twos).numpy()  # a product loads the BLAS library too
    if total != 12:
        raise ArithmeticError(f"twice the sum of 0 to 3 came out as {total}")


def _device(device: str, name: str, total: int, pci_bus_id: str | None) -> Record:
    return {"device": device, "name": name, "total": total, "pci_bus_id": pci_bus_id}


def _main(name: str) -> None:
    try:
        if name != "cpu":  # so that only one probe reports a bad option
            for variable in [each for each in os.environ if each.startswith("AIOFLOW_")]:
                del os.environ[variable]
        configure(inspect=False)
        result = {"cpu": _cpu, "cuda": _cuda, "mpi": _mpi}[name]()
    except Exception as error:
        result = {"broken": " ".join(f"{type(error).__name__}: {error}".split())}
    print(f"\n{json.dumps(result)}", flush=True)
    os._exit(0)  # so that nothing is printed after it, and no library's clean-up can hang


if __name__ == "__main__":
    _main(sys.argv[1])
