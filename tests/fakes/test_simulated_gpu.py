"""The simulated CuPy is an instrument: each detector must fire, and only when it should."""

import gc
import importlib.util
import os
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from aioflow.tensor import UFUNCS
from tests.fakes.gpu import cupy
from tests.fakes.gpu.cupy import cuda, simulator
from tests.fakes.gpu.cupy.cuda import runtime

FOLDER = Path(__file__).parent / "gpu"
SEEDS = range(8)
pool = cupy.get_default_memory_pool()


@pytest.fixture(autouse=True)
def fresh_machine():
    simulator.reset()
    yield
    simulator.reset()


@pytest.fixture
def first():
    return cuda.Stream(non_blocking=True)


@pytest.fixture
def second():
    return cuda.Stream(non_blocking=True)


@pytest.fixture
def other_thread():
    with ThreadPoolExecutor(1, thread_name_prefix="other") as executor:
        yield executor
        simulator.reset()  # wakes it, should the test have failed


def settled(values):
    array = cupy.asarray(values)
    cuda.get_current_stream().synchronize()
    return array


def pinned(values):
    host = np.frombuffer(cuda.alloc_pinned_memory(8 * len(values)), float, len(values))
    host[:] = values
    return host


def start_waiting(executor, function):
    """Call `function` on the other thread, and return once it is inside its wait."""
    future = executor.submit(function)
    while not simulator.counts.host_waits["other_0"] and not future.done():
        os.sched_yield()
    return future


def python(code, path=FOLDER, **variables):
    environment = {**os.environ, "PYTHONPATH": str(path), **variables}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=50)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


class TestOrder:
    def order_of_run(self, seed):
        simulator.reset(seed)
        log = []
        simulator.register_kernel("log", lambda stream, step: log.append((stream, step)))
        streams = [cuda.Stream(non_blocking=True) for _ in range(3)]
        for step in range(6):
            for index, stream in enumerate(streams):
                with stream:
                    cupy.RawKernel("", "log")((1,), (1,), (index, step))
        cuda.Device().synchronize()
        return tuple(log)

    def test_the_seed_decides_the_order_across_streams_but_not_within_one(self):
        orders = [self.order_of_run(seed) for seed in SEEDS]
        assert len(set(orders)) > 3
        assert orders == [self.order_of_run(seed) for seed in SEEDS]
        for order in orders:
            assert [step for stream, step in order if stream == 1] == list(range(6))

    def test_a_missing_wait_gives_a_stale_value(self, first, second):
        array = settled([1.0])
        with first:
            array += 1
        assert array.get(second) == 1
        first.synchronize()
        assert array.get(second) == 2

    @pytest.mark.parametrize("seed", SEEDS)
    def test_polling_ends_unless_the_stream_is_held(self, seed, first):
        simulator.reseed(seed)
        with first:
            hold = simulator.hold()
        event = first.record()
        assert {runtime.eventQuery(event.ptr) for _ in range(50)} == {600}
        assert not first.done
        hold.release()
        assert any(event.done for _ in range(50))
        assert not simulator.counts.host_waits

    def test_a_held_stream_blocks_its_waiter_and_nobody_else(self, first, second, other_thread):
        with first:
            hold = simulator.hold()
        waiting = start_waiting(other_thread, first.synchronize)
        with second:
            assert cupy.ones(3).sum().item() == 3
        assert not waiting.done()
        hold.release()
        waiting.result(10)

    def test_a_wait_uses_the_record_that_was_latest_at_the_time(self, first, second):
        event = cuda.Event()
        second.wait_event(event)
        assert event.done
        first.record(event)
        second.wait_event(event)
        with first:
            simulator.hold()
        first.record(event)
        assert any(second.done for _ in range(50))
        second.wait_event(event)
        assert not any(second.done for _ in range(50))

    def test_device_and_stream_belong_to_the_thread(self, other_thread):
        with cuda.Device(1), cuda.Stream() as stream:
            seen = other_thread.submit(lambda: (runtime.getDevice(), cuda.get_current_stream()))
            assert seen.result(10) == (0, cuda.Stream.null)
            assert cuda.get_current_stream() is stream
            assert cuda.get_current_stream(0) == cuda.Stream.null

    def test_leaving_a_with_block_forgets_use(self, first, second):
        first.use()
        with second:
            pass
        assert cuda.get_current_stream() == cuda.Stream.null

    def test_nothing_works_on_the_wrong_device(self, first):
        array = cupy.ones(2)
        with cuda.Device(1):
            with pytest.raises(RuntimeError, match="current device"):
                first.use()
            with pytest.raises(ValueError, match="current device"):
                array + 1
            with pytest.raises(runtime.CUDARuntimeError, match="InvalidResourceHandle"):
                first.record()
        with pytest.raises(runtime.CUDARuntimeError, match="InvalidDevice"):
            cuda.Device(2).use()

    def test_counts(self, first):
        with first:
            cupy.ones(2) + 1
        spinning, blocking = first.record(), first.record(cuda.Event(block=True))
        first.wait_event(spinning)
        spinning.synchronize()
        blocking.synchronize()
        assert cuda.get_elapsed_time(spinning, blocking) > 0
        cuda.Stream()
        counts = simulator.counts
        assert (counts.launches, counts.event_records, counts.events_created) == (2, 2, 2)
        assert (counts.event_waits, counts.spinning_waits, counts.streams_alive) == (1, 1, 1)
        assert counts.host_waits == {"MainThread": 2}

    def test_only_closed_nvtx_ranges_are_listed(self):
        cuda.nvtx.RangePush("outer")
        cuda.nvtx.RangePush("inner")
        cuda.nvtx.RangePop()
        assert simulator.nvtx_ranges == ["inner"]
        cuda.nvtx.RangePop()


