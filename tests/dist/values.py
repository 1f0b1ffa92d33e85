"""Scenarios: every collective gives NumPy's result. Each runs on every rank."""

import asyncio
import copy
import itertools

import numpy as np

import aioflow as af
from aioflow import dist

DTYPES = "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split()  # noqa: SIM905
UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def inputs(ranks, shape, dtype="f4"):
    """Those of all ranks. Small whole numbers, so that the order of a sum does not matter."""
    drawn = np.random.default_rng(0).integers(0, 4, (2, ranks, *shape))
    return (drawn[0] + 1j * drawn[1] if dtype[0] == "c" else drawn[0]).astype(dtype)


def reduced(op, arrays):
    return arrays.mean(0) if op == "mean" else UFUNCS[op].reduce(arrays, 0, dtype=arrays.dtype)


def same(found, expected):
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=1e-3 if found.dtype == "f2" else 1e-6)


async def every_reduction_of_every_dtype(rank, ranks):
    checks = []
    for op, dtype, length in itertools.product([*UFUNCS, "mean"], DTYPES, (12, 4104)):
        if dtype[0] == "c" and op in ("min", "max"):
            continue
        arrays = inputs(ranks, (length,), dtype)
        expected = reduced(op, arrays)
        checks.append((dist.all_reduce(arrays[rank], op), expected))
        if op in ("sum", "prod") and length > 12:
            checks.append((dist.reduce_scatter(arrays[rank], op), np.split(expected, ranks)[rank]))
    for tensor, expected in checks:
        assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
        same(await tensor, expected)


