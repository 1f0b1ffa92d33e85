"""Batches, seeds, epochs, ranks and saved states."""

import itertools
import json
import random

import numpy as np
import pytest

import aioflow as af
from aioflow.data import Loader
from tests.data.helpers import KINDS, Counting, Mapped, lists, plain


def draw(index):
    return index, af.data.rng().random(), af.data.rng().random()


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("kind", KINDS)
async def test_every_kind_of_dataset_gives_the_same_batches_to_both_loops(kind, workers):
    loader = Loader(kind(7), batch_size=3, workers=workers)
    expected = [[0, 1, 2], [3, 4, 5], [6]]
    assert lists(loader) == expected
    assert [plain(batch) async for batch in loader] == expected
    assert lists(Loader(kind(7), 3, workers=workers, drop_last=True)) == expected[:2]
    assert lists(Loader(kind(0), 3, workers=workers)) == []


def test_arrays_tensors_and_generator_functions_are_datasets():
    rows = np.arange(6).reshape(3, 2)

    def generate():
        yield from rows

    async def agenerate():
        for row in rows:
            yield row

    for dataset in (rows, af.asarray(rows), dict(enumerate(rows)), generate, agenerate):
        loader = Loader(dataset, 2)
        assert lists(loader) == lists(loader) == [[[0, 1], [2, 3]], [[4, 5]]]


def test_an_iterator_is_read_only_once():
    loader = Loader(iter(range(3)), 2)
    assert lists(loader) == [[0, 1], [2]]
    with pytest.raises(RuntimeError, match="only once"):
        iter(loader)


def test_length():
    assert len(Loader(range(7), 3)) == 3
    assert len(Loader(range(7), 3, drop_last=True)) == 2
    assert len(Loader({1, 2, 3}, 2)) == 2
    with pytest.raises(TypeError, match="Counting has no length"):
        len(Loader(Counting(3)))


def test_a_seed_fixes_order_and_numbers_for_any_workers_and_epochs_differ():
    def epochs(seed=5, **options):
        loader = Loader(Mapped(40, draw), 8, shuffle=True, seed=seed, **options)
        return [[row for b in lists(loader) for row in zip(*b, strict=True)] for _ in range(2)]

    first, second = epochs(workers=0)
    assert epochs(workers=1) == epochs(workers=5, prefetch=4) == [first, second]
    assert sorted(row[0] for row in first) == sorted(row[0] for row in second) == list(range(40))
    assert [row[0] for row in first] != [row[0] for row in second]
    numbers = [x for row in first + second + epochs(seed=6)[0] for x in row[1:]]
    assert len(set(numbers)) == 240
    assert epochs(seed=None) != epochs(seed=None)


def test_a_samples_numbers_do_not_depend_on_batch_size_order_or_rank():
    def numbers(**options):
        batches = lists(Loader(Mapped(12, draw), seed=1, **options))
        return {row for batch in batches for row in zip(*batch, strict=True)}

    assert numbers() == numbers(batch_size=5, shuffle=True) > numbers(rank=1, world_size=2)


def test_an_iterable_its_transform_and_collate_have_numbers_of_their_own():
    def generate():
        for _ in range(4):
            yield af.data.rng().random()

    def loader(workers):
        return Loader(
            generate,
            2,
            seed=0,
            workers=workers,
            transform=lambda x: [x, af.data.rng().random()],
            collate=lambda rows: np.append(rows, af.data.rng().random()),
        )

    assert lists(loader(0)) == lists(loader(3))
    assert len(np.unique(lists(loader(1)))) == 10


def test_threads_leave_the_global_generators_alone():
    before = random.getstate(), np.random.get_state()[1].tolist()
    lists(Loader(Mapped(4, draw), shuffle=True, seed=0))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert draw(0) != draw(0)  # outside a loader


