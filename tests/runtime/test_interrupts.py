"""KeyboardInterrupt from a real timer, at random moments inside the library."""

import ast
import textwrap
from pathlib import Path

import pytest

import aioflow as af
from tests.support import run_python

HARNESS = """
import faulthandler, random
from aioflow.runtime import scheduler

faulthandler.dump_traceback_later(20, exit=True)
af.configure(cores=2, high_water=64)
chance, session = random.Random(1), af.session()
signal.signal(signal.SIGALRM, signal.default_int_handler)

def interrupted(action, within):
    "Repeat `action` until the timer strikes."
    try:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, within))
        while True:
            action()
    except KeyboardInterrupt:
        pass

def audit():
    af.runtime.locked(scheduler.validate)
    assert signal.getsignal(signal.SIGALRM) is signal.default_int_handler
    af.synchronize()
    session.reset()
    stats = session.stats()
    assert (stats.threads, stats.streams, stats.pending, stats.pending_bytes) == (0,) * 4, stats
    assert not (scheduler.pending or scheduler.pool.awake or scheduler.outbox)
    # Python takes an interrupted `join` for the thread's end. The control socket's thread stays.
    while threading.active_count() > 2:
        time.sleep(0.001)
    assert af.sum(af.ones(100_000) * 2).item() == 200_000
    print("usable")
"""

SCENARIOS = {
    "issuing": """
        log, ran, streams = af.Resource(), [], [None, af.Stream(), af.Stream()]
        returned, numbers = [], iter(range(10**9))

        def issue():
            number = next(numbers)
            af.submit(ran.append, number, writes=[log], stream=chance.choice(streams))
            returned.append(number)

        for _ in range(3000):
            interrupted(issue, 2e-4)
        af.synchronize()
        # An interrupted call is issued wholly or not at all.
        assert ran == sorted(set(ran)) and set(returned) <= set(ran)
        assert len(ran) == session.stats().issued
        """,
    "computing": """
        totals, returned = [af.zeros(size, dtype=af.int64) for size in (4, 20_000)], [0, 0]
        for turn in range(1500):
            total = totals[turn % 2]

            def add():
                total.__iadd__(total * 0 + 1)
                returned[turn % 2] += 1

            interrupted(add, 4e-4)
            if turn % 3 == 0:
                (value,) = set(total.numpy().tolist())
                assert 0 <= value - returned[turn % 2] <= 3
                returned[turn % 2] = value
        """,
    "cancelling": """
        log, stream = af.Resource(), af.Stream()

        for _ in range(1000):
            release, ran = threading.Event(), []
            af.submit(release.wait, writes=[log], stream=stream)
            sleeper = af.submit(asyncio.sleep, 1e9)
            queued = [af.submit(ran.append, number, writes=[log]) for number in range(8)]
            follower = af.submit(ran.append, sleeper)
            targets = [sleeper, *chance.sample(queued, 8)]
            interrupted(lambda: targets and targets.pop().cancel(), 6e-5)
            spared = [number for number, each in enumerate(queued) if not each.done()]
            sleeper.cancel()
            release.set()
            af.synchronize()
            assert ran == spared and "cancelled" in repr(follower), (ran, spared, follower)
        """,
    "waiting": """
        stream, held = af.Stream(), threading.Event()
        stuck = af.submit(held.wait, stream=af.Stream())

        def round_trip():
            assert af.submit(abs, -1, stream=chance.choice([None, stream])).result() == 1
            assert af.submit(asyncio.sleep, 0, 2).result() == 2
            assert af.sum(af.ones(20_000)).item() == 20_000

        for _ in range(1500):
            interrupted(chance.choice([round_trip, round_trip, stuck.result]), 6e-4)
        assert len(stuck._node.waiters or ()) < 50  # left only by an interrupted clean-up
        held.set()
        """,
    "draining": """
        log, ran = af.Resource(), []
        for turn in range(1000):
            for number in range(5 * turn, 5 * turn + 5):
                af.submit(ran.append, number, writes=[log])
            interrupted(af.synchronize, 3e-4)
        af.synchronize()
        assert ran == list(range(5000))
        """,
    "resetting": """
        stream, total, ran = af.Stream(), af.zeros(20_000), []
        for turn in range(700):
            total += 1
            af.submit(ran.append, turn, stream=stream)
            interrupted(session.reset, 1e-3)
        af.synchronize()
        assert ran == list(range(700)) and set(total.numpy()) == {700}
        """,
    "starting_threads": """
        def use_a_new_stream():
            stream = af.Stream()
            assert af.submit(abs, -1, stream=stream).result() == 1
            stream.close()

        for _ in range(700):
            interrupted(use_a_new_stream, 1e-3)
        """,
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_interrupts_leave_the_session_usable_and_its_counts_exact(scenario):
    done = run_python(HARNESS + textwrap.dedent(SCENARIOS[scenario]) + "\naudit()")
    assert (done.returncode, done.stdout, done.stderr) == (0, "usable\n", ""), done.stderr


@pytest.mark.parametrize("timeout", [None, 3600])
def test_a_signal_that_does_not_wake_the_waiting_thread_still_interrupts_it(timeout):
    done = run_python(
        f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        held = threading.Event()

        def signal_this_thread():
            while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "wait":
                time.sleep(0.001)
            signal.raise_signal(signal.SIGINT)
            held.wait()

        try:
            af.submit(signal_this_thread).result({timeout})
        except KeyboardInterrupt:
            print("interrupted")
            held.set()
        """
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "interrupted\n", "")


def test_an_interrupt_in_our_finalizer_reaches_the_program_and_others_are_left_alone():
    done = run_python(
        """
        import _thread
        signal.signal(signal.SIGINT, signal.default_int_handler)

        class Trigger:
            __del__ = _thread.interrupt_main  # handled on entering the next Python function

        class Foreign:
            def __del__(self):
                pass

        for make in (af.Stream, lambda: af.asarray([0.0] * 100_000), Foreign):
            try:
                [make(), Trigger()].clear()  # from the end
                time.sleep(0)
                print("lost")
            except KeyboardInterrupt:
                print("raised")
        """
    )
    assert done.stdout.split() == ["raised", "raised", "lost"]
    assert done.stderr.count("Exception ignored") == 1 and "Foreign" in done.stderr


def test_no_loop_sits_directly_inside_the_lock():
    """Python 3.12 and 3.13 can raise an interrupt at a loop's jump without leaving the `with`."""
    loops = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp)
    package = Path(af.__file__).parent
    blocks = [
        (file.relative_to(package).as_posix(), node)
        for file in package.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.With) and ast.unparse(node.items[0]) == "lock"
    ]
    assert blocks
    assert not [
        f"{name}:{block.lineno}: move the loop into a function"
        for name, block in blocks
        if any(isinstance(node, loops) for node in ast.walk(block))
    ]
