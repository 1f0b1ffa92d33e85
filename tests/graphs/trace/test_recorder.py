"""What a graph remembers of a function, and how its calls fit among other work."""

import asyncio
import collections
import copy
import dataclasses
import inspect
import threading

import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close

pytestmark = pytest.mark.usefixtures("aioflow_session")

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Layer:
    weight: af.Tensor
    scale: float


def counted(function, **options):
    traces = []

    def counting(*args, **keywords):
        traces.append(None)
        return function(*args, **keywords)

    return af.graph(counting, **options), traces


def test_each_signature_is_traced_once():
    graph, traces = counted(lambda x, scale=1: x * scale)
    ones = af.ones(2)
    calls = [
        (ones, 1), (ones, 2), (ones, 2.0), (ones, True), (ones, 0.0), (ones, -0.0), (ones, np.nan),
        (af.ones(3), 1), (af.ones(2, dtype=af.int8), 1), (af.ones(2, device="cuda"), 1),
    ]  # fmt: skip
    for x, scale in calls * 2:
        found, expected = graph(x, scale), x * scale
        assert (found.dtype, found.device) == (expected.dtype, expected.device)
        assert found.numpy().tobytes() == expected.numpy().tobytes()
    assert len(traces) == len(calls)
    graph(af.ones(4)[::2], 1), graph(np.ones(2), 1)
    assert len(traces) == len(calls)


def test_the_cache_forgets_the_signature_used_longest_ago():
    graph, traces = counted(lambda x: x + 1, cache_size=2)
    for size, total in [(1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4)]:
        assert graph(af.ones(size)).shape == (size,) and len(traces) == total
    assert "2 signature" in repr(graph)


def test_containers_go_in_and_come_out(device):
    @af.graph
    def function(nested, *, layer):
        (a, [b]), pair = nested["first"], nested["second"]
        return {
            "sum": [a + b, (pair.left * layer.weight * layer.scale,)],
            "n": 3,
            "p": Pair(a, None),
        }

    for n in (1.0, 2.0):
        x = af.full(2, n)
        found = function({"first": (x, [x]), "second": Pair(x, "text")}, layer=Layer(x, 3.0))
        (total, (product,)), pair = found["sum"], found["p"]
        assert type(found["sum"]) is list and type(pair) is Pair
        assert (found["n"], pair.right) == (3, None)
        assert_close(af.stack([total, product, pair.left]), [[2 * n] * 2, [3 * n * n] * 2, [n] * 2])


def test_warmup_traces_and_runs_nothing(backend):
    state, random, twin = af.zeros(2), af.random.Generator(1), af.random.Generator(1)

    def step(x):
        state[...] += x * 2
        return random.uniform((2,))

    graph, traces = counted(step)
    graph.warmup(af.ones(2))
    assert_close(state, [0.0, 0.0])
    assert_close(graph(af.ones(2)), twin.uniform((2,)))
    assert_close(state, [2.0, 2.0])
    assert len(traces) == 1


def test_captured_tensors_are_read_at_each_call(backend):
    weights = af.ones(4)
    graph = af.graph(lambda x: x * weights[1:3] + 1)
    found = []
    for _ in range(4):
        found.append(graph(af.ones(2)))
        weights += 1
    assert_close(af.stack(found)[:, 0], [2.0, 3.0, 4.0, 5.0])


def test_arguments_are_updated_in_place_however_they_overlap(device):
    def function(x, y):
        x += y
        return y * 1

    graph = af.graph(function)
    for pick in [(np.s_[:2], np.s_[2:]), (np.s_[::2], np.s_[1::2]), (np.s_[1:3], np.s_[:2])] * 2:
        ours, theirs = af.arange(4.0), np.arange(4.0)
        assert_close(
            graph(ours[pick[0]], ours[pick[1]]), function(theirs[pick[0]], theirs[pick[1]])
        )
        assert_close(ours, theirs)
    with pytest.raises(ValueError, match="read-only"):
        graph(af.broadcast_to(af.ones(1), (2,)), af.ones(2))


def test_random_ops_draw_what_eager_code_would(device):
    def draws(wrap):
        random = af.random.Generator(5)

        def function():
            random.uniform((3,))  # unused, yet it takes its turn
            return random.normal((3,)) + random.permutation(3) + random.integers(0, 9, (3,))

        step = wrap(function)
        return af.stack([step(), random.normal((3,)), step(), step()]).numpy()

    found = draws(af.graph)
    np.testing.assert_allclose(found, draws(lambda function: function))
    assert len(np.unique(found[:, 0])) == 4