def by_event(producer, consumer):
    consumer.wait_event(producer.record())


def by_third_stream(producer, consumer):
    between = cuda.Stream(non_blocking=True)
    by_event(producer, between)
    by_event(between, consumer)


def by_polling(producer, consumer):
    event = producer.record()
    while not event.done:
        pass


ORDERINGS = {
    "event": by_event,
    "third stream": by_third_stream,
    "polling": by_polling,
    "stream wait": lambda producer, consumer: producer.synchronize(),
    "device wait": lambda producer, consumer: cuda.Device().synchronize(),
}


class TestRaces:
    @pytest.mark.parametrize("seed", SEEDS)
    def test_an_unordered_read_is_reported_whatever_ran(self, seed, first, second):
        simulator.reseed(seed)
        with first:
            array = cupy.ones(4)
        with second:
            cupy.sqrt(array)
        ((earlier, later),) = simulator.races
        assert earlier.startswith(f"write by copy on stream {first.ptr:#x}")
        assert later.startswith(f"read by cupy_sqrt on stream {second.ptr:#x}")
        assert __file__ in later

    @pytest.mark.parametrize("seed", range(4))
    @pytest.mark.parametrize("ordering", ORDERINGS)
    def test_ordered_accesses_are_not(self, seed, ordering, first, second):
        simulator.reseed(seed)
        with first:
            array = cupy.ones(4)
        ORDERINGS[ordering](first, second)
        with second:
            array *= 3
            assert array.sum().item() == 12
        assert not simulator.races

    def test_an_event_orders_only_what_came_before_it(self, first, second):
        array = settled([1.0])
        by_event(first, second)
        with first:
            array + 1
        with second:
            array + 1
            assert not simulator.races
            array.fill(0)
        assert len(simulator.races) == 1

    def test_only_shared_bytes_count(self, first, second):
        array = settled(np.zeros((4, 4)))
        with first:
            array[:, ::2] = 1
        with second:
            array[:, 1::2] = 2
            assert not simulator.races
            array[3, 2] = 2
        assert len(simulator.races) == 1

    @pytest.mark.parametrize("non_blocking", [False, True])
    def test_the_legacy_stream_orders_only_blocking_streams(self, non_blocking):
        array = cupy.ones(4)
        with cuda.Stream(non_blocking=non_blocking):
            array.fill(2)
        array.fill(3)
        assert len(simulator.races) == 2 * non_blocking

    @pytest.mark.parametrize("kept", [False, True])
    def test_memory_dropped_while_another_stream_uses_it(self, kept, first, second):
        with first:
            arrays = [cupy.ones(1000)]
        by_event(first, second)
        with second:
            total = arrays[0].sum()
        if not kept:
            arrays.clear()
        with first:
            cupy.zeros(10)
        first.synchronize()
        assert total.get(second) == (1000 if kept else 990)
        assert bool(simulator.races) != kept

    @pytest.mark.parametrize("ordered", [False, True])
    def test_a_copy_between_gpus(self, ordered, first):
        with first:
            array = cupy.arange(3)
        with cuda.Device(1), cuda.Stream(non_blocking=True) as stream:
            if ordered:
                with cuda.Device(0):
                    by_event(first, stream)
            copied = array.copy()
            assert copied.device.id == 1
            assert (copied.tolist() == [0, 1, 2]) == ordered
        assert bool(simulator.races) != ordered

    def test_overlap_is_safe_in_a_ufunc_but_not_in_a_memcpy_or_a_scatter(self):
        array = cupy.arange(4)
        cupy.add(array[:-1], 0, out=array[1:])
        assert array.tolist() == [0, 0, 1, 2]
        assert not simulator.races
        array[1:] = array[:-1]
        assert len(simulator.races) == 1
        array[[3, 2, 1, 0]] = array
        assert len(simulator.races) == 2

    def test_a_raw_kernel_writes_what_it_declares(self, first, second):
        simulator.register_kernel("scale", lambda x, by, y: np.multiply(x, by, out=y), writes=[2])
        x, y = settled([1.0, 2.0]), settled([0.0, 0.0])
        with first:
            cupy.RawKernel("", "scale")((1,), (2,), (x, 3, y))
        x.get(second)
        assert not simulator.races
        y.get(second)
        assert len(simulator.races) == 1
        assert y.get(first).tolist() == [3, 6]


