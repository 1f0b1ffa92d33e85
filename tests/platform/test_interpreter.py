"""Each thing that we ask of CPython's internals, so that a new version says which one it breaks."""

import asyncio
import gc
import os
import threading
import warnings

import numpy as np
import pytest

from aioflow import _platform
from tests.support import LIMIT, run_python


def test_the_frames_of_threads_are_found_and_the_collector_left_on():
    assert (
        _platform.frames_of_threads()[threading.get_ident()].f_back.f_code.co_filename == __file__
    )
    assert gc.isenabled()


def test_the_peak_of_memory_is_not_that_of_the_parent():
    held = np.ones(1 << 29, np.uint8)
    assert _platform.peak_host_memory() > held.nbytes
    source = "from aioflow import _platform; print(_platform.peak_host_memory())"
    assert 1 << 20 < int(run_python(source).stdout) < held.nbytes


def test_a_token_is_freed_only_when_no_finalizer_can_bring_it_back():
    class Cycle:
        def __del__(self):
            rescued.append(self.token)

    rescued, freed, cycle = [], [], Cycle()
    cycle.token, cycle.itself = np.empty(0), cycle
    watch = _platform.when_freed(cycle.token, freed.append)
    del cycle
    gc.collect()
    assert rescued and not freed
    rescued.clear()
    assert freed == [watch]


def test_a_lock_knows_its_holder_and_can_be_taken_from_it():
    lock = threading.RLock()
    holding = _platform.lock_ownership_test(lock)
    thread = threading.Thread(target=lock.acquire)
    thread.start()
    thread.join()
    assert not holding()
    _platform.reset_lock(lock)
    with lock:
        assert holding()


def test_references_are_counted_besides_the_box():
    box = [object()]
    assert _platform.reference_count(box) == 0
    other = box[0]
    assert _platform.reference_count(box) == 1 and other is box[0]


async def test_a_running_loop_can_be_hidden_from_a_callback():
    def callback():
        _platform.set_running_loop(None)
        try:
            result = asyncio.run(asyncio.sleep(0, "inner"))
        finally:
            _platform.set_running_loop(loop)
        done.set_result(result)

    loop = _platform.running_loop()
    done = loop.create_future()
    loop.call_soon(callback)
    assert await done == "inner" and asyncio.get_running_loop() is loop


def test_frames_are_found_by_their_files_in_both_modes():
    def inner():
        return _platform.caller_frames(2), _platform.stack_outwards()

    frames, stack = inner()
    outer = test_frames_are_found_by_their_files_in_both_modes
    assert frames[::2] == [each.f_code for each in stack[:2]] == [inner.__code__, outer.__code__]
    assert not _platform.is_ours(inner.__code__)
    assert _platform.is_ours(_platform.never_free.__code__)


def test_what_is_never_freed_outlasts_the_interpreter():
    done = run_python(
        """
        class Loud:
            def __del__(self, write=os.write):
                write(1, self.word)
        freed, kept = Loud(), Loud()
        freed.word, kept.word = b"freed", b"kept"
        af._platform.never_free(kept)
        del freed, kept
        """
    )
    assert done.stdout == "freed"


def test_the_early_exit_hook_runs_while_executors_work():
    done = run_python(
        """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor()
        pool.submit(int).result()
        af._platform.before_threads_are_joined(lambda: pool.submit(print, "worked").result())
        """
    )
    assert (done.stdout, done.stderr) == ("worked\n", "")


def test_an_exec_at_exit_does_not_change_how_ctrl_c_ends_the_process():
    done = run_python(
        """
        atexit.register(af._platform.end_by_sigint)
        atexit.register(exec, "pass", {})
        raise KeyboardInterrupt
        """
    )
    assert done.returncode == -2


def test_a_thread_starts_with_its_name_and_a_helper_gives_its_result():
    def name():
        _platform.name_this_thread("af-tested")
        with open("/proc/thread-self/comm") as comm:
            return threading.current_thread().name, comm.read()

    assert _platform.HelperThread(name, "helper").result() == ("helper", "af-tested\n")


def test_a_watched_process_makes_its_descriptor_readable():
    import select

    with warnings.catch_warnings(action="ignore"):
        child = os.spawnlp(os.P_NOWAIT, "true", "true")
    descriptor = _platform.watch_process(child)
    assert select.select([descriptor], [], [], LIMIT)[0]
    os.waitpid(child, 0)
    os.close(descriptor)


def test_python_without_the_gil_is_refused():
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ImportError, match="PYTHON_GIL=1"):
        patch.setattr("sys._is_gil_enabled", lambda: False, raising=False)
        _platform.compiled._require_gil()
