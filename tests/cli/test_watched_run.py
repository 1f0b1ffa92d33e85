"""What `aioflow run` adds for monitoring: the job's name, `--trace` and the GPU peak."""

import json
import signal

import pytest

from tests.monitor.jobs import look
from tests.support import REAL_GPU, SIMULATOR_PATH

JOB = """
    import os, threading
    import aioflow as af

    def main(ending):
        os.chdir("project")
        af.submit(str, af.submit(int, name="first"), name="second").result()
        if ending == "failed":
            af.submit(lambda: 1 / 0, name="third").result()
        if ending == "interrupted":
            af.submit(stuck, name="third").result()

    def stuck():
        print("stuck", flush=True)
        threading.Event().wait()
"""


@pytest.mark.parametrize(
    ("ending", "third"), [("ok", []), ("failed", ["failed"]), ("interrupted", ["unfinished"])]
)
def test_a_trace_is_valid_however_the_job_ends(cli, runtime_dir, ending, third):
    config = cli.write_job(JOB, f"name: traced\nargs: {{ending: {ending}}}")
    env = {"AIOFLOW_SHUTDOWN_TIMEOUT": "0.1"}
    running = cli.start("run", config, "--json", "--trace", "trace.json", env=env)
    if ending == "interrupted":
        running.wait_for("stuck")
        assert [session["name"] for session in look("instructions")] == ["traced"]
        running.signal(signal.SIGINT)
    assert running.finish().json["status"] == ending
    events = json.loads((cli.folder / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert [span["args"]["status"] for span in spans] == ["ok", "ok", *third]
    assert spans[0]["args"]["issued_at"].endswith("job.py:7")
    assert [event["ph"] for event in events if event.get("cat") == "dependency"] == ["s", "f"]
    assert not list(runtime_dir.iterdir())


def test_a_trace_that_cannot_be_written_stops_the_job_from_starting(cli):
    config = cli.write_job("def main(): print('started')")
    finished = cli("run", config, "--trace", "missing/trace.json")
    assert (finished.code, finished.out) == (2, "")
    assert "--trace: cannot write missing/trace.json: No such file" in finished.err


def test_the_gpu_peak_outlasts_a_reset(cli):
    source = """
        import aioflow as af

        def main():
            af.ones(8 << 20, dtype=af.uint8, device="cuda")
            af.session().reset()
    """
    env = {} if REAL_GPU else {"PYTHONPATH": SIMULATOR_PATH}
    assert "MiB host peak, 8 MiB GPU peak" in cli("run", cli.write_job(source), env=env).out
    assert cli.run_job("def main(): pass", env=env).json["peak_gpu_memory"] is None
