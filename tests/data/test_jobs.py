"""A loader in real programs: on several ranks, watched from outside, and interrupted."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests.data.helpers import has_ended
from tests.dist.ranks import assert_all_pass
from tests.support import LIMIT, python_command

AIOFLOW = [sys.executable, "-m", "aioflow_cli"]
SHARDED = """
    import aioflow as af

    async def main():
        loader, seen = af.data.Loader(range(11), 2, shuffle=True, device="cpu"), 0
        async for indices in loader:
            counts = af.sum(indices[:, None] == af.arange(11, device="cpu"), axis=0)
            seen += await af.dist.all_reduce(counts)
        return [len(loader), *seen.tolist()]
"""
EACH_ONCE = [3] + [1] * 11


def test_ranks_under_mpiexec_share_an_epoch():
    output = assert_all_pass(2, SHARDED + "    print(asyncio.run(main()))")
    assert output.splitlines() == [str(EACH_ONCE)] * 2


@pytest.mark.parametrize(
    ("loop", "options"),
    [("consume()", "workers=0"), ("consume()", "workers=6"), ("asyncio.run(aconsume())", "")],
)
def test_ctrl_c_ends_the_workers_and_the_state_resumes(loop, options):
    source = f"""
        from aioflow.runtime import hooks
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, lambda *_: None)
        had_four, caught, seen = threading.Event(), threading.Event(), []

        def load(index):
            if index == 4 and not caught.is_set():
                had_four.wait()
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                # CPython puts off a signal that comes just before a wait until the wait ends.
                while not caught.wait(0.05):
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            return index

        def note(batch):
            seen.append(int(batch[0]))
            if len(seen) == 4:
                had_four.set()

        def consume():
            for batch in loader:
                note(batch)

        async def aconsume():
            async for batch in loader:
                note(batch)

        loader = af.data.Loader(range(9), transform=load, {options})
        try:
            {loop}
        except KeyboardInterrupt:
            caught.set()
            print(seen, hooks.activities["loaders"]())
        loader.load_state_dict(loader.state_dict())
        consume()
        print(seen)
    """
    done = subprocess.run(python_command(source), capture_output=True, text=True, timeout=LIMIT)
    assert (done.stdout, done.stderr) == (f"[0, 1, 2, 3] []\n{[*range(9)]}\n", "")


def test_inspect_shows_a_loop_and_ctrl_c_ends_its_worker_process_quietly():
    source = """
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def load(index):
            time.sleep(999 * index)
            return index

        for batch in af.data.Loader(range(9), transform=load, workers=1, processes=True):
            print("loaded", flush=True)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(python_command(source), text=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "loaded\n"
            (worker,) = psutil.Process(job.pid).children()
            command = [*AIOFLOW, "inspect", "sessions", "--json", "--pid", str(job.pid)]
            (session,) = json.loads(subprocess.check_output(command, timeout=LIMIT))["sessions"]
            job.send_signal(signal.SIGINT)
            _, errors = job.communicate(timeout=LIMIT)
        finally:
            job.kill()
    (record,) = session["loaders"]
    assert (record["name"], record["batches"], record["processes"]) == ("range", 1, 1)
    assert job.returncode == -signal.SIGINT and has_ended(worker.pid)
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
