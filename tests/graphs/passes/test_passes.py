"""What is dropped, fused, reused and overlapped, as `explain` tells it and as it happens."""

import re
import threading

import numpy as np
import pytest

import aioflow as af
from aioflow.devices.cpu import jit, memory
from aioflow.graphs.backends import native
from aioflow.tensor.core import blockwise
from aioflow.testing import assert_close
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("aioflow_session")


def test_dead_and_repeated_ops_do_not_run():
    ran = []

    @af.op(shape=lambda x, label: x)
    def noted(x, label):
        ran.append(label)
        return x * 1

    @af.graph
    def function(x):
        af.tanh(noted(x, "dead"))
        before = noted(x, "twice") + noted(x, "twice")
        x += 1
        return before + noted(x, "twice")

    assert_close(function(af.ones(2)), [4.0, 4.0])
    assert ran == ["twice", "twice"]
    assert "8 traced, 2 dead, 1 repeated" in function.explain()


def test_explain_shows_regions_streams_and_bytes(device):
    graph = af.graph(lambda x: af.sum(af.exp(af.sort(x * 2) - 1), axis=1), name="scores")
    assert "not traced yet" in graph.explain()
    text = graph.explain(af.ones((8, 64), dtype=af.float32))
    assert text == graph.explain() and text.startswith("graph scores(float32[8, 64])")
    assert "regions: 3, streams: 1" in text and re.search(f"task 1 on {device}.* stream 0", text)
    assert re.search(r"fused subtract, exp, sum -> float32\[8\]  \(test_passes.py:\d+\)", text)
    assert re.search(r"bytes: 32 returned, 0 between tasks, [24],0\d\d reused", text)


def test_temporaries_take_turns_in_the_same_memory():
    def chain(x):
        for _ in range(20):
            x = x @ x
        return x

    assert "4,096 reused" in af.graph(chain).explain(af.eye(16))


@pytest.mark.parametrize("backend", ["numpy", "native"], indirect=True)
def test_a_large_region_takes_two_cores_and_stores_only_its_results(backend, monkeypatch):
    af.configure(cores=2)
    x = np.random.default_rng(0).random((1000, 1500), np.float32)
    threads, both = set(), threading.Barrier(2, timeout=30)
    parallel_for = native.parallel_for

    def together(piece, count):
        def first_meets_the_other(index):
            if threading.get_ident() not in threads:
                threads.add(threading.get_ident())
                both.wait()
            piece(index)

        parallel_for(first_meets_the_other, count)

    def function(xp, x):
        return xp.sum(xp.tanh(x * x + 1) * x - (x + 2), axis=1)

    tensor = af.asarray(x)
    af.synchronize()
    before = memory.cache.leased_bytes + memory.cache.cached_bytes
    for module in (native, blockwise):
        monkeypatch.setattr(module, "parallel_for", together)
    found = af.graph(lambda x: function(af, x))(tensor).numpy()
    np.testing.assert_allclose(found, function(np, x), rtol=1e-5)
    assert memory.cache.leased_bytes + memory.cache.cached_bytes - before < x.nbytes / 4
    assert len(threads) == 2


def test_independent_branches_overlap_on_the_graphs_own_streams(device):
    af.configure(cores=2)
    both, names = threading.Barrier(2, timeout=30), set()

    @af.op(shape=lambda x: x)
    def meet(x):
        names.add(threading.current_thread().name)
        both.wait()
        return x * 1

    graph = af.graph(lambda x: meet(x + 1) + meet(x + 2), name="forked")
    assert_close(graph(af.ones(2)), [5.0, 5.0])
    assert len(names) == 2 and all("forked" in name for name in names)
    assert "streams: 2" in graph.explain()


def test_native_code_takes_over_at_a_fixed_call_or_at_warmup():
    pytest.importorskip("llvmlite")
    x = af.ones(3_000_000, dtype=af.float32)
    called, warmed = (af.graph(lambda x: af.tanh(x * 2) * x + x * x - 1) for _ in range(2))
    calls = int(re.search(r"NumPy for (\d+) more", called.explain(x))[1])
    for _ in range(calls):
        expected = called(x)
    af.synchronize()
    assert calls > 1 and "native code: NumPy for 0 more" in called.explain()
    assert_close(called(x), expected)
    warmed.warmup(x)
    assert "native code: in use" in called.explain() and "native code: in use" in warmed.explain()


def test_a_compiler_that_fails_leaves_numpy_in_charge(monkeypatch):
    def refuse():
        raise OSError("no executable memory")

    pytest.importorskip("llvmlite")
    monkeypatch.setattr(jit, "_engine", refuse)
    graph = af.graph(lambda x: x * 41 + 1)
    with pytest.warns(RuntimeWarning, match="no executable memory"):
        graph.warmup(af.ones(2))
    assert_close(graph(af.ones(2)), [42.0, 42.0])
    assert "native code: off" in graph.explain()


def test_the_plain_install_needs_no_compiler():
    done = run_python(
        """
        sys.modules["llvmlite"] = None
        graph = af.graph(lambda x: af.sum(x * 2 + 1))
        graph.warmup(af.ones(2))
        print(float(graph(af.ones(2))), graph.explain())
        """
    )
    assert done.stdout.startswith("6.0") and "native code: off" in done.stdout, done.stderr


def test_native_code_may_take_over_while_the_process_exits():
    pytest.importorskip("llvmlite")
    done = run_python(
        """
        graph, x = af.graph(lambda x: x * 2 - x), af.ones(4_000_000, dtype=af.float32)
        af.submit(lambda: [time.sleep(0.001) for _ in iter(af.is_shutting_down, True)], writes=[x])
        for _ in range(30):
            x = graph(x)
        af.submit(lambda x: print(x.mean(), "llvmlite.binding" in sys.modules), x)
        """
    )
    assert (done.stdout, done.stderr) == ("1.0 True\n", "")
