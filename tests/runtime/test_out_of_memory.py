"""Real refusals: each program lowers its own limit on address space."""

import re
import textwrap

import pytest

import aioflow as af
from tests.runtime.programs import outcome, run_script

LIMITED = """
import gc, psutil, resource
from aioflow.devices.cpu import memory
from aioflow.runtime.execution import out_of_memory

MB = 1 << 20
af.configure(cores=2, cache_bytes="1GiB", high_water_bytes="1GiB")
first, second = af.Stream(), af.Stream()

def filled(megabytes, value=1):
    return af.full(megabytes * MB, value, dtype=af.uint8)

def leave_room(megabytes):
    for stream in (first, second):  # each thread maps a stack and a heap
        af.submit(asyncio.sleep, 0, stream=stream).result()
    af.submit(lambda: af.submit(int).result()).result()
    af.submit(asyncio.sleep, 0).result()
    af.max(filled(4)).item()
    memory.cache.shrink_to()
    limit = psutil.Process().memory_info().vms + megabytes * MB
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))

def until_starving(*_):
    while not out_of_memory._starving:
        time.sleep(0.001)
"""


def run_limited(folder, source):
    return run_script(folder, LIMITED + textwrap.dedent(source))


def test_caches_and_garbage_are_released_to_make_room(tmp_path):
    done = run_limited(
        tmp_path,
        """
        leave_room(100)
        gc.disable()
        af.max(filled(64)).item()
        af.synchronize()
        cycle = [filled(72, 2)]
        print(af.max(cycle[0]).item())
        cycle.append(cycle)
        del cycle
        print(af.max(filled(80, 3)).item())
        """,
    )
    assert outcome(done) == (0, ["2", "3"], "")


@pytest.mark.parametrize(
    "holder",
    [
        "af.submit(until_starving, filled(64), stream=first)",
        "af.submit(asyncio.to_thread, until_starving, filled(64))",
        "af.configure(cores=1); af.submit(len, filled(64), reads=[af.submit(until_starving, "
        "stream=first)])",
    ],
    ids=["running", "suspended", "queued"],
)
def test_an_allocation_waits_for_earlier_work_to_free_its_memory(tmp_path, holder):
    done = run_limited(
        tmp_path,
        f"""
        af.submit(asyncio.to_thread, int).result()
        leave_room(100)
        {holder}
        while memory.cache.leased_bytes < 64 * MB:
            time.sleep(0.001)
        print(af.max(filled(72, 2)).item())
        """,
    )
    assert outcome(done) == (0, ["2"], "")


def test_a_hopeless_allocation_fails_alone_and_says_why(tmp_path):
    done = run_limited(
        tmp_path,
        """
        af.configure(stall_timeout=3600)  # with nothing to wait for, it must not wait
        leave_room(100)
        kept = filled(64, 5)
        af.synchronize()
        too_much = [filled(72), filled(72)]
        for tensor in (too_much[0][:3] + 1, too_much[1]):
            try:
                tensor.numpy()
            except af.OutOfMemoryError as error:
                print(isinstance(error, MemoryError), "too_much = " in error.__notes__[0], error)
        print(af.max(kept).item())
        del kept
        too_much[0][...] = 6
        print(af.min(too_much[0]).item())
        """,
    )
    status, lines, stderr = outcome(done)
    assert (status, lines[2:], stderr) == (0, ["5", "6"], "")
    for line in lines[:2]:
        assert re.match(r"True True .* on cpu: .* 75,497,472 bytes; .* using 67,108,864 ", line)


def test_an_allocation_gives_up_on_work_that_does_not_end(tmp_path):
    done = run_limited(
        tmp_path,
        """
        af.configure(stall_timeout=0.05)
        leave_room(50)
        opened = threading.Event()
        af.submit(opened.wait, stream=first)
        try:
            filled(72).numpy()
        except af.OutOfMemoryError:
            print("failed")
        opened.set()
        """,
    )
    assert outcome(done) == (0, ["failed"], "")


@pytest.mark.parametrize("op", ["af.argmax(x[:, ::-1])", "x[af.arange(1)]"])
def test_memory_that_numpy_allocates_inside_an_op_is_treated_alike(tmp_path, op):
    done = run_limited(
        tmp_path,
        f"""
        x = af.ones((1, 10 * MB), dtype=af.float64)
        leave_room(200)
        af.max(filled(176)).item()
        af.synchronize()
        print(af.max({op}).item() in (0, 1))
        """,
    )
    assert outcome(done) == (0, ["True"], "")


def test_a_refused_thread_fails_its_own_work_only(tmp_path):
    done = run_limited(
        tmp_path,
        """
        leave_room(4)
        threads = af.session().stats().threads
        threading.stack_size(16 * MB)
        try:
            af.submit(int, stream=af.Stream(name="late")).result()
        except af.ThreadLimitError as error:
            print(str(error).partition(" made at")[0])
        af.configure(cores=8)
        sleepers = [af.submit(time.sleep, 0.005) for _ in range(8)]
        print({each.result() for each in sleepers}, af.session().stats().threads - threads)
        """,
    )
    assert outcome(done) == (0, ["no thread could start for stream 'late'", "{None} 0"], "")


def test_more_than_the_machine_has_is_refused_before_the_kernel_can_overcommit():
    with pytest.raises(af.OutOfMemoryError, match=f"could not allocate {1 << 50:,} bytes"):
        af.ones(1 << 50, dtype=af.uint8).numpy()
    assert af.sum(af.ones(100_000)).item() == 100_000
