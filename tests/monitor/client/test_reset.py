"""Resetting a process from outside."""

import os
import signal

from aioflow.monitor import protocol
from aioflow.monitor.client.reset import reset_sessions
from tests.monitor.jobs import by_name, eventually
from tests.support import LIMIT

HELD = """
    stuck = af.submit(hold, name="stuck")
    later = af.submit(str, stuck, name="later")
    held.acquire()
    pause()
    release.set()
    try:
        pause(later.result())
    except af.InstructionCancelled:
        pause("cancelled")
    print(af.session().stats().resets)
"""
REQUEST = protocol.encode({"ask": "reset", "cancel": False, "timeout": float(LIMIT)})


def reset(job, *, cancel=False, timeout=LIMIT):
    return reset_sessions(job.pid, every=False, cancel=cancel, timeout=timeout)["sessions"][0]


def is_resetting(job):
    return "aioflow-reset" in by_name(job.look("threads")["threads"])


def test_results_are_unchanged_by_resets_in_the_middle_of_work(start_job):
    job = start_job("""
        stream, total, steps = af.Stream(), af.zeros(100_000), 0
        print("paused", flush=True)
        while af.session().stats().resets < 10:
            with stream:
                step = af.ones(100_000) * 2
            total += step
            steps += 1
            af.submit(asyncio.sleep, 0).result()
        pause(bool((total.numpy() == 2 * steps).all()))
    """)
    job.paused()
    assert [reset(job)["resets"] for _ in range(10)] == list(range(1, 11))
    assert job.paused() == ["True"]
    job.finish()


def test_work_that_does_not_drain_is_named_and_nothing_changes(start_job):
    job = start_job(HELD)
    job.paused()
    outcome = reset(job, timeout=0.05)
    assert (outcome["reset"], outcome["after"], outcome["resets"]) == (False, None, 0)
    assert [each["name"] for each in outcome["held_by"]] == ["stuck", "later"]
    assert outcome["held_by"][0]["issued_at"] == job.line('name="stuck"')
    job.resume()
    assert job.paused() == ["None"]
    assert job.finish() == "0\n"


def test_cancel_ends_what_it_can(start_job):
    job = start_job(HELD)
    job.paused()
    assert not reset(job, cancel=True, timeout=0)["reset"]  # a running function cannot be stopped
    job.resume()
    assert job.paused() == ["cancelled"]
    assert reset(job, cancel=True)["reset"]


def test_a_waiting_reset_lets_others_look_and_lapses_with_its_caller(start_job):
    job = start_job(HELD)
    job.paused()
    with job.connect() as connection:
        connection.sendall(REQUEST)
        eventually(lambda: is_resetting(job))
    job.resume()
    job.paused()
    eventually(lambda: not is_resetting(job))
    assert job.finish() == "0\n"


def test_a_stopped_process_is_not_reset_when_it_continues(start_job):
    job = start_job("af.session(); pause(); print(af.session().stats().resets)")
    job.paused()
    job.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, job.pid, os.WSTOPPED)
    assert reset(job)["problem"] == "the process is stopped"
    with job.connect() as connection:
        connection.sendall(REQUEST)
    job.process.send_signal(signal.SIGCONT)
    eventually(lambda: not is_resetting(job))
    assert job.finish() == "0\n"