class TestHostMemory:
    @pytest.mark.parametrize("seed", SEEDS)
    @pytest.mark.parametrize("waited", [False, True])
    def test_changing_the_source_of_an_upload(self, seed, waited, first):
        simulator.reseed(seed)
        host, array = pinned([1, 2]), cupy.empty(2)
        array.set(host, first)
        for _ in range(5):
            first.record()  # under some seeds the copy runs here, unknown to the host
        assert not simulator.counts.host_waits
        if waited:
            first.synchronize()
        host[0] = 9
        first.synchronize()
        assert len(simulator.races) == (not waited)

    def test_pinned_bytes_move_when_the_copy_runs(self):
        source, target, array = pinned([1]), pinned([0]), cupy.empty(1)
        array.set(source)
        array.get(out=target, blocking=False)
        source[0] = 9
        assert target[0] == 0
        cuda.Stream.null.synchronize()
        assert target[0] == 9

    @pytest.mark.parametrize("ordered", [False, True])
    def test_staging_from_one_stream_to_another(self, ordered, first, second):
        source, target, staging = settled([5.0]), settled([0.0]), pinned([0])
        source.get(first, out=staging, blocking=False)
        if ordered:
            by_event(first, second)
        target.set(staging, second)
        assert (target.get(second) == 5) == ordered
        assert bool(simulator.races) != ordered

    def test_a_copy_does_not_retain_its_source(self):
        array = cupy.empty(1)
        array.set(pinned([1]))
        pinned([2])
        assert array.item() == 2
        assert simulator.races
        assert simulator.counts.pinned_allocations == 1

    def test_freeing_pinned_memory_under_a_copy(self):
        array, memory = cupy.empty(1), cuda.PinnedMemory(8)
        array.data.copy_from_host_async(memory.ptr, 8)
        del memory
        assert "free" in simulator.races[0].later

    def test_pageable_copies_wait_but_asarray_does_not(self):
        host = np.ones(2)
        array = cupy.asarray(host)
        host[:] = 2
        assert not simulator.counts.host_waits
        assert array.get(blocking=False).tolist() == [1, 1]
        array.set(host)
        assert simulator.counts.host_waits.total() == 2

    def test_a_copy_checks_its_kind_and_its_bounds(self):
        array, host = cupy.empty(64), np.empty(65)
        for size, kind in ((512, runtime.memcpyDeviceToHost), (520, runtime.memcpyHostToDevice)):
            with pytest.raises(runtime.CUDARuntimeError, match="InvalidValue"):
                runtime.memcpyAsync(array.data.ptr, host.ctypes.data, size, kind, 0)


