"""`aioflow trace`, against other processes."""

import contextlib
import json
import os
import signal

import pytest

from aioflow.monitor import protocol
from tests.monitor.jobs import IDLE, by_name, eventually
from tests.monitor.timeline import Timeline

pytestmark = pytest.mark.usefixtures("runtime_dir")

LONG = 3600
# It does some work once a recording has begun, and later says when none is left.
WORKER = """
    from aioflow.runtime import hooks
    af.submit(int, name="before").result()
    pause()
    af.submit(str, af.submit(int, name="first"), name="second").result()
    af.synchronize()
    pause()
    while hooks.tracer is not None:
        time.sleep(0.01)
    pause()
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def start_recording(cli, job, path):
    command = cli.start("trace", "--pid", job.pid, "--seconds", LONG, path)
    line = command.process.stderr.readline().decode()
    assert line == f"Recording job.py (pid {job.pid}) for {LONG} s.\n"
    return command


def test_it_records_for_the_time_given_and_the_job_goes_on(cli, start_job, path):
    job = start_job("""
        af.submit(hold, stream=af.Stream(name="disk"), name="stuck")
        held.acquire()
        pause()
        release.set()
    """)
    job.paused()
    path.write_text("an earlier and longer file" * 1000)
    finished = cli("trace", "--seconds", 0.05, path.name)
    assert (finished.code, finished.out) == (0, "")
    assert "Wrote trace.json: 1 span(s) in " in finished.err
    (span,) = Timeline(path).spans
    assert (span["name"], span["track"], span["pid"]) == ("stuck", "disk", job.pid)
    assert span["args"]["status"] == "unfinished" and span["dur"] >= 49_000
    job.finish()


def test_ctrl_c_ends_the_recording_and_keeps_it(cli, start_job, path):
    job = start_job(WORKER)
    job.paused()
    command = start_recording(cli, job, path)
    job.resume(), job.paused()
    command.signal(signal.SIGINT)
    assert command.finish().code == 130
    assert Timeline(path).arrows == [("first", "second")]
    assert "before" not in Timeline(path).named
    job.resume(), job.paused()
    job.finish()


def test_a_live_servers_spans_have_batch_sizes(cli, start_job, path):
    job = start_job("""
        @af.batched(max_size=3, max_wait=60)
        def classify(items):
            return items
        @af.streaming(max_size=4)
        async def generate(active):
            for request in active:
                request.finish()
        async def main():
            await asyncio.gather(*map(classify, range(3)))
            classify.configure(max_size=2)
            await asyncio.gather(*map(classify, range(2)))
            assert [each async for each in generate(0)] == []
        af.session()
        pause()
        asyncio.run(main())
        af.submit(int).result()
    """)
    job.paused()
    command = start_recording(cli, job, path)
    job.finish()
    assert command.finish().code == 0
    sizes = {(span["name"], span["args"].get("batch_size")) for span in Timeline(path).spans}
    assert sizes >= {("classify", 3), ("classify", 2), ("step of generate", 1), ("int", None)}


def test_a_client_that_vanishes_ends_the_recording(cli, start_job, path):
    job = start_job(WORKER)
    job.paused()
    start_recording(cli, job, path).signal(signal.SIGKILL)
    for _ in range(2):
        job.resume(), job.paused()
    eventually(lambda: "aioflow-trace" not in by_name(job.look("threads")["threads"]))
    job.finish()


def test_a_job_that_exits_sends_what_it_has_and_keeps_its_own_trace(cli, start_job, path):
    own = path.with_name("own.json")
    job = start_job(f"""
        with af.trace_to({str(own)!r}):
            af.submit(int, name="early").result()
            pause()
            af.submit(int, name="shared")
        af.submit(int, name="late")
    """)
    job.paused()
    command = start_recording(cli, job, path)
    job.finish()
    assert command.finish().code == 0
    assert list(Timeline(path).named) == ["shared", "late"]
    assert list(Timeline(own).named) == ["early", "shared"]


def test_only_the_latest_spans_are_kept(cli, start_job, path):
    job = start_job("""
        from aioflow.monitor.trace import recorder
        recorder.MAX_SPANS = 20
        af.session()
        pause()
        with af.Stream():
            for step in range(500):
                af.submit(int, name=str(step))
    """)
    job.paused()
    command = start_recording(cli, job, path)
    job.finish()
    assert "warning: only the latest spans were kept" in command.finish().err
    assert list(Timeline(path).named) == [str(step) for step in range(480, 500)]


def test_a_job_that_is_killed_leaves_an_earlier_file_alone(cli, start_job, path):
    job, new = start_job(IDLE), path.with_name("new.json")
    job.paused()
    path.write_text("earlier")
    commands = [start_recording(cli, job, each) for each in (path, new)]
    job.process.kill()
    for finished in [command.finish() for command in commands]:
        assert finished.code == 1 and "ended or hung up before it had sent" in finished.err
    assert path.read_text() == "earlier" and not new.exists()


def test_what_cannot_be_traced_gets_a_quick_error(cli, start_job, path):
    def refusal(*arguments, code=1, file=path):
        finished = cli("trace", "--seconds", LONG, *arguments, file)
        assert finished.code == code and "Traceback" not in finished.err and not path.exists()
        return finished.err

    assert "no aioflow session is running" in refusal()
    assert "has no aioflow session" in refusal("--pid", os.getpid())
    assert "must be from" in refusal("--seconds", "nan", code=2)
    job, stopped = start_job(IDLE), start_job(IDLE, "stopped.py")
    job.paused(), stopped.paused()
    stopped.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, stopped.pid, os.WSTOPPED)
    assert "give --pid: " in refusal(code=2)
    assert "the process is stopped" in refusal("--pid", stopped.pid)
    assert "cannot write missing/x: No such file" in refusal("--pid", job.pid, file="missing/x")
    with contextlib.ExitStack() as others:
        for _ in range(4):
            connection = others.enter_context(job.connect())
            connection.sendall(protocol.encode({"ask": "trace", "seconds": float(LONG)}))
            assert json.loads(connection.recv(1024))["recording"]
        assert "4 traces are being recorded" in refusal("--pid", job.pid)
    job.finish()
