"""A graph gives back its threads, streams and memory, however it ends."""

import gc
import os
import subprocess
import sys
import threading
import weakref

import pytest

import aioflow as af
from aioflow import devices
from aioflow.runtime import locked, threads_of
from aioflow.runtime.execution.worker import departing
from aioflow.testing import assert_close
from tests.support import LIMIT, SIMULATOR_PATH, python_command, run_python

SIZE = 256


def held(device):
    """The threads of graphs and the live bytes, once all that is ending has ended."""
    af.synchronize()
    gc.collect()
    for worker in locked(lambda: [*threads_of(), *departing]):
        if worker.dismissed:
            worker.join(LIMIT)
    owned = sum(worker.queue.owner == "graph" for worker in threads_of())
    return owned, devices.find(device)._memory()[0]


def with_temporaries(x):
    return af.sum(af.concat([x, x]).T @ af.concat([x, x]))


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_resources_go_once_the_calls_in_flight_have_finished(device, gate, ending):
    x = af.ones((SIZE, SIZE))
    with af.Stream(device):
        expected = float(with_temporaries(x))
    before = held(device)
    graph = af.graph(with_temporaries)
    assert float(graph(x)) == expected
    during = held(device)
    assert during[0] > before[0] and during[1] >= before[1] + x.size * 8
    gate.hold(x)
    pending = graph(x)
    if ending == "close":
        graph.close()
        with pytest.raises(af.ClosedError, match="with_temporaries"):
            graph(x)
    else:
        del graph
    gate.open()
    assert float(pending) == expected
    del pending
    assert held(device) == before


def test_dropping_needs_no_garbage_collection_and_frees_what_was_captured(backend):
    class Model:
        weights = None

        @af.graph
        def forward(self, x):
            return x * self.weights + 1

    model = Model()
    model.weights = af.ones(2)
    model.forward(af.ones(2)).numpy()
    gone = weakref.ref(model.forward._cache.resources)
    gc.disable()
    try:
        del model
        assert gone() is None
    finally:
        gc.enable()


def test_5000_graphs_leave_the_thread_count_where_it_began(aioflow_session):
    x = af.ones(2)
    before, descriptors = threading.active_count(), len(os.listdir("/proc/self/fd"))
    for n in range(5000):
        last = af.graph(lambda x, n=n: x + n)(x)
    assert_close(last, [5000.0, 5000.0])
    held("cpu")
    assert threading.active_count() <= before + aioflow_session.options.cores  # the pool's own
    aioflow_session.reset()
    assert threading.active_count() <= before and len(os.listdir("/proc/self/fd")) <= descriptors


def test_thousands_of_steps_leave_memory_flat(backend):
    state, x = af.zeros(8), af.ones(8)

    @af.graph
    def step(x):
        state[...] += x * 2
        return state[0] + 1

    def run(steps):
        for _ in range(steps // 100):
            float([step(x) for _ in range(100)][-1])
        if simulator := sys.modules.get("cupy.simulator"):
            simulator.nvtx_ranges.clear()
        return held(x.device)[1], sys.getallocatedblocks()

    steps = 4000 if backend == "cuda" else 10_000  # the simulator is slow
    before, after = run(300), run(steps)
    assert after[0] == before[0] and after[1] < before[1] + 3000  # less than an object a step
    assert float(state[0]) == 2 * (300 + steps)


def test_a_graph_works_across_a_reset(backend, aioflow_session):
    state = af.zeros((SIZE, SIZE))

    @af.graph
    def step():
        state[...] += 1
        return af.concat([af.concat([state[:99] * 2 + 1])[::-1]])[0, 0] * 1

    for turn in range(2):
        live = held(state.device)[1]
        assert [float(step()) for _ in range(3)] == [6 * turn + n for n in (3.0, 5.0, 7.0)]
        aioflow_session.reset()
        assert held(state.device) == (0, live) and not aioflow_session.stats().streams


STEP = """
    weights = af.ones((4, 4))

    @af.graph
    def step(x):
        for _ in range(4):
            x = af.tanh(x @ weights * 0) + x
        return af.sum(x)

    x = af.ones((4, 4))
    step.warmup(x)
    assert [float(step(x)) for _ in range(3)] == [16] * 3
"""


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_graph_and_session_may_die_in_either_order(device):
    source = f"""
    def after_the_session():
        assert af.is_shutting_down() and float(last) == 16
        try:
            step(x)
        except af.ClosedError:
            step.close()
            print("closed with", threading.active_count(), "thread")
    {STEP}
    dropped = af.graph(lambda x: x * 2)
    af.submit(lambda y: print("in flight", float(y.sum())), dropped(x))
    del dropped
    last = step(x)
    last = float(last)
    step(x)
    """
    # Handlers run last first, so this one runs once the session has closed.
    first = "import atexit; atexit.register(lambda: after_the_session())\n"
    *command, program = python_command(source)
    env = os.environ | {"AIOFLOW_DEVICE": device, "PYTHONPATH": SIMULATOR_PATH}
    done = subprocess.run([*command, first + program], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("in flight 32.0\nclosed with 1 thread\n", "")
    assert done.returncode == 0


def test_a_forked_child_uses_its_parents_graph_on_threads_of_its_own():
    done = run_python(
        f"""
    import cupy, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    af.configure(device="cuda")
    {STEP}
    on_gpu = step
    af.configure(device="cpu")
    {STEP}
    if not (child := os.fork()):
        fresh = af.graph(lambda x: af.sum(x * 3))
        fresh.warmup(x)
        on_gpu.close()
        print(float(step(x)), float(fresh(x)), cupy.simulator.counts.graphs_alive, flush=True)
        sys.exit()
    print(os.waitpid(child, 0)[1], float(step(x)))
    """,
        env={"PYTHONPATH": SIMULATOR_PATH},
    )
    assert (done.stdout, done.stderr) == ("16.0 48.0 1\n0 16.0\n", "")


def test_after_a_gpu_fault_a_graph_fails_and_makes_no_further_call():
    done = run_python(
        f"""
    import cupy
    {STEP}
    af.submit(cupy.simulator.fault, writes=[x])
    for _ in range(2):
        try:
            float(step(x))
        except af.DeviceError:
            print("failed")
    before = cupy.simulator.counts.calls_after_fault
    step.close()
    print(cupy.simulator.counts.graphs_alive, cupy.simulator.counts.calls_after_fault - before)
    """,
        env={"AIOFLOW_DEVICE": "cuda", "PYTHONPATH": SIMULATOR_PATH},
    )
    assert done.stdout == "failed\nfailed\n1 0\n", done.stderr
