"""Lengths that round up to the same size share a trace, and give the results of eager code."""

import copy
import pickle

import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close

pytestmark = pytest.mark.usefixtures("aioflow_session")


def test_a_growing_sequence_is_masked_by_its_true_length(backend):
    sizes = []

    @af.graph(buckets=af.Bucket("keys", "values", axis=(1, 0), out_axis=(None, -1), length="n"))
    def attend(query, keys, values, n):
        sizes.append(len(values))
        weights = af.softmax(af.where(af.arange(len(values)) < n, query @ keys, -np.inf))
        return weights @ values, weights

    random = np.random.default_rng(0)
    query, keys, values = random.random(3), random.random((3, 9)), random.random((9, 2))
    for n in range(1, 10):
        mixed, weights = attend(af.asarray(query), af.asarray(keys)[:, :n], values=values[:n])
        expected = np.exp(query @ keys[:, :n]) / np.exp(query @ keys[:, :n]).sum()
        assert_close(weights, expected)
        assert_close(mixed, expected @ values[:n])
    assert sizes == [1, 2, 4, 8, 16]


class Decoder:
    def __init__(self):
        self.cache, self.traced = af.zeros((6, 12)), []

    @af.graph(
        buckets=[
            af.Bucket("tokens", "rows", out_axis=0, minimum=2),
            af.Bucket("span", out_axis=None, minimum=4, maximum=12),
        ]
    )
    def step(self, tokens, rows, span):
        self.traced.append((len(tokens), span))
        self.cache[rows["slot"], rows["position"]] = tokens
        seen = af.arange(span) <= rows["position"][:, None]
        return af.sum(af.where(seen, self.cache[:, :span][rows["slot"]], 0), axis=1)


def test_a_padded_batch_writes_only_its_own_rows_of_a_cache(device):
    model, expected = Decoder(), np.zeros((6, 12))
    for position in range(12):
        slots = np.arange(5, position % 5, -1)
        tokens = expected[slots, position] = slots + 10.0 * position
        rows = {"slot": af.asarray(slots), "position": np.full(len(slots), position)}
        assert_close(model.step(af.asarray(tokens), rows, position + 1), expected[slots].sum(1))
    assert_close(model.cache, expected)
    assert sorted(model.traced) == sorted(set(model.traced))
    assert set(model.traced) <= {(size, span) for size in (2, 4, 8) for span in (4, 8, 12)}


def total(x, unused=None):
    return af.sum(x)


async def test_every_way_to_use_a_graph_pads_alike():
    graph = af.graph(total, name="sum", buckets=af.Bucket("x", "unused", out_axis=None, pad=10))
    graph.warmup(af.ones(3))
    assert graph.explain() == graph.explain(af.ones(4)) and "sum(float64[4])" in graph.explain()
    copies = copy.deepcopy(graph), pickle.loads(pickle.dumps(graph)), af.graph(lambda x: graph(x))
    found = [each(af.ones(3)) for each in copies]
    found += [graph(np.ones(3)), await graph.call_async(af.ones(7)), graph(af.ones(0))]
    assert_close(af.stack(found), [13.0, 13.0, 13.0, 13.0, 17.0, 0.0])


@pytest.mark.parametrize("length", [3, 4])
def test_an_update_that_padding_would_lose_is_refused_at_any_length(length):
    @af.graph(buckets=af.Bucket("x", out_axis=None))
    def update(x):
        x += 1

    with pytest.raises(ValueError, match="bucketed argument"):
        update(af.ones(length))


def test_bad_uses_are_named():
    def call(*args, out_axis=0, **options):
        bucket = af.Bucket("x", "y", out_axis=out_axis, **options)
        return lambda: af.graph(lambda x, y=None, n=None: x * 2, buckets=bucket)(*args)

    three = af.ones(3)
    for use, kind, words in [
        (lambda: af.Bucket(out_axis=0), TypeError, "names of one or more parameters"),
        (lambda: af.Bucket("x", axis=(0, 1), out_axis=0), TypeError, "one for each name"),
        (lambda: af.Bucket("x", out_axis="0"), TypeError, "out_axis"),
        (lambda: af.Bucket("x", out_axis=0, length="x"), TypeError, "another parameter"),
        (lambda: af.Bucket("x", out_axis=0, pad="edge"), TypeError, "pad must be a number"),
        (lambda: af.Bucket("x", out_axis=0, minimum=0), ValueError, "minimum"),
        (lambda: af.Bucket("x", out_axis=0, minimum=4, maximum=2), ValueError, "maximum"),
        (lambda: af.graph(buckets={"x": 0}), TypeError, "must be an af.Bucket"),
        (lambda: af.graph(total, buckets=af.Bucket("z", out_axis=0)), TypeError, "parameter 'z'"),
        (call(three, af.ones(2)), ValueError, "3 in x, 2 in y"),
        (call(three, "text"), TypeError, "y is bucketed"),
        (call(-1), ValueError, "below 0"),
        (call(three, axis=1), ValueError, "has no axis 1"),
        (call(three, maximum=2), ValueError, "over the bucket's maximum of 2"),
        (call(three, None, 3, length="n"), TypeError, "the graph passes n"),
        (call(af.ones((3, 5)), out_axis=1), ValueError, "padded size 4 on out_axis 1"),
        (call(three, out_axis=(0, 0)), ValueError, "a tuple of 2 results"),
    ]:
        with pytest.raises(kind, match=words):
            use()
