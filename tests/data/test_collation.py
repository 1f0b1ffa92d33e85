"""What samples become, and what happens to those that fail."""

import collections
import dataclasses
import enum
import traceback

import numpy as np
import pytest

import aioflow as af
from aioflow.data import Loader
from tests.data.helpers import Counting, Mapped, leftovers, lists, plain

Pair = collections.namedtuple("Pair", "left right")
Colour = enum.IntEnum("Colour", "RED GREEN")


@dataclasses.dataclass(frozen=True)
class Record:
    size: int

    def __post_init__(self):
        assert isinstance(self.size, int)


def batch_of(*samples, **options):
    (batch,) = Loader(list(samples), len(samples), **options)
    return batch


@pytest.mark.parametrize(
    ("samples", "dtype"),
    [
        ([1, 2], "int64"),
        ([True, False], "bool"),
        ([1, 2.5], "float64"),
        ([1j, 2], "complex128"),
        ([1, 2**63], "uint64"),
        ([Colour.RED, Colour.GREEN], "int64"),
        ([np.float32(1), np.float32(2)], "float32"),
        ([np.int8(1), 300], "int64"),
        ([[1, 2], [3, 4]], "int64"),
        ([[[1.0], [2]], [[3], [4]]], "float64"),
        ([np.array([1], ">i2"), np.array([2], ">i2")], "int16"),
        ([np.array([1], np.uint8), np.array([0.5], np.float32)], "float32"),
        ([np.arange(6.0).reshape(2, 3).T, np.ones((3, 2))], "float64"),
        ([np.empty((0, 2)), np.empty((0, 2))], "float64"),
    ],
)
def test_numbers_and_arrays_are_stacked_without_loss(samples, dtype):
    for ordered in (samples, samples[::-1]):
        batch = batch_of(*ordered, workers=1)
        assert batch.dtype == dtype
        assert plain(batch) == [np.asarray(each).tolist() for each in ordered]


def test_containers_keep_their_form_and_other_things_are_listed():
    def sample(n):
        inner = {"name": f"n{n}", "pair": Pair(np.full(2, n), [np.ones(1), n]), "none": None}
        return dict(sorted(inner.items(), reverse=n == 1)), Record(n), ["tag"] * n

    inner, record, tags = batch_of(*map(sample, range(3)))
    assert list(inner) == ["name", "none", "pair"]
    assert (inner["name"], inner["none"]) == (["n0", "n1", "n2"], [None] * 3)
    assert type(inner["pair"]) is Pair and type(inner["pair"].right) is list
    assert plain(inner["pair"]) == [[[0, 0], [1, 1], [2, 2]], [[[1.0]] * 3, [0, 1, 2]]]
    assert type(record) is Record and plain(record.size) == [0, 1, 2]
    assert tags == [[], ["tag"], ["tag", "tag"]]


def test_torch_datasets_and_pictures():
    torch = pytest.importorskip("torch")
    image = pytest.importorskip("PIL.Image")
    x = torch.arange(6.0, requires_grad=True).reshape(3, 2)
    dataset = torch.utils.data.TensorDataset(x, torch.arange(3), x.bfloat16())
    ((a, b, c),) = Loader(dataset, 3)
    assert (a.dtype, b.dtype, c.dtype) == (af.float32, af.int64, af.float32)
    assert plain((a, b, c)) == [x.tolist(), [0, 1, 2], x.tolist()]

    backwards = torch.utils.data.Subset(dataset, [2, 1, 0])
    sampler = torch.utils.data.SubsetRandomSampler([2])
    assert lists(Loader(sampler, transform=backwards.__getitem__)) == [[[[0, 1]], [0], [[0, 1]]]]

    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 2

        def __iter__(self):
            return (image.new("RGB", (2, 1), (n, 0, 9)) for n in range(2))

    (pictures,) = Loader(Stream(), 2)
    assert pictures.dtype == af.uint8
    assert plain(pictures) == [[[[n, 0, 9]] * 2] for n in range(2)]
    theirs = batch_of(1, 2, collate=torch.utils.data.default_collate)
    assert torch.equal(theirs, torch.tensor([1, 2]))


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (np.ones(3), np.ones(1), r"shape \(1,\), but sample \d has shape \(3,\)"),
        ({"x": Pair(1, [1, 2])}, {"x": Pair(1, [1])}, r"shape \(1,\) at \['x'\]\.right"),
        ({"x": 1}, {"y": 1}, r"the keys \['y'\], but sample \d has the keys \['x'\]"),
        ((1, 2), (1, 2, 3), "a tuple of 3, but"),
        ((1, 2), (1, None), r"None at \[1\]"),
        (1, "one", "a str, but"),
        (-1, 2**70, "an integer that does not fit"),
    ],
)
def test_the_sample_that_differs_is_named(usual, odd, message, place):
    samples = [usual] * 8
    samples[4 + place] = odd
    with pytest.raises((ValueError, OverflowError), match=f"sample {4 + place} has {message}"):
        list(Loader(samples, 4))