def test_collectives_run_in_every_call(device):
    total = af.zeros(2)

    @af.graph
    def step(x):
        af.dist.all_reduce(x * 2, out=total)
        return af.dist.all_gather(total + 1)

    for n in (1.0, 2.0):
        assert_close(af.reshape(step(af.full(2, n)), (2,)), [2 * n + 1] * 2)
        assert_close(total, [2 * n] * 2)


def test_a_call_returns_at_once_and_keeps_its_place_in_the_order(backend, gate):
    x, state = af.ones(2), af.zeros(2)

    @af.graph
    def step(x):
        state[...] += x
        return state * 10

    gate.hold(x)
    before, first = state + 0, step(x)
    x += 1
    state *= 3
    second = step(x)
    gate.open()
    assert_close(af.stack([before, first, second, state])[:, 0], [0.0, 10.0, 50.0, 5.0])


@pytest.mark.parametrize("size", [3, 140_000])
def test_outputs_share_nothing(device, size):
    size = 3 if device == "cuda" else size
    weights = af.ones(size)
    graph = af.graph(lambda x: (x, weights, af.zeros(size), x + 1, x + 1))
    x = af.ones(size)
    outputs = [each for _ in range(3) for each in graph(x)]
    for number, each in enumerate(outputs):
        each += 10 * number
    expected = np.tile([1, 1, 0, 2, 2], 3) + 10 * np.arange(15.0)
    assert_close(af.stack([*outputs, x, weights])[:, -1], [*expected, 1, 1])


def test_overlapping_calls_have_temporaries_of_their_own():
    af.configure(cores=2)
    both_inside = threading.Barrier(2, timeout=30)

    @af.op(shape=lambda x: x)
    def meet(x):
        both_inside.wait()
        return x * 0

    @af.graph
    def function(x):
        kept = x @ x
        return kept + meet(kept[:1] * 1)

    found = [function(af.full((2, 2), n)) for n in (1.0, 2.0)]
    assert_close(af.stack(found)[:, 0, 0], [2.0, 8.0])


async def test_threads_and_tasks_share_one_trace(backend):
    graph, traces = counted(lambda x: af.sum(af.tanh(x * 0) + x))

    def calls(n):
        return [float(graph(af.full(3, float(n)))) for _ in range(20)]

    found = await asyncio.gather(*[asyncio.to_thread(calls, n) for n in range(4)])
    assert found == [[3.0 * n] * 20 for n in range(4)] and len(traces) == 1


@pytest.mark.parametrize(
    "read",
    [
        lambda x: float(x),
        lambda x: 1 if x > 0 else 2,
        lambda x: x.numpy(),
        lambda x: x.item(),
        lambda x: np.asarray(x),
        lambda x: af.nonzero(x[None])[0].shape,
        lambda x: af.submit(print, x),
    ],
)
def test_reading_a_value_is_an_error_that_names_the_line(read):
    with pytest.raises(af.TraceError, match=f"test_recorder.py:{read.__code__.co_firstlineno}"):
        af.graph(read)(af.ones(()))
    assert issubclass(af.TraceError, af.AioflowError)


def test_a_stand_in_that_escapes_has_no_value():
    kept = []
    af.graph(lambda x: kept.append(x + 1))(af.ones(2))
    with pytest.raises(af.TraceError, match="Return it from the function"):
        kept[0].numpy()


def test_a_failed_trace_leaves_eager_code_and_the_graph_usable():
    graph = af.graph(lambda x: x @ af.ones((2, 2)))
    with pytest.raises(ValueError, match="matmul"):
        graph(af.ones(3))
    assert_close(graph(af.ones(2) + 1), [4.0, 4.0])


def test_graphs_nest_and_methods_have_one_for_each_instance():
    double = af.graph(lambda x: x * 2)

    class Model:
        def __init__(self, bias):
            self.bias = af.asarray(bias)

        @af.graph
        def forward(self, x):
            """Its own words."""
            return double(x) + self.bias

    one, two = Model(1.0), Model(2.0)
    found = [each.forward(af.ones(())) for each in (one, two, copy.copy(one))]
    assert_close(af.stack(found), [3.0, 4.0, 3.0])
    assert "fused multiply, add" in one.forward.explain()
    assert one.forward.__doc__ == "Its own words."
    assert list(inspect.signature(one.forward).parameters) == ["x"]


def test_bad_uses_are_named():
    async def coroutine(x): ...

    for make, kind, words in [
        (lambda: af.graph(3), TypeError, "expected a function"),
        (lambda: af.graph(coroutine), TypeError, "plain function"),
        (lambda: af.graph(cache_size=0), ValueError, "cache_size"),
        (lambda: af.graph(lambda x: x)({1}), TypeError, "hashable, which a set is not"),
        (lambda: af.graph(lambda x: x)(collections.deque()), TypeError, "a collections.deque is"),
    ]:
        with pytest.raises(kind, match=words):
            make()
