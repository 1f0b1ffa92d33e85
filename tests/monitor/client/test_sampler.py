"""Rates between samples, and sessions that do not answer."""

import os
import signal

from aioflow.monitor.client.history import LENGTH, History
from aioflow.monitor.client.sampler import Sampler
from tests.monitor.jobs import by_name, eventually


def test_rates_count_what_happened_between_two_looks(start_job):
    job = start_job("""
        stream, idle = af.Stream(name="work"), af.Stream(name="idle")
        af.submit(int, stream=idle).result()
        af.submit(int, stream=stream).result()
        pause()
        for _ in range(50):
            af.submit(sum, range(100_000), stream=stream)
        af.synchronize()
        pause()
    """)
    job.paused()
    sampler, history = Sampler(["sessions", "threads", "streams", "memory"], limit=0), History()
    job.resume()
    job.paused()
    history.add(report := sampler.report())
    (session,) = report["sessions"]
    work, idle = session["streams"]
    assert (work["completed"], idle["per_second"]) == (51, 0)
    assert work["per_second"] == session["sessions"]["per_second"] > 0
    assert work["busy_percent"] > idle["busy_percent"]
    threads = {each["stream"]: each for each in session["threads"]}
    assert threads["work"]["cpu_percent"] > threads["idle"]["cpu_percent"]
    assert sampler.report()["sessions"][0]["streams"][0]["per_second"] == 0

    for _ in range(2 * LENGTH):
        history.add(report)
    assert history.of("busy", job.pid, work["id"]) == [work["busy_percent"]] * LENGTH
    history.add({"sessions": [], "gpus": []})
    assert history.of("cpu", job.pid) == []


def test_silent_processes_are_unresponsive_and_hide_no_other(start_job):
    idle = "af.submit(int).result(); pause()"
    holding_the_gil = """
        import ctypes
        af.submit(int).result()
        libc = ctypes.PyDLL(None)
        libc.write(1, b"paused\\n", 7)
        libc.pause()
    """
    stopped, stuck = start_job(idle, "stopped.py"), start_job(holding_the_gil, "stuck.py")
    healthy = start_job(idle, "healthy.py", PMI_RANK="3")
    for job in (stopped, stuck, healthy):
        job.paused()
    stopped.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, stopped.pid, os.WSTOPPED)
    report = Sampler(["sessions", "threads", "streams", "memory"], limit=1).report()
    found = {each["pid"]: each for each in report["sessions"]}
    assert [found[healthy.pid][key] for key in ("name", "rank", "status")] == [
        "healthy.py",
        3,
        "ok",
    ]
    for job, cause in ((stopped, "stopped"), (stuck, "GIL")):
        session = found[job.pid]
        assert (session["status"], session["resets"], session["streams"]) == (
            "unresponsive",
            None,
            None,
        )
        assert cause in session["problem"] and job.script.name in session["name"]
        assert "af-cpu" in by_name(session["threads"])
        assert session["memory"]["host"]["resident"] > 0
    assert {each["state"] for each in found[stopped.pid]["threads"]} == {"stopped"}

    for _ in range(100):  # more callers than its socket will queue
        assert stopped.look("instructions")["status"] == "unresponsive"
    stopped.process.send_signal(signal.SIGCONT)
    eventually(lambda: stopped.look("instructions")["status"] == "ok")
    stopped.finish()
