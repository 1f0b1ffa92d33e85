"""Every function of the array library gives in a graph what it gives eagerly, or is refused."""

import os
import random
import warnings

import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close
from tests.tensor.standard import CALLS, Draw
from tests.tensor.test_standard import BLOCKING, REFUSALS, converted, find, parts

COMPARED = int(os.environ.get("AIOFLOW_TEST_CALLS", "1"))
PARTS = 6  # a GPU takes 0.25 s to compile each of 300 kernels, and a test has a time limit
NEEDING_VALUES = set(BLOCKING)
BEYOND_THE_STANDARD = {
    "einsum": lambda x: af.einsum("ij,kj->ik", x, x) + af.einsum("ij->", x),
    "log_softmax": lambda x: af.log_softmax(x, axis=0),
    "topk": lambda x: tuple(af.topk(x, 2)),
    "pad": lambda x: af.pad(x, ((1, 0), (0, 2))),
    "relu": lambda x: af.relu(x).astype(af.float16),
    "methods": lambda x: (x.T.reshape(-1).sum(), x.round(1), x.clip(-1, 1).mean()),
    "ndarray operands": lambda x: (np.arange(4.0) * x, np.add(x, np.ones(4))),
    "masks": lambda x: (af.tanh(x[x > 0] * 2)[::-1], af.sum(x[x[:, 0] < 9], axis=0)),
    "copies": lambda x: (af.asarray(x, copy=True), x.to_device("cpu") + 1),
}


def values(function, *arguments):
    found = parts(function(*arguments))
    return [each.numpy() if isinstance(each, af.Tensor) else each for each in found]


def assert_same(found, expected, label):
    for one, other in zip(found, expected, strict=True):
        if not isinstance(other, np.ndarray):
            assert repr(one) == repr(other), label
        elif other.dtype.kind in "fc":
            limit = 100 * np.finfo(other.dtype).eps
            np.testing.assert_allclose(one, other, limit, limit, err_msg=label, strict=True)
        else:
            np.testing.assert_array_equal(one, other, label, strict=True)


@pytest.mark.parametrize("part", range(PARTS))
def test_the_standard(backend, part):
    warnings.simplefilter("ignore")
    for name in sorted(CALLS.keys() - NEEDING_VALUES)[part::PARTS]:
        source, compared = random.Random(name + backend), 0
        while compared < COMPARED:
            call = CALLS[name](Draw(source, special=True))
            tensors = []
            converted(call, lambda array, tensors=tensors: tensors.append(array))

            def function(tensors, name=name, call=call):
                given = iter(tensors)
                args, keywords = converted(call, lambda _: next(given))
                result = find(af, name)(*args, **keywords)
                return (result * 0 == 2).shape if name.startswith("empty") else result

            try:
                expected = values(function, [*map(af.asarray, tensors)])
            except REFUSALS:
                af.session().reset(cancel=True)
                continue
            compared += 1
            found = values(af.graph(function), [*map(af.asarray, tensors)])
            assert_same(found, expected, f"{name}{call}")


@pytest.mark.parametrize("name", BEYOND_THE_STANDARD)
def test_beyond_the_standard(backend, name):
    x, function = (
        af.asarray(np.random.default_rng(0).normal(size=(3, 4))),
        BEYOND_THE_STANDARD[name],
    )
    graph = af.graph(function)
    for _ in range(3):
        assert_same(values(graph, x), values(function, x), name)


@pytest.mark.parametrize("name", sorted(NEEDING_VALUES))
def test_what_needs_a_value_is_refused(aioflow_session, name):
    with pytest.raises(af.TraceError, match="have no values"):
        af.graph(find(af, name))(af.asarray(1))


@pytest.mark.parametrize("rows", [3, 700])
def test_bfloat16_gives_what_it_does_eagerly(backend, rows):
    def function(x, weights):
        y = af.where(x > 0.1, x * 0.3 + 1, af.maximum(x, -0.5)) / 3
        y[0] += x[1].astype(af.float32)
        exact = y, y.astype(af.float16), y.astype(af.int32), af.nextafter(y, 9), y.argmax(1)
        exact += (y + weights[0].astype(af.float16), (y * 1e39 * 0).astype(af.float64))
        sums = y.sum(), (y * y).mean(1), y.var(0), af.softmax(y), af.gelu(y), y @ weights.T
        return exact + sums

    rng = np.random.default_rng(0)
    given = [af.asarray(rng.normal(size=(n, 400)), dtype=af.bfloat16) for n in (rows, 200)]
    with np.errstate(all="ignore"):
        expected, graph = values(function, *given), af.graph(function)
        for _ in range(3):
            for place, (one, other) in enumerate(zip(values(graph, *given), expected, strict=True)):
                assert one.dtype == other.dtype
                assert_close(one, other, **({"rtol": 0, "atol": 0} if place < 7 else {}))