@pytest.mark.parametrize("kind", [Mapped, Counting])
def test_ranks_get_equally_many_batches_and_repeat_as_little_as_they_can(kind):
    rng = random.Random(0)
    for _ in range(40):
        length, size, world = rng.randrange(25), rng.randint(1, 4), rng.randint(1, 5)
        options = {"drop_last": rng.random() < 0.3, "shuffle": kind is Mapped, "workers": 0}
        ranks = [
            Loader(kind(length), size, rank=r, world_size=world, **options) for r in range(world)
        ]
        batches = [lists(loader) for loader in ranks]
        assert {len(each) for each in batches} == {
            len(
                Loader(
                    range(length), size, rank=0, world_size=world, drop_last=options["drop_last"]
                )
            )
        }
        seen = [index for each in batches for batch in each for index in batch]
        rest = length % (size * world)
        if options["drop_last"]:
            assert len(seen) == len(set(seen)) == length - rest
        else:
            assert set(seen) == set(range(length))
            assert len(seen) == length + (world - rest if 0 < rest < world else 0)


def test_the_launcher_gives_the_default_rank(monkeypatch):
    monkeypatch.setenv("PMI_RANK", "1")
    monkeypatch.setenv("PMI_SIZE", "2")
    assert lists(Loader(range(4), 2)) == [[1, 3]]
    assert lists(Loader(range(4), 2, world_size=1)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("taken", [0, 1, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_a_state_resumes_where_the_loop_stood(kind, taken):
    def new(**options):
        return Loader(kind(11), 3, shuffle=kind is Mapped, transform=draw, **options)

    reference = new(seed=3)
    _, second, third = (lists(reference) for _ in range(3))
    loader = new(seed=3)
    lists(loader)
    assert lists(itertools.islice(loader, taken)) == second[:taken]
    resumed = new(workers=3)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert resumed.epoch == 1
    resumed.set_epoch(1)
    assert lists(resumed) == second[taken:]
    assert resumed.epoch == resumed.state_dict()["epoch"] == 2
    assert lists(resumed) == lists(loader) == third


def test_a_state_suits_other_batch_sizes_and_ranks():
    loader = Loader(range(20), 4, shuffle=True, rank=0, world_size=2)
    other = Loader(range(20), 4, shuffle=True, rank=1, world_size=2)
    seen = plain(next(iter(loader))) + plain(next(iter(other)))
    assert loader.state_dict() == other.state_dict()
    alone = Loader(range(20), 5, shuffle=True)
    alone.load_state_dict(loader.state_dict())
    assert sorted(itertools.chain(seen, *lists(alone))) == list(range(20))


def test_set_epoch_repeats_an_epoch():
    loader = Loader(range(30), 30, shuffle=True)
    first = lists(loader)
    loader.set_epoch(0)
    assert lists(loader) == first != lists(loader)


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    loader = Loader(range(9), 2)
    next(iter(loader))
    state = loader.state_dict()
    for other, message in [
        (Loader(range(8)), "length=9"),
        (Loader(range(9), shuffle=True), "shuffle=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
    for bad in ({}, state | {"epoch": -1}, state | {"position": 10}, state | {"seed": "1"}, "{}"):
        with pytest.raises((TypeError, ValueError), match="state"):
            loader.load_state_dict(bad)
    assert loader.state_dict() == state
    short = Loader(Counting(1))
    short.load_state_dict(state | {"length": None})
    with pytest.raises(ValueError, match="resumes at item 2, but Counting ended after 1"):
        lists(short)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (3, {}, "got int"),
        ("photos/", {}, "a path or text"),
        (Mapped, {}, "is a class"),
        ({"x": [1]}, {}, "its keys are 0, 1, 2"),
        (Counting(1), {"shuffle": True}, "no indices to shuffle"),
        ([1], {"batch_size": 0}, "batch_size must be at least 1"),
        ([1], {"batch_size": 2.0}, "batch_size must be an integer"),
        ([1], {"workers": -1}, "workers must be at least 0"),
        ([1], {"seed": -1}, "seed must be at least 0"),
        ([1], {"processes": 4}, "processes must be True or False"),
        ([1], {"on_error": "ignore"}, "on_error is"),
        ([1], {"transform": 1}, "transform must be a plain function"),
        ([1], {"rank": 2, "world_size": 2}, "rank must be below"),
        ([1], {"world_size": 2}, "give rank too"),
        ([1], {"device": "gpu"}, "unknown device"),
    ],
)
def test_bad_arguments_are_named(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader(dataset, **options)