async def every_collective_on_every_layout(rank, ranks):
    shapes = [(12, 2), (12, 0), (0, 3), (12, 301), (12, 50_001)]
    for shape, strided in itertools.product(shapes, (False, True)):
        arrays = inputs(ranks, shape)
        t = af.asarray(arrays[rank].T.copy()).T if strided else af.asarray(arrays[rank])
        parts = arrays.reshape(ranks, ranks, shape[0] // ranks, shape[1])
        for call, expected in [
            (dist.all_reduce, arrays.sum(0)),
            (dist.all_gather, arrays),
            (dist.reduce_scatter, parts.sum(0)[rank]),
            (dist.all_to_all, parts[:, rank].reshape(shape)),
            (lambda t, **out: dist.broadcast(t, ranks - 1, **out), arrays[-1]),
        ]:
            if strided:
                out = af.zeros(expected.shape[::-1], dtype=af.float32).T
                assert call(t, out=out) is out
            same(await (out if strided else call(t)), expected)
            if expected.shape == shape:
                in_place = copy.copy(t)
                call(in_place, out=in_place)
                same(await in_place, expected)
        same(await t, arrays[rank])


async def odd_sizes_and_scalars(rank, ranks):
    for shape in [(), (1,), (1025,), (131_073,)]:
        arrays = inputs(ranks, shape)
        same(await dist.all_reduce(arrays[rank], "product"), arrays.prod(0))
        same(await dist.all_gather(arrays[rank]), arrays)
    assert await dist.all_reduce(rank + 1) == ranks * (ranks + 1) // 2


async def overlapping_input_and_output(rank, ranks):
    arrays = inputs(ranks, (3001,))
    t = af.asarray(arrays[rank])
    dist.all_reduce(t[:-1], out=t[1:])
    same(await t[1:], arrays.sum(0)[:-1])
    gathered = af.zeros(arrays.shape, dtype=af.float32)
    gathered[rank] = arrays[rank]
    dist.all_gather(gathered[rank], out=gathered)
    same(await gathered, arrays)


async def special_values(rank, ranks):
    for length in (2, 5000):
        large = af.full((length,), 60000, dtype=af.float16)
        assert (await dist.all_reduce(large, "mean") == 60000).all()
        assert (await dist.all_reduce(large) == (np.inf if ranks > 1 else 60000)).all()
        with_nan = af.full((length,), np.nan if rank == ranks - 1 else 1.0)
        assert np.isnan(await dist.all_reduce(with_nan, "max")).all()


async def bfloat16(rank, ranks):
    for length in (12, 4104):
        arrays = inputs(ranks, (length,))
        t = af.asarray(arrays[rank], dtype=af.bfloat16)
        results = [(dist.all_reduce(t, op), reduced(op, arrays)) for op in [*UFUNCS, "mean"]]
        results += [(dist.all_gather(t), arrays), (dist.broadcast(t, 0), arrays[0])]
        if ranks > 1:
            dist.send(t, (rank + 1) % ranks)
            results.append((dist.recv((rank - 1) % ranks), arrays[rank - 1]))
        for tensor, expected in results:
            found = await tensor
            assert found.dtype == af.bfloat16
            same(found.astype("f4"), expected.astype(af.bfloat16).astype("f4"))


async def all_ranks_get_the_same_bits(rank, ranks):
    for length in (100, 100_000):
        noise = np.random.default_rng(rank).normal(size=length).astype("f4")
        sums = await dist.all_gather(dist.all_reduce(noise))
        assert (sums == sums[0]).all()


async def a_shape_that_depends_on_data(rank, ranks):
    t = af.arange(10)
    same(await dist.all_gather(t[t > 6] + rank), np.arange(7, 10) + np.arange(ranks)[:, None])


async def unequal_lengths(rank, ranks):
    for lengths in ([0, 1, 2], [700, 0, 3], [40_000, 900, 0], [0, 0, 0]):
        arrays = [
            np.arange(lengths[r % 3] * 2, dtype="f4").reshape(2, -1).T + r for r in range(ranks)
        ]
        own = af.asarray(arrays[rank].T.copy()).T
        same(await dist.all_concat(own), np.concatenate(arrays))
    t = af.arange(10)
    same(await dist.all_concat(t[t < rank]), np.concatenate([np.arange(r) for r in range(ranks)]))


async def objects(rank, ranks):
    everyone = [{"rank": r, "text": "x" * 9000 * r} for r in range(ranks)]
    assert await dist.all_gather_object(everyone[rank]) == everyone
    for root in (0, ranks - 1):
        assert await dist.broadcast_object(everyone[rank], root) == everyone[root]


async def later_writes_do_not_reach_it(rank, ranks):
    t = af.ones(5000)
    total = dist.all_reduce(t)
    t += 100
    assert (await total == ranks).all()


async def messages_round_a_ring(rank, ranks):
    after, before = (rank + 1) % ranks, (rank - 1) % ranks
    for shape, dtype in [((), "i2"), ((0, 2), "f4"), ((3, 2), "?"), ((300, 400), "f8")]:
        arrays = inputs(ranks, shape, dtype)
        # All wait for two sends before any receives.
        await dist.send(af.asarray(arrays[rank]).T, after)
        await dist.send(arrays[rank], after)
        same(await dist.recv(before), arrays[before].T)
        out = af.zeros(shape, dtype=np.dtype(dtype))
        assert dist.recv(before, out=out) is out
        same(await out, arrays[before])


async def messages_are_matched_by_key(rank, ranks):
    after, before = (rank + 1) % ranks, (rank - 1) % ranks
    second, first = dist.recv(before, key=("b", 1)), dist.recv(before, key="a")
    dist.send(af.full((2000,), 1), after, key="a")
    dist.send(af.full((2000,), 2), after, key=("b", np.int64(1)))
    assert ((await first)[0], (await second)[0]) == (1, 2)


async def a_message_to_itself(rank, ranks):
    t = af.ones(20_000)
    dist.send(t, rank)
    t += 1
    assert (await dist.recv(rank) == 1).all()


async def groups(rank, ranks):
    ends = await dist.new_group(sorted({ranks - 1, 0}, reverse=True))
    alone = dist.new_group([rank])
    assert (await dist.all_gather(rank, group=alone)).tolist() == [rank]
    assert ends.rank == {0: ends.size - 1, ranks - 1: 0}.get(rank)
    if ends.rank is not None:
        assert tuple(await dist.all_gather(rank, group=ends)) == ends.ranks
        assert (await dist.broadcast(af.full((3000,), rank), 0, group=ends) == 0).all()
        await dist.barrier(group=ends)


async def gradients_in_buckets(rank, ranks):
    kinds = [((3, 4), "f4"), ((), "f8"), ((2000,), "f4"), ((0,), "f4"), ((5,), "f2"), ((7,), "f4")]
    arrays = {f"w{index}": inputs(ranks, *kind) for index, kind in enumerate(kinds)}
    gradients = {name: af.asarray(each[rank]) for name, each in arrays.items()}
    means = dist.average_gradients(gradients, bucket_bytes=8100)
    assert list(means) == list(arrays)
    for name, each in arrays.items():
        same(await means[name], each.mean(0))
        same(await gradients[name], each[rank])


async def inside_a_graph(rank, ranks):
    weights = af.zeros(3000)

    @af.graph
    def step(x):
        (mean,) = dist.average_gradients([x * 2])
        weights[...] += mean
        return dist.all_reduce(af.sum(weights), "max") + 1

    for turn in range(1, 4):
        total = step(af.full((3000,), float(rank)))
        between = dist.all_reduce(turn)
        assert (await between, await total) == (turn * ranks, 3000 * turn * (ranks - 1) + 1)
    step.close()


async def across_a_reset(rank, ranks):
    pending = dist.all_reduce(af.ones(3000))
    await pending.ready()
    await af.session().areset(cancel=True)
    assert af.session().stats().threads == 0
    assert (await dist.all_reduce(pending) == ranks**2).all()


async def each_awaiter_gets_its_own_value_as_of_the_await(rank, ranks):
    async def value():
        return await total

    total = dist.all_reduce(np.ones(3))
    waiters = [asyncio.create_task(value()) for _ in range(2)]
    await asyncio.sleep(0)
    total += 1
    first, second = await asyncio.gather(*waiters)
    first += 5
    same(second, [float(ranks)] * 3)
    same(await total, [ranks + 1.0] * 3)


async def a_nan_on_any_rank_wins_max_and_min(rank, size):
    for dtype in (af.float16, af.float32, af.float64):
        rows = np.array([[-1.5 - each, each - 0.5, 3, -np.inf] * size for each in range(size)])
        rows[0, 2], rows[-1, -1] = np.nan, -np.nan
        own = af.asarray(rows[rank], dtype=dtype)
        for op in ("max", "min"):
            expected = getattr(rows, op)(axis=0)
            np.testing.assert_array_equal(await af.dist.all_reduce(own, op=op), expected)
            share = await af.dist.reduce_scatter(own, op=op)
            np.testing.assert_array_equal(share.ravel(), expected.reshape(size, -1)[rank])
