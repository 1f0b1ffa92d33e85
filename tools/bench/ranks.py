"""Running a benchmark on two ranks, with aioflow and torch.distributed in the same processes."""

import contextlib
import functools
import importlib
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from harness import NotRun, medians

import aioflow as af

RANKS = 2


def on_ranks(generate: Callable[..., Iterator[Any]], *args: str) -> list[Any]:
    """What `generate(*args)` yields on rank 0. Each rank has its share of the cores."""
    mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"
    share = str(max(af.session().options.cores // RANKS, 1))
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, generate.__module__, generate.__name__, *args]
        env = {"OMP_NUM_THREADS": share, "AIOFLOW_CORES": share, "AIOFLOW_BENCH_SCRATCH": scratch}
        subprocess.run([mpiexec, "-n", str(RANKS), *command], env=os.environ | env, check=True)
        return pickle.loads(Path(scratch, "yielded").read_bytes())


def apart(generate: Callable[[str], Iterator[Any]], *names: str) -> dict[str, float]:
    """Median seconds of contenders that take turns in jobs of their own, and so share no heap.

    `generate(name)` yields from `timed`.
    """
    runs = [(name, *on_ranks(generate, name)) for name in (*names, *reversed(names))]
    np.testing.assert_allclose([result for *_, result in runs], [runs[0][2]] * len(runs), rtol=1e-4)
    return {name: statistics.median(run[1] for run in runs if run[0] == name) for name in names}


def timed(step: Callable[[], Any], rounds: int) -> Iterator[Any]:
    """The median seconds of `step`, and then a result of it."""
    yield from medians({"": step}, rounds=rounds, warmups=3, before=line_up).values()
    yield step()


def require_gpus(count: int) -> None:
    if not find_spec("torch") or importlib.import_module("torch").cuda.device_count() < count:
        raise NotRun(f"needs {count} GPU{'s' * (count > 1)} and a CUDA build of torch")


def own_device(kind: str) -> str:
    return f"cuda:{os.environ.get('MPI_LOCALRANKID', 0)}" if kind == "cuda" else kind


@contextlib.contextmanager
def torch_world(kind: str) -> Iterator[None]:
    import torch.distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if kind == "cuda":
        torch.cuda.set_device(own_device(kind))
    store = f"file://{os.environ['AIOFLOW_BENCH_SCRATCH']}/store"
    backend, rank = "nccl" if kind == "cuda" else "gloo", int(os.environ["PMI_RANK"])
    torch.distributed.init_process_group(backend, store, rank=rank, world_size=RANKS)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@functools.cache
def mpi_world() -> Any:
    af.dist.barrier().result()
    return importlib.import_module("mpi4py.MPI").COMM_WORLD.Dup()


def line_up() -> None:
    """Before each timed turn, so that none pays for the other rank's lateness."""
    mpi_world().Barrier()


if __name__ == "__main__":
    module, name, *arguments = sys.argv[1:]
    yielded = list(getattr(importlib.import_module(module), name)(*arguments))
    if os.environ["PMI_RANK"] == "0":
        Path(os.environ["AIOFLOW_BENCH_SCRATCH"], "yielded").write_bytes(pickle.dumps(yielded))