class TestPool:
    def test_free_lists_are_per_stream_and_chunks_split_and_merge(self, first, second):
        with first:
            ptr = cuda.alloc(2048).ptr
        with second:
            assert cuda.alloc(2048).ptr != ptr
        with first:
            halves = [cuda.alloc(1000), cuda.alloc(1000)]
            assert [half.ptr for half in halves] == [ptr, ptr + 1024]
            assert (pool.used_bytes(), pool.total_bytes()) == (2048, 4096)
            halves.clear()
            assert cuda.alloc(2048).ptr == ptr
        with cuda.Device(1):
            assert pool.total_bytes() == 0

    def test_freeing_blocks_waits_for_the_device(self, first, other_thread):
        with first:
            hold = simulator.hold()
        cupy.empty(4)
        freeing = start_waiting(other_thread, pool.free_all_blocks)
        assert not freeing.done()
        hold.release()
        freeing.result(10)
        assert (pool.total_bytes(), simulator.counts.device_syncs) == (0, 1)

    def test_running_out_collects_garbage_and_leaves_the_device_usable(self):
        simulator.set_memory_limit(4096)
        cycle = [cuda.alloc(4096)]
        cycle.append(cycle)
        assert cuda.Device().mem_info == (0, 4096)
        with pytest.raises(cuda.memory.OutOfMemoryError, match="512 bytes"):
            cupy.ones(1)
        del cycle
        assert cupy.ones(1).item() == 1

    def test_a_pointer_into_freed_memory_faults(self):
        data = cuda.alloc(8)
        dangling = cupy.ndarray(1, float, cuda.MemoryPointer(cuda.UnownedMemory(data.ptr, 8, 0), 0))
        del data
        pool.free_all_blocks()
        dangling.fill(1)
        with pytest.raises(runtime.CUDARuntimeError, match="IllegalAddress"):
            cuda.Device().synchronize()

    def test_threads_and_finalizers_can_all_call_in(self):
        class Cycle:
            def __init__(self, stream):
                self.itself, self.array, self.event = self, cupy.ones(2), stream.record()
                weakref.finalize(self, stream.record)

        def count(_):
            with cuda.Stream(non_blocking=True) as stream:
                total = cupy.zeros(2)
                for _ in range(100):
                    total += Cycle(stream).array
                return total.tolist()

        simulator.reseed(1)
        thresholds = gc.get_threshold()
        gc.set_threshold(5)
        try:
            with ThreadPoolExecutor(4) as executor:
                assert list(executor.map(count, range(4))) == [[100, 100]] * 4
        finally:
            gc.set_threshold(*thresholds)
        gc.collect()
        assert gc.isenabled()
        assert (pool.used_bytes(), simulator.races) == (0, [])


class TestCapture:
    def test_captured_work_runs_only_when_its_graph_is_launched(self, first):
        total = settled([0.0])
        with first:
            first.begin_capture()
            total += 1
            graph = first.end_capture()
            assert total.get() == 0
            graph.launch()
            graph.launch()
            assert total.get() == 2

    def test_a_graph_keeps_no_array_alive(self, first):
        with first:
            first.begin_capture()
            cupy.ones(4)
            graph = first.end_capture()
            bystander = cupy.zeros(4)
            graph.launch()
            assert bystander.get().tolist() == [1] * 4

    def test_a_launched_graph_can_race(self, first, second):
        total = settled([0.0])
        with first:
            first.begin_capture()
            total += 1
            graph = first.end_capture()
        graph.launch(first)
        graph.launch(second)
        assert simulator.races

    @pytest.mark.parametrize("wait", ["synchronize", "record"])
    def test_waiting_invalidates_it(self, first, wait):
        first.begin_capture()
        with pytest.raises(runtime.CUDARuntimeError, match="CaptureUnsupported"):
            getattr(first, wait)()
        with pytest.raises(runtime.CUDARuntimeError, match="CaptureInvalidated"):
            first.end_capture()
        assert not first.is_capturing()

    def test_it_refuses_transfers_cublas_and_the_legacy_stream(self, first):
        x = settled([[1.0]])
        with first:
            first.begin_capture()
            for refused in (x.get, lambda: cupy.asarray([1.0]), lambda: x @ x):
                with pytest.raises(RuntimeError, match="captur"):
                    refused()
            first.end_capture()
        with pytest.raises(RuntimeError, match="legacy"):
            cuda.Stream.null.begin_capture()