def test_a_batch_is_the_callers_own():
    data = np.zeros((4, 2))
    for options in ({}, {"collate": lambda rows: rows[0]}):
        batches = list(Loader(data, 1, **options))
        batches[0] += 1
        assert not data.any() and not batches[1].numpy().any() and batches[0].numpy().all()


def test_a_collate_function_gets_the_samples_and_its_arrays_become_tensors():
    def pad(rows):
        width = max(map(len, rows))
        return {"ids": np.array([row + [0] * (width - len(row)) for row in rows]), "n": [width]}

    batch = batch_of([1], [2, 3], collate=pad)
    assert plain(batch["ids"]) == [[1, 0], [2, 3]] and batch["n"] == [2]
    with pytest.raises(TypeError, match="collating the batch of list that begins with sample 0"):
        batch_of(1, 2, collate=pad, on_error="skip")


def failing_at(*indices, error=KeyError):
    def explode(index):
        if index in indices:
            raise error("no such thing")
        return index

    return explode


@pytest.mark.parametrize("workers", [0, 3])
def test_the_first_failing_sample_is_raised_in_its_turn_with_index_and_traceback(workers):
    loader = Loader(Mapped(20, failing_at(5, 6, 9)), 4, workers=workers)
    batches = iter(loader)
    assert plain(next(batches)) == [0, 1, 2, 3]
    with pytest.raises(KeyError, match="loading sample 5 of Mapped") as caught:
        next(batches)
    assert caught.value.sample_index == 5
    assert "in explode" in "".join(traceback.format_exception(caught.value))
    assert not leftovers() and list(batches) == []
    assert loader.state_dict()["position"] == 4


@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration, GeneratorExit])
def test_a_sample_cannot_end_the_loop_silently(error):
    with pytest.raises(af.InstructionError, match="sample 1"):
        list(Loader(Mapped(3, failing_at(1, error=error))))


def test_a_missing_return_is_a_failure():
    with pytest.raises(TypeError, match="is a `return` missing"):
        list(Loader([1], transform=lambda _: None))


@pytest.mark.parametrize("kind", [Mapped, Counting])
def test_skipped_samples_are_counted_and_reported_in_order(kind):
    reported = []
    for on_error in ("skip", lambda index, error: reported.append((index, type(error)))):
        loader = Loader(kind(7), 2, transform=failing_at(1, 2, 3), on_error=on_error)
        assert lists(loader) == lists(loader) == [[0], [4, 5], [6]]
        assert loader.skipped == 3
    assert reported == [(1, KeyError), (2, KeyError), (3, KeyError)] * 2


def test_an_exit_and_an_iterables_own_failure_are_never_skipped():
    with pytest.raises(SystemExit):
        list(Loader(Mapped(3, failing_at(1, error=SystemExit)), on_error="skip"))
    batches = iter(Loader(map(failing_at(3), range(9)), 2, on_error="skip"))
    assert plain(next(batches)) == [0, 1]
    with pytest.raises(KeyError, match="reading item 3"):
        next(batches)


@pytest.mark.parametrize("kind", [Mapped, Counting])
def test_skipping_never_leaves_a_rank_a_batch_short(kind):
    def rank(number, *bad):
        options = {"on_error": "skip", "rank": number, "world_size": 2}
        return lists(Loader(kind(6), transform=failing_at(*bad), **options))

    assert (rank(0, 2), rank(1, 2)) == ([[0], [3], [4]], [[1], [3], [5]])
    with pytest.raises(KeyError, match="a batch short"):
        rank(0, *range(6))
