from signal import SIGINT, SIGTERM

import pytest

PRELUDE = """
import asyncio, ctypes, signal, threading, time
import aioflow as af

def say(word):
    print(word, flush=True)

def block():
    say("ready")
    time.sleep(600)

async def idle():
    say("ready")
    await asyncio.Event().wait()

async def blocking():
    block()

async def guarded(work):
    try:
        await work
    finally:
        await asyncio.sleep(0.01)
        say("cleaned up")
"""

SYNC = """
def main():
    try:
        block()
    finally:
        say("cleaned up")
"""
ASYNC = "async def main(): await guarded(idle())"
BLOCKED_ASYNC = "async def main(): await guarded(blocking())"
BLOCKED_CHILD = """
async def main():
    child = asyncio.create_task(blocking())
    await guarded(asyncio.Event().wait())
"""
AWAITING_WORK = "async def main(): await guarded(af.submit(idle))"
SCRIPT = "import uvloop\nuvloop.run(guarded(idle()))"
IN_FINALIZER = """
class Slow:
    def __del__(self):
        block()

def main():
    try:
        Slow()
        time.sleep(600)
    finally:
        say("cleaned up")
"""
# Its clean-up outlasts the watchdog's next signal, which must leave it alone.
SLOW_CHILD = """
async def child():
    try:
        await idle()
    finally:
        await asyncio.sleep(0.4)
        say("cleaned up")

async def main():
    task = asyncio.create_task(child())
    await asyncio.Event().wait()
"""
STUBBORN = """
def main():
    try:
        block()
    finally:
        say("cleaning")
        time.sleep(600)
"""
# Locking a mutex twice blocks in C, where Python runs no signal handler.
STUCK_IN_C = """
def main():
    mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)
"""
SHORT_GRACE = {"AIOFLOW_SHUTDOWN_TIMEOUT": "0.3"}
LONG_GRACE = {"AIOFLOW_SHUTDOWN_TIMEOUT": "600"}


def start(cli, source, config="", env=LONG_GRACE):
    entry = "job.py:main" if "def main" in source else "job.py"
    return cli.start_job(PRELUDE + source, config, entry, env=env)


@pytest.mark.parametrize(
    ("source", "number"),
    [
        pytest.param(SYNC, SIGTERM, id="sync-term"),
        pytest.param(AWAITING_WORK, SIGTERM, id="awaiting-term"),
        pytest.param(BLOCKED_ASYNC, SIGINT, id="blocked-int"),
        pytest.param(BLOCKED_CHILD, SIGTERM, id="blocked-child-term"),
        pytest.param(IN_FINALIZER, SIGINT, id="finalizer-int"),
        pytest.param(SLOW_CHILD, SIGINT, id="slow-child-int"),
        pytest.param(SCRIPT, SIGTERM, id="script-term"),
    ],
)
def test_a_signal_runs_finally_blocks(cli, source, number):
    running = start(cli, source)
    running.wait_for("ready")
    running.signal(number)
    done = running.finish()
    assert (done.code, done.json["status"]) == (128 + number, "interrupted")
    assert "cleaned up\n" in done.out
    assert done.err == f"error: the job was interrupted by {number.name}\n"


@pytest.mark.parametrize("source", [SYNC, ASYNC], ids=["sync", "async"])
def test_a_timeout_runs_finally_blocks(cli, source):
    done = start(cli, source, "timeout: 500ms").finish()
    assert (done.code, done.json["status"]) == (124, "timeout")
    assert "cleaned up\n" in done.out
    assert done.json["seconds"] >= 0.5
    assert done.err == "error: the job ran past its timeout of 0.5s\n"


def test_a_second_ctrl_c_ends_it_at_once(cli):
    running = start(cli, STUBBORN)
    running.wait_for("ready")
    running.signal(SIGINT)
    running.wait_for("cleaning")
    running.signal(SIGINT)
    done = running.finish()
    assert (done.code, done.json["status"]) == (130, "interrupted")
    assert "Ctrl-C ended it" in done.err


def test_a_second_sigterm_does_not_cut_clean_up_short(cli):
    source = """
def main():
    try:
        block()
    finally:
        signal.raise_signal(signal.SIGTERM)
        raise OSError("could not save")
"""
    running = start(cli, source)
    running.wait_for("ready")
    running.signal(SIGTERM)
    done = running.finish()
    assert (done.code, done.json["status"]) == (143, "interrupted")
    assert "OSError: could not save" in done.err


def test_a_job_that_will_not_stop_is_given_up_and_located(cli):
    running = start(cli, STUBBORN, env=SHORT_GRACE)
    running.wait_for("ready")
    running.signal(SIGTERM)
    done = running.finish()
    assert (done.code, done.json["status"]) == (143, "interrupted")
    assert "in main\n    time.sleep(600)\nerror: " in done.err
    assert "gave up waiting for it to stop after 0.3s (AIOFLOW_SHUTDOWN_TIMEOUT)" in done.err
    assert done.err.count("File ") == 1


def test_a_job_stuck_in_c_is_given_up(cli):
    done = start(cli, STUCK_IN_C, "timeout: 0.3", SHORT_GRACE).finish()
    assert (done.code, done.json["status"]) == (124, "timeout")
    assert "pthread_mutex_lock" in done.err


@pytest.mark.parametrize(
    "source",
    [
        "def main(): af.submit(block, name='sleeper')",
        "async def main():\n async with af.scope(): af.submit(block, name='sleeper')",
    ],
    ids=["pending", "holding-a-scope"],
)
def test_an_instruction_that_will_not_stop_is_given_up_and_named(cli, source):
    running = start(cli, source, env=SHORT_GRACE)
    running.wait_for("ready")
    running.signal(SIGTERM)
    done = running.finish()
    assert (done.code, done.json["status"]) == (143, "interrupted")
    assert "sleeper" in done.err


def test_a_thread_that_will_not_stop_does_not_keep_the_process(cli):
    source = "def main():\n    threading.Thread(target=block).start()\n    time.sleep(600)"
    done = start(cli, source, "timeout: 0.3", SHORT_GRACE).finish()
    assert (done.code, done.json["status"]) == (124, "timeout")


def test_giving_up_on_a_thread_names_the_setting(cli):
    source = "def main():\n    threading.Thread(target=block).start()\n    time.sleep(600)"
    running = start(cli, source, env=SHORT_GRACE)
    running.wait_for("ready")
    running.signal(SIGTERM)
    done = running.finish()
    assert "(AIOFLOW_SHUTDOWN_TIMEOUT)" in done.err + done.out


def test_swallowing_the_stop_does_not_make_the_run_ok(cli):
    source = """
async def main():
    try:
        await idle()
    except asyncio.CancelledError:
        return "fine"
"""
    running = start(cli, source)
    running.wait_for("ready")
    running.signal(SIGINT)
    done = running.finish()
    assert (done.code, done.json["result"]) == (130, None)


def test_a_jobs_own_handler_takes_precedence(cli):
    source = """
def main():
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    signal.raise_signal(signal.SIGTERM)
    time.sleep(0.1)
    return asked
"""
    done = start(cli, source).finish()
    assert (done.code, done.json["result"]) == (0, [True])