class TestFaults:
    def test_a_fault_surfaces_late_and_stays(self, first, second):
        ran = []
        simulator.register_kernel("after", lambda: ran.append(True))
        array = settled([1.0])
        with first:
            simulator.fault()
            cupy.RawKernel("", "after")((1,), (1,), ())
        event = first.record()
        with pytest.raises(runtime.CUDARuntimeError) as caught:
            event.synchronize()
        assert (caught.value.status, simulator.counts.calls_after_fault) == (700, 0)
        assert (runtime.eventQuery(event.ptr), event.done, second.done) == (700, False, False)
        with pytest.raises(cuda.driver.CUDADriverError, match="ILLEGAL_ADDRESS"):
            array += 1
        with pytest.raises(runtime.CUDARuntimeError):
            cuda.Event()
        assert simulator.counts.calls_after_fault == 5
        with cuda.Device(1):
            assert cupy.ones(1).item() == 1
        simulator.reset()
        assert not ran

    def test_a_fault_wakes_a_waiter_on_another_stream(self, first, second, other_thread):
        with first:
            simulator.hold()
        waiting = start_waiting(other_thread, first.synchronize)
        with second:
            simulator.fault(710)
        assert waiting.exception(10).status == 710

    def test_a_gpu_that_depends_on_a_faulted_one_does_not_hang(self, first):
        with first:
            simulator.fault()
        event = first.record()
        with cuda.Device(1), pytest.raises(runtime.CUDARuntimeError, match="IllegalAddress"):
            cuda.Stream.null.wait_event(event)
            cuda.Stream.null.synchronize()

    def test_a_kernel_that_writes_undeclared_faults_with_the_reason(self):
        simulator.register_kernel("sly", lambda x: x.fill(0))
        array = cupy.ones(2)
        cupy.RawKernel("", "sly")((1,), (1,), (array,))
        with pytest.raises(runtime.CUDARuntimeError) as caught:
            array.get()
        assert "read-only" in str(caught.value.__cause__)

    def test_old_objects_survive_a_reset(self, first, other_thread):
        with first:
            simulator.hold()
            array = cupy.ones(2)
        waiting = start_waiting(other_thread, first.synchronize)
        simulator.reset(gpus=1)
        waiting.result(10)
        assert array.get(first).tolist() == [1, 1]
        del array
        assert (pool.used_bytes(), runtime.getDeviceCount(), simulator.races) == (0, 1, [])


