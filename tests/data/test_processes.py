"""Worker processes. Each takes a while to start, so a test asks much of few."""

import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from typing import NamedTuple

import numpy as np
import pytest

import aioflow as af
from aioflow.data import Loader, WorkerError
from tests.data.helpers import (
    Counting,
    Mapped,
    has_ended,
    leftovers,
    lists,
    plain,
    until,
    worker_processes,
)
from tests.support import LIMIT, python_command


def test_processes_give_what_threads_give_and_seed_the_global_generators():
    def load(index):
        shared = random.random(), np.random.rand(), float(af.random.uniform(()))
        picture = af.data.rng().random((3, 40, 50)).transpose(2, 0, 1)
        return (index, picture), shared

    def epochs(**options):
        loader = Loader(Mapped(10, load), 4, shuffle=True, seed=1, keep_workers=True, **options)
        return lists(loader) + lists(loader)

    threads, one, two = epochs(), epochs(workers=1, processes=True), epochs(processes=True)
    assert one == two and [own for own, _ in one] == [own for own, _ in threads]
    assert len({x for _, shared in one for column in shared for x in column}) == 60
    assert not leftovers()


async def test_local_classes_come_back_as_themselves_and_failures_keep_their_type():
    class Sample(NamedTuple):
        pixels: np.ndarray
        box: object

    class Box:
        def __init__(self, array):
            self.array = array

    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")
            self.first = first

    def transform(index):
        if index == 4:
            raise Odd(1, 2)
        if index == 5:
            raise KeyError(threading.Lock())
        if index == 6:
            open("/no/such/file").close()
        return (
            threading.Lock()
            if index == 7
            else Sample(np.full(999, index), Box(np.full(999, index)))
        )

    init, errors = Box.__init__, {}
    options = {"processes": True, "workers": 1, "on_error": errors.__setitem__}
    batches = [batch async for batch in Loader(Counting(10), 2, transform=transform, **options)]
    assert {type(batch) for batch in batches} == {Sample} and Box.__init__ is init
    assert [plain(batch.pixels[:, 0]) for batch in batches] == [[0, 1], [2, 3], [8, 9]]
    assert [box.array[0] for batch in batches for box in batch.box] == [0, 1, 2, 3, 8, 9]
    assert [*map(type, errors.values())] == [Odd, WorkerError, FileNotFoundError, TypeError]
    assert (str(errors[4]), errors[4].first, errors[6].filename) == ("1 and 2", 1, "/no/such/file")
    printed = "".join(traceback.format_exception(errors[4]))
    assert "in transform" in printed and "loading sample 4 of Counting" in printed
    assert not leftovers()


def test_a_reset_ends_the_processes_and_the_iteration_goes_on():
    data = np.arange(12_000.0).reshape(12, -1)
    batches = iter(Loader(data, 2, workers=1, processes=True, collate=np.stack))
    seen = [next(batches).numpy()]
    assert worker_processes()
    af.session().reset(cancel=True)
    assert not leftovers()
    seen += [batch.numpy() for batch in batches]
    np.testing.assert_array_equal(np.concatenate(seen), data)


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "was killed by SIGTERM"),
        (lambda: os._exit(3) if os.fork() else time.sleep(LIMIT), "exited with status 3"),
    ],
)
def test_a_worker_that_dies_is_an_error_even_when_skipping(end, message):
    dataset = Mapped(4, lambda index: end() if index == 2 else index)
    with pytest.raises(WorkerError, match=f"{message} while loading sample 2 of Mapped"):
        list(Loader(dataset, workers=1, processes=True, on_error="skip"))
    assert not leftovers()


def test_a_kept_worker_that_is_killed_between_epochs_is_an_error_and_then_replaced():
    dataset = Mapped(1, lambda _: os.getpid())
    loader = Loader(dataset, workers=1, processes=True, keep_workers=True)
    ((pid,),) = lists(loader)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(WorkerError, match=f"process {pid} was killed by SIGKILL"):
        lists(loader)
    assert lists(loader) == [worker_processes()] != [[pid]]
    loader.close()


def test_a_torch_dataset_travels_and_torchs_generator_is_seeded_for_each_sample():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.arange(4))
    options = {"workers": 1, "processes": True, "keep_workers": True}
    loader = Loader(dataset, 4, transform=lambda row: (*row, torch.rand(())), **options)
    ((indices, first),), ((_, second),) = lists(loader), lists(loader)
    loader.set_epoch(0)
    assert lists(loader) == [[[0, 1, 2, 3], first]] == [[indices, first]]
    assert len({*first, *second}) == 8
    loader.close()


def test_leaving_early_lets_a_worker_clean_up_and_ends_one_that_will_not(tmp_path):
    def load(index):
        try:
            (tmp_path / f"began-{index}").touch()
            time.sleep(LIMIT)
        finally:
            (tmp_path / f"ended-{index}").touch()
            time.sleep(LIMIT)

    batches = iter(Loader(Mapped(1, load), workers=1, processes=True))
    until((tmp_path / "began-0").exists)
    del batches
    until(lambda: not leftovers())
    assert (tmp_path / "ended-0").exists()


def test_a_dataset_that_cannot_travel_is_explained():
    class Unloadable(Mapped):
        def __setstate__(self, state):
            raise OSError("no database here")

    with pytest.raises(WorkerError, match=r"cannot be sent to worker processes \(.*lock"):
        list(Loader([threading.Lock()], processes=True))
    with pytest.raises(WorkerError, match=r"(?s)could not load Unloadable.*no database here"):
        list(Loader(Unloadable(1), workers=1, processes=True))
    assert not leftovers()


def test_workers_of_an_unguarded_script_die_with_it_even_if_it_has_forked():
    source = """
        import re, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        class Hog:
            def __len__(self):
                return 2

            def __getitem__(self, index):
                if index:
                    print(os.getpid(), flush=True)
                    re.match("(a*)*b", "a" * 99)  # holds the GIL
                return index

        batches = iter(af.data.Loader(Hog(), workers=1, processes=True))
        next(batches)
        if not os.fork():
            try:
                next(batches)
            except af.ForkError:
                os.write(2, f"{[int(b[0]) for b in af.data.Loader([5, 6])]}\\n".encode())
        sys.stdin.read()
        os._exit(0)
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(python_command(source), text=True, **pipes) as parent:
        try:
            worker = int(parent.stdout.readline())
            assert parent.stderr.readline() == "[5, 6]\n"
        finally:
            parent.kill()
        until(lambda: has_ended(worker))


def test_a_job_file_that_hides_a_standard_module_and_exits_mid_epoch(tmp_path):
    job = """
        import os
        import aioflow as af

        class Pids:
            def __len__(self):
                return 99

            def __getitem__(self, index):
                return os.getpid()

        def main():
            global kept
            kept = iter(af.data.Loader(Pids(), workers=1, processes=True))
            print(int(next(kept)[0]))
    """
    (tmp_path / "this.py").write_text(textwrap.dedent(job))
    (tmp_path / "job.yaml").write_text("entry: this.py:main")
    command = [sys.executable, "-W", "error", "-m", "aioflow_cli", "run", tmp_path / "job.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert has_ended(int(done.stdout.split()[0]))
