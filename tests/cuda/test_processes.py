"""What takes a process of its own: faults, missing GPUs, exit and fork."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.cuda.kernels import WILD_WRITE
from tests.support import REAL_GPU, SIMULATOR_PATH, run_python

INHERITED_PATH = filter(None, [os.environ.get("PYTHONPATH")])
SIMULATED = {"PYTHONPATH": os.pathsep.join([SIMULATOR_PATH, *INHERITED_PATH])}
ON_A_GPU = {} if REAL_GPU else SIMULATED
NO_CUPY = 'sys.modules["cupy"] = None\n'
FAULT = f"""
import cupy
def fault(*_):
    if hasattr(cupy, "simulator"):
        cupy.simulator.fault()
    else:
        cupy.RawKernel({WILD_WRITE!r}, "wild_write")((1,), (1,), (8,))
"""


def run(source, prelude="", **env):
    return run_python(prelude + textwrap.dedent(source), env=ON_A_GPU | env)


@pytest.mark.skipif(REAL_GPU, reason="only the simulator can fault without a launch")
def test_a_fault_that_a_starting_stream_meets_first_is_a_fault():
    done = run(
        """
        stream = af.Stream("cuda")
        cupy.simulator.fault()
        try:
            cupy.cuda.runtime.deviceSynchronize()
        except cupy.cuda.runtime.CUDARuntimeError:
            af.submit(int, stream=stream).result()
        """,
        FAULT,
    )
    assert "DeviceError: cuda:0 has faulted" in done.stderr


@pytest.mark.parametrize("seed", [0, 1])
def test_a_late_fault_fails_every_waiter_and_spares_the_cpu(seed):
    done = run(
        """
        async def main():
            earlier, gate = af.ones(2, device="cuda"), threading.Event()
            await earlier.ready()
            stuck_behind_the_cpu = af.submit(len, earlier, reads=[af.submit(gate.wait)])
            tensor = af.ones(2, device="cuda")
            af.submit(fault, writes=[tensor])
            waiters = [tensor + 1, stuck_behind_the_cpu]
            errors = await asyncio.gather(*waiters, return_exceptions=True)
            later = [earlier, af.ones(1, device="cuda")]
            errors += await asyncio.gather(*later, return_exceptions=True)
            gate.set()
            assert [type(error) for error in errors] == [af.DeviceError] * 4, errors
            assert errors[0].__cause__.status == 700
            print(errors[0])
            print(await af.sum(af.ones(500_000)))
            await af.session().areset()

        asyncio.run(main())
        sys.exit(3)
        """,
        FAULT,
        SIMULATED_GPU_SEED=str(seed),
    )
    assert (done.returncode, done.stderr) == (3, "")
    assert "cuda:0 has faulted" in done.stdout and done.stdout.endswith("500000.0\n")
    assert "1 x 'fault' on 'cuda:0', issued at <string>:" in done.stdout


def test_blocking_mode_names_the_exact_instruction_and_exit_reports_it():
    done = run(
        """
        tensor = af.ones(2, device="cuda") + 1
        af.submit(fault, tensor)
        tensor * 2
        """,
        FAULT,
        AIOFLOW_BLOCKING="1",
    )
    assert done.returncode == 0
    assert done.stderr.count(" x '") == 1 and "1 x 'fault'" in done.stderr


def test_blocking_mode_checks_positions_that_are_on_the_gpu():
    done = run('af.ones(3, device="cuda")[af.asarray([3], device="cuda")]', AIOFLOW_BLOCKING="1")
    assert "IndexError: index: index 3 is out of bounds" in done.stderr


def test_nothing_calls_into_a_dead_context():
    done = run_python(
        "atexit.unregister(af.runtime.lifecycle.shutdown._last_phase)\n"
        + FAULT
        + """
atexit.register(lambda: print(cupy.simulator.counts.calls_after_fault - calls))
atexit.register(af.runtime.lifecycle.shutdown._last_phase)
stream, tensor = af.Stream("cuda"), af.asarray([1.0] * 100_000, device="cuda") + 1
af.synchronize()
try:
    af.submit(fault, tensor, stream=stream).result()