class TestArrays:
    @pytest.mark.parametrize("original", UFUNCS.values(), ids=UFUNCS)
    def test_ufuncs_agree_with_numpy(self, original):
        dtype = "f" if any(loop.startswith("f") for loop in original.types) else "h"
        inputs = [np.array([1, 2, 5], dtype), np.array([[2], [4]], dtype)][: original.nin]
        with np.errstate(all="ignore"):
            expected = original(*inputs)
        function = getattr(cupy, original.__name__)
        out = cupy.empty(expected.shape, expected.dtype)
        assert function(*map(cupy.asarray, inputs), out=out) is out
        np.testing.assert_array_equal(out.get(), expected, strict=True)

    @pytest.mark.parametrize(
        "expression",
        [
            "a.T.reshape(-1)",
            "a[::-1, None, ..., 1::2]",
            "a[1, 2, 3]",
            "a[[1, 0], :, [-1, 2]]",
            "a[xp.asarray(1)]",
            "a[:, a[0] > 4]",
            "a[[True, False], 1:, [0, 1]]",
            "a[[]]",
            "a.sum(axis=(0, 2), keepdims=True)",
            "a.astype('b').mean(1)",
            "a.std(axis=0, ddof=1)",
            "a.argmax(keepdims=True)",
            "a[:0].prod()",
            "a[0, 0, 0].max(axis=())",
            "a @ a[0, 0]",
            "a[0, :, 0] @ a",
            "np.float32(2) * a.astype('e') - 1.5",
            "np.int8(3) < a",
            "(a * 1j).imag + a.imag",
            "a.transpose(1, 2, 0)[::2].astype('f')",
            "xp.where(a % 2, a, -1.5)",
            "xp.clip(a, None, 7)",
            "xp.broadcast_to(a[0, 0], (2, 4)).copy()",
            "xp.full_like(a, 2.5)",
            "xp.arange(5, 0, -2, dtype='f')",
            "xp.linspace(0, 1, 5, dtype='f')",
            "xp.eye(2, 3, 1, dtype='b')",
        ],
    )
    def test_expressions_agree_with_numpy(self, expression):
        def evaluate(xp):
            return eval(expression, {"np": np, "xp": xp, "a": xp.arange(24).reshape(2, 3, 4)})

        np.testing.assert_array_equal(evaluate(cupy).get(), evaluate(np), strict=True)

    @pytest.mark.parametrize(
        "statement",
        [
            "a[1] = a[0]",
            "a[:, 1:] = a[:, :-1]",
            "a[0] = xp.ones((1, 1, 4))",
            "a[a > 20] = 0.5",
            "a[[1, 0], :, [3, 1]] = xp.arange(3)",
            "a[..., [True, False, True, False]] += 100",
        ],
    )
    def test_assignments_agree_with_numpy(self, statement):
        arrays = {xp: xp.arange(24).reshape(2, 3, 4) for xp in (np, cupy)}
        for xp, array in arrays.items():
            exec(statement, {"xp": xp, "a": array})
        assert arrays[cupy].tolist() == arrays[np].tolist()
        assert not simulator.races

    @pytest.mark.parametrize(
        ("expression", "expected"),
        [
            ("cupy.arange(3)[[4, -5]]", [1, 1]),
            ("cupy.ones(1) // 0.1", [10]),
            ("cupy.ones(1) % np.inf", [np.nan]),
            ("cupy.asarray([2, 1, -1]) ** -3", [0, 1, -1]),
            ("cupy.reciprocal(cupy.arange(2))", [0, 1]),
            ("cupy.ones(1).clip(np.nan, 5)", [1]),
            ("cupy.arange(2.0).var(ddof=2)", np.nan),
            ("cupy.empty(0).mean()", np.nan),
            ("cupy.ones(1) / 0", [np.inf]),
            ("cupy.arange(0.5, 4, 1.5, dtype=int)", [0, 1, 2]),
        ],
    )
    def test_results_that_differ_from_numpy(self, expression, expected):
        with np.errstate(all="raise"):
            np.testing.assert_array_equal(eval(expression).get(), expected)

    @pytest.mark.parametrize(
        ("statement", "error"),
        [
            ("np.asarray(a)", TypeError),
            ("a + np.ones(2)", TypeError),
            ("np.ones(2) + a", TypeError),
            ("a + np.array(1.0)", TypeError),
            ("a + [1, 2]", TypeError),
            ("a[...] = np.ones(2)", ValueError),
            ("a.flags.writeable", AttributeError),
            ("cupy.errstate", AttributeError),
            ("cupy.add(a, 1, out=a[:1])", ValueError),
            ("cupy.add(a, 1, out=a.astype(int))", TypeError),
            ("cupy.logical_not(a * 1j)", TypeError),
            ("cupy.clip(a * 1j, 0, 1)", TypeError),
            ("cupy.where(True, a, a)", AttributeError),
            ("cupy.where(a, a.astype('b'), 300)", OverflowError),
            ("cupy.empty(1, np.longdouble)", ValueError),
            ("cupy.from_dlpack(np.ones(2))", TypeError),
            ("a[2]", IndexError),
            ("a.set(np.ones(2, 'f'))", TypeError),
        ],
    )
    def test_what_is_refused(self, statement, error):
        with pytest.raises(error):
            exec(statement, {"np": np, "cupy": cupy, "a": cupy.ones(2)})

    def test_any_writer_of_a_repeated_index_may_win(self):
        def winner(seed):
            simulator.reseed(seed)
            array = cupy.zeros(1)
            array[[0, 0]] = cupy.asarray([1, 2])
            return array.item()

        assert set(map(winner, SEEDS)) == {1, 2}

    @pytest.mark.parametrize(
        ("expression", "waits"),
        [("a[a > 0]", 1), ("a.nonzero()", 1), ("bool(a[0])", 1), ("a[[0]]", 0), ("a.sum()", 0)],
    )
    def test_what_makes_the_host_wait(self, expression, waits):
        eval(expression, {"a": cupy.ones(2)})
        assert simulator.counts.host_waits.total() == waits


