"""What a live process says about itself."""

import os
from pathlib import Path

import pytest

import aioflow as af
from aioflow.monitor.server import instructions
from tests.monitor.jobs import by_name, eventually, look
from tests.support import REAL_GPU

STALLED = """
    import ctypes
    af.configure(cores=2, max_threads=9)
    async def heartbeat():
        held.release()
        await asyncio.Event().wait()
    async def relay():
        held.release()
        await root
    beat = af.submit(heartbeat)
    held.acquire()
    model, weights, disk = af.Resource("model"), af.zeros(4), af.Stream(name="disk")
    af.submit(int, stream=disk).result()
    root = af.submit(hold, writes=[model, weights], stream=disk, name="load")
    held.acquire()
    af.submit(relay)
    held.acquire()
    af.submit(int, stream=disk, name="behind")
    af.submit(int, reads=[model], name="predict")
    doubled = weights * 2
    af.submit(str, root, name="report")
    af.submit(int, writes=[model], name="dropped").cancel()
    threading.Thread(target=hold, name="mine").start()
    held.acquire()
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
    pause()
"""


def test_a_stalled_job_shows_its_root_its_threads_and_its_streams(start_job):
    job = start_job(STALLED, OPENBLAS_NUM_THREADS="1")
    job.paused()

    def settled():
        listed = job.look("instructions")["instructions"]
        return by_name(listed)["relay"]["state"] == "blocked" and listed

    listed = eventually(settled)
    assert [(each["name"], each["state"]) for each in listed] == [
        ("load", "running"),  # although the heartbeat is older
        ("heartbeat", "running"),
        ("relay", "blocked"),
        ("behind", "queued"),
        ("predict", "waiting"),
        ("multiply", "waiting"),
        ("report", "waiting"),
        ("dropped", "ended"),
    ]
    assert listed[0]["issued_at"] == job.line('name="load"')
    assert listed[5]["issued_at"] == job.line("weights * 2")
    assert listed[1]["seconds"] > listed[0]["seconds"] > 0
    causes = [each["waits_for"][0] for each in listed[2:]]
    assert {cause["id"] for cause in causes} == {listed[0]["id"]}
    assert [cause["reason"] for cause in causes] == [
        *("result", "thread", "resource model", "tensor", "result", "resource model")
    ]

    session = job.look("threads", stacks=True)
    assert {each["tid"] for each in session["threads"]} == set(
        map(int, os.listdir(f"/proc/{job.pid}/task"))
    )
    threads = by_name(session["threads"])
    assert [threads[name]["owner"] for name in ("MainThread", "mine", "aioflow-control")] == [
        *("user", "user", "aioflow")
    ]
    assert [each["owner"] for each in session["threads"]].count("native") == 1
    streams = [each for each in session["threads"] if each["owner"] == "stream"]
    assert (session["stream_threads"], session["max_threads"]) == (len(streams), 9)
    (disk,) = [each for each in streams if each["stream"] == "disk"]
    assert (disk["state"], disk["instruction"]["name"]) == ("sleeping", "load")
    assert disk["instruction"]["seconds"] > listed[0]["seconds"]
    (frame,) = [frame for frame in disk["stack"] if frame["function"] == "hold"]
    assert f"{frame['file']}:{frame['line']}" == job.line("def hold")
    assert Path(f"/proc/{job.pid}/task/{disk['tid']}/comm").read_text() == "af-disk\n"

    disk = by_name(job.look("streams")["streams"])["disk"]
    assert [disk[name] for name in ("pending", "running", "ready", "completed")] == [2, 1, 1, 1]
    assert (disk["per_second"], round(disk["busy_percent"], -1)) == (0, 100)
    assert disk["made_at"] == job.line('name="disk"')


@pytest.mark.skipif(REAL_GPU, reason="only the simulator can hold a kernel")
def test_host_work_is_seen_to_wait_for_a_kernel(aioflow_session):
    from cupy import simulator

    holds = []
    kernel = af.submit(lambda: holds.append(simulator.hold()), stream=af.Stream("cuda"))
    af.submit(str, kernel)
    try:
        eventually(lambda: instructions.describe(10)[0]["state"] == "launched")
        launched, waiting = instructions.describe(10)
    finally:
        eventually(lambda: holds)[0].release()
    assert [cause["id"] for cause in waiting["waits_for"]] == [launched["id"]]


def test_a_coroutine_that_blocks_its_loop_is_its_threads_instruction(start_job):
    job = start_job("""
        async def careless():
            hold()
        af.submit(careless)
        held.acquire()
        pause()
    """)
    job.paused()
    (thread,) = [each for each in job.look("threads")["threads"] if each["instruction"]]
    assert (thread["stream"], thread["instruction"]["name"]) == ("coroutines", "careless")


def test_a_long_queue_is_counted_in_full_and_listed_in_part(start_job):
    job = start_job("""
        af.configure(high_water=200_000, stack_depth=1)
        last = af.submit(hold)
        held.acquire()
        for _ in range(20_000):
            last = af.submit(str, last)
        pause()
    """)
    job.paused()
    session = job.look("instructions", limit=10_000)  # several times what a socket buffers
    assert session["pending"] == 20_001
    assert [each["id"] for each in session["instructions"]] == list(range(1, 10_001))


def test_memory_is_laid_at_the_lines_that_made_it(start_job):
    job = start_job("""
        base = af.ones(1 << 18, dtype=af.float32)
        with af.Stream():  # what runs in the caller takes no memory from the cache
            leak = [base + step for step in range(5)]
        views = [each[::2] for each in leak]
        af.synchronize()
        pause()
        del leak, views
        pause()
    """)
    job.paused()
    memory = job.look("memory")["memory"]
    assert memory["holders"] == [
        {"made_at": job.line("leak = "), "device": "cpu", "bytes": 5 << 20, "tensors": 5},
        {"made_at": job.line("base = "), "device": "cpu", "bytes": 1 << 20, "tensors": 1},
    ]
    assert memory["devices"] == [{"device": "cpu", "live": 6 << 20, "cached": 0, "gpu": None}]
    assert 6 << 20 < memory["host"]["resident"] <= memory["host"]["peak"]
    job.resume()
    job.paused()
    memory = job.look("memory")["memory"]
    assert [each["made_at"] for each in memory["holders"]] == [job.line("base = ")]
    assert (memory["devices"][0]["live"], memory["devices"][0]["cached"]) == (1 << 20, 5 << 20)


def test_an_exiting_process_shows_what_it_waits_for_but_no_frames(start_job):
    job = start_job("""
        def last_work():
            while not af.is_shutting_down():
                time.sleep(0.001)
            pause()
        af.submit(last_work)
    """)
    job.paused()
    session = job.look("threads", stacks=True)
    assert session["status"] == "exiting"
    assert [t["instruction"]["name"] for t in session["threads"] if t["instruction"]] == [
        "last_work"
    ]
    assert not any(thread["stack"] for thread in session["threads"])
    job.finish()
    assert look("instructions") == []