except af.DeviceError:
    calls = cupy.simulator.counts.calls_after_fault
tensor + 1
del stream, tensor
af.session().reset()
""",
        env=SIMULATED,
    )
    assert (done.stdout, done.stderr) == ("0\n", "")


def test_exit_finishes_gpu_work():
    done = run(
        """
        total = af.zeros(100_000, device="cuda")
        until_exit = lambda: [time.sleep(0.01) for _ in iter(af.is_shutting_down, True)]
        af.submit(until_exit, writes=[total])
        for _ in range(200):
            total += 1
        af.submit(lambda array: print(array[0]), total.to_device("cpu"))
        """
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "200.0\n", "")


def test_a_forked_child_is_told_that_cuda_stayed_behind():
    done = run(
        """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        on_gpu = af.ones(100_000, device="cuda")
        on_gpu @ on_gpu  # its thread now has a cuBLAS handle
        on_cpu = on_gpu.to_device("cpu")
        af.synchronize()
        if os.fork() == 0:
            for attempt in (on_gpu.numpy, lambda: af.ones(1, device="cuda")):
                try:
                    attempt()
                except af.AioflowError as error:
                    print(type(error).__name__, "spawn" in str(error))
            print(af.sum(on_cpu).item(), af.ones(1, device="auto").device)
            sys.exit()
        print(os.wait()[1], on_gpu.numpy()[0])
        """
    )
    assert done.stdout == "ForkError True\nDeviceUnavailable True\n100000.0 cpu\n0 1.0\n", (
        done.stderr
    )
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("prelude", "env", "device", "cause"),
    [
        (NO_CUPY, {}, "cuda", "CuPy is not installed; install aioflow with the `cuda12`"),
        ("", {"SIMULATED_DRIVER": "missing"}, "cuda", "no NVIDIA driver"),
        ("", {"SIMULATED_GPUS": "0"}, "cuda:0", "shows no GPU; check `nvidia-smi`"),
        ("", {}, "cuda:2", "no such index; use cuda:0 to cuda:1"),
    ],
)
def test_an_unusable_gpu_is_explained(prelude, env, device, cause):
    done = run_python(
        f'{prelude}print(af.ones(1, device="auto").device)\naf.Stream({device!r})',
        env=SIMULATED | env,
    )
    assert done.stdout == ("cuda:0\n" if device == "cuda:2" else "cpu\n")
    assert "DeviceUnavailable" in done.stderr and cause in done.stderr


def run_job(tmp_path, config, *options, **env):
    command = [sys.executable, "-m", "aioflow_cli", "run", config, "--json", *options]
    done = subprocess.run(
        command, env=os.environ | env, cwd=tmp_path, capture_output=True, text=True, timeout=80
    )
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_the_digits_job_trains_on_a_gpu(tmp_path, pytestconfig):
    config = pytestconfig.rootpath / "configs" / "digits.yaml"
    # The simulator runs a kernel's threads one by one, so the table is small.
    (tmp_path / "signs.csv").write_text("".join(f"{n},{n % 7},{n > 0}\n" for n in range(-25, 25)))
    settings = ["data=signs.csv", "hidden=8", "epochs=8", "lr=0.05"]
    report, log = run_job(tmp_path, config, *[f"--set=args.{s}" for s in settings], **ON_A_GPU)
    assert report["device"] == "cuda:0" and report["result"]["accuracy"] >= 0.9, log


def test_the_summary_says_why_auto_took_the_cpu(tmp_path):
    (tmp_path / "job.py").write_text("")
    (tmp_path / "job.yaml").write_text("entry: job.py\ndevice: auto\n")
    report, _ = run_job(tmp_path, "job.yaml", **SIMULATED, SIMULATED_GPUS="0")
    assert report["device"] == "cpu" and "shows no GPU" in report["device_fallback"]