class TestInterchange:
    @pytest.mark.parametrize("handed_over", [False, True])
    def test_dlpack_orders_the_consumer_on_the_device(self, handed_over, first, second):
        with first:
            array = cupy.arange(4)[::-2]
            capsule = array.__dlpack__(stream=second.ptr if handed_over else -1)
        with second:
            taken = cupy.from_dlpack(capsule)
            assert not simulator.counts.host_waits
            assert (taken.tolist() == [3, 1]) == handed_over
        assert taken.data.ptr == array.data.ptr
        assert bool(simulator.races) != handed_over
        with pytest.raises(ValueError, match="multiple times"):
            cupy.from_dlpack(capsule)

    def test_the_array_interface_names_the_readers_stream_and_the_host_waits(self, first, second):
        class Foreign:
            pass

        foreign = Foreign()
        with first:
            array = cupy.arange(6).reshape(2, 3).T
            foreign.__cuda_array_interface__ = array.__cuda_array_interface__
        assert array.__cuda_array_interface__["stream"] == runtime.streamLegacy
        with second:
            taken = cupy.asarray(foreign)
            assert simulator.counts.host_waits.total() == 1
            assert taken.tolist() == [[0, 3], [1, 4], [2, 5]]
        assert cupy.may_share_memory(taken, array)
        assert not simulator.races


class TestProcesses:
    @pytest.mark.parametrize(
        ("variables", "expected"),
        [
            ({"SIMULATED_GPUS": "3"}, "True 3"),
            ({"SIMULATED_GPUS": "0"}, "False 100"),
            ({"SIMULATED_DRIVER": "missing"}, "False 35"),
        ],
    )
    def test_the_environment_describes_the_machine(self, variables, expected):
        code = """
            import cupy
            try:
                print(cupy.is_available(), cupy.cuda.runtime.getDeviceCount())
            except cupy.cuda.runtime.CUDARuntimeError as error:
                print(cupy.is_available(), error.status)
        """
        assert python(code, **variables) == expected

    def test_a_child_fails_only_if_forked_after_first_use(self):
        code = """
            import os, warnings, cupy
            warnings.simplefilter("ignore", DeprecationWarning)
            for _ in range(2):
                if not os.fork():
                    try:
                        os._exit(int(cupy.zeros(1).item()))
                    except cupy.cuda.runtime.CUDARuntimeError as error:
                        os._exit(error.status)
                print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
                alive_at_exit = cupy.ones(1), cupy.cuda.Stream(), cupy.cuda.Event()
        """
        assert python(code).split() == ["0", "3"]

    def test_it_offers_no_name_that_cupy_lacks(self):
        if importlib.util.find_spec("cupy_backends") is None:
            pytest.skip("needs the real CuPy")
        code = """
            import inspect, cupy as real
            from tests.fakes.gpu import cupy as fake

            def compare(ours, theirs, path):
                for name in dir(ours):
                    value = getattr(ours, name)
                    home = inspect.getmodule(value)
                    if name.startswith("_") or name == "simulator" or "_machine" in str(home):
                        continue
                    is_ours = home is not None and home.__name__.startswith(fake.__name__)
                    if inspect.ismodule(ours) and home is not None and not is_ours:
                        continue  # merely imported
                    if inspect.ismodule(value) and not home.__name__.endswith(f"{path}.{name}"):
                        continue
                    if not hasattr(theirs, name) and not inspect.ismemberdescriptor(value):
                        print(f"{path}.{name}")
                    elif is_ours and (inspect.ismodule(value) or inspect.isclass(value)):
                        compare(value, getattr(theirs, name), f"{path}.{name}")

            fake.cuda.Stream.invented = None
            compare(fake, real, "cupy")
        """
        found = python(code, path=Path(__file__).parents[2]).split()
        assert found == ["cupy.cuda.Stream.invented", "cupy.cuda.stream.Stream.invented"]
