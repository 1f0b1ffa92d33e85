import json
import platform

import pytest

from tests.support import REAL_GPU, SIMULATOR_PATH


@pytest.fixture
def doctor(cli, tmp_path):
    """Runs it with stand-ins for the modules `cupy` and `mpi4py.MPI`, given their source."""

    def run(*arguments, cupy, mpi, env=None):
        (tmp_path / "fakes/mpi4py").mkdir(parents=True)
        for name, source in {"cupy": cupy, "mpi4py/__init__": "", "mpi4py/MPI": mpi}.items():
            (tmp_path / f"fakes/{name}.py").write_text(source)
        return cli("doctor", *arguments, env={"PYTHONPATH": str(tmp_path / "fakes"), **(env or {})})

    return run


NO_CUPY = "raise ModuleNotFoundError(name='cupy')"
MPICH = r"Get_library_version = lambda: 'MPICH Version:\t5.0.2\nMPICH Release date: then\0'"


def test_a_machine_with_only_a_cpu_and_no_compiled_core_is_healthy(doctor):
    finished = doctor(cupy=NO_CUPY, mpi=MPICH, env={"AIOFLOW_PURE": "1"})
    assert (finished.code, finished.err) == (0, "")
    for text in (platform.python_version(), "usable cores", "CuPy is not installed", "No problems"):
        assert text in finished.out
    assert "MPICH Version: 5.0.2 " in finished.out
    assert "interpreted: AIOFLOW_PURE is set" in finished.out


@pytest.mark.skipif(REAL_GPU, reason="it expects the simulated GPUs")
def test_gpus_are_listed_once_they_have_computed(cli, fake_nvml):
    finished = cli("doctor", "--json", env=fake_nvml | {"PYTHONPATH": SIMULATOR_PATH})
    report = json.loads(finished.out)
    assert (finished.code, report["problems"], report["cuda_problem"]) == (0, [], None)
    assert [each["device"] for each in report["devices"]] == ["cpu", "cuda:0", "cuda:1"]
    assert report["versions"]["nvidia-driver"] == "555.42.06"


def test_libraries_that_abort_and_bad_options_are_reported(doctor):
    finished = doctor(
        "--json",
        cupy="import os; os._exit(7)",
        mpi="import os; print('no fabric', flush=True); os.kill(os.getpid(), 9)",
        env={"AIOFLOW_CORES": "many"},
    )
    report = json.loads(finished.out)
    assert (finished.code, report["ok"]) == (1, False)
    cpu, cuda, mpi = report["problems"]
    assert "AIOFLOW_CORES must be" in cpu and "exit code 7" in cuda and "no fabric" in mpi


def test_a_library_that_hangs_does_not_hang_it(doctor):
    hang = "import signal; signal.pause()"
    finished = doctor("--json", "--timeout", 1, cupy=hang, mpi=hang)
    assert finished.code == 1
    assert json.loads(finished.out)["mpi"]["problem"] == "trying it did not end in time"
