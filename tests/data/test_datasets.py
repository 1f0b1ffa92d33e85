"""Async datasets, samplers, stateful streams, and datasets that would silently go wrong."""

import asyncio
import collections
import io
import itertools
import json
import random
import tarfile

import numpy as np
import pytest
import torch

import aioflow as af
import aioflow.torch
from aioflow.data import Loader
from tests.data.helpers import Counting, Mapped, lists, plain


class Remote(Mapped):
    async def __getitem__(self, index):
        return await asyncio.sleep(0, self.load(index))


@pytest.mark.parametrize("kind", [Remote, Mapped, Counting])
async def test_async_samples_load_together(kind):
    async def double(item):
        await together.wait()
        return 2 * item

    together = asyncio.Barrier(6)
    loader = Loader(kind(6), 3, transform=double)
    assert [plain(batch) async for batch in loader] == [[0, 2, 4], [6, 8, 10]]


def test_a_skipped_async_batch_is_made_up_for():
    dataset = Remote(4, lambda index: index // (index != 2))
    assert lists(Loader(dataset, on_error="skip", rank=0, world_size=2)) == [[0], [3]]


def test_getitems_batch_samplers_and_single_samples():
    class Bulk(Mapped):
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    assert lists(Loader(Bulk(5), 3)) == [[3, 3, 3], [2, 2]]
    loader = Loader(range(9), batch_sampler=[[8, 1], [2], [0, 3]])
    assert len(loader) == 3 and plain(next(iter(loader))) == [8, 1]
    loader.load_state_dict(loader.state_dict())
    assert lists(loader) == [[2], [0, 3]]
    assert lists(Loader(np.eye(2), None)) == [[1, 0], [0, 1]]


def test_a_failing_getitems_leaves_the_batch_to_getitem():
    class Bulk(Mapped):
        def __getitems__(self, indices):
            if 4 in indices:
                raise OSError("one of these is damaged")
            return [-index for index in indices]

    assert lists(Loader(Bulk(5), 3)) == [[0, -1, -2], [3, 4]]


@pytest.mark.parametrize("kind", [Mapped, Counting])
def test_uneven_ranks_get_each_sample_once(kind):
    ranks = [lists(Loader(kind(7), 2, rank=r, world_size=3, even=False)) for r in range(3)]
    assert ranks == [[[0, 3], [6]], [[1, 4]], [[2, 5]]]


def test_a_shuffle_buffer_is_seeded_and_resumes():
    whole, loader = (Loader(Counting(20), 4, shuffle_buffer=5, seed=1) for _ in range(2))
    first = plain(next(iter(loader)))
    loader.load_state_dict(loader.state_dict())
    assert (batches := lists(whole)) == [first, *lists(loader)] != lists(whole)
    assert sorted(itertools.chain(*batches)) == list(range(20))


@pytest.mark.parametrize("taken", [1, 3])
def test_a_stream_with_a_state_is_not_read_again(taken):
    class Stream:
        at = 0

        def __iter__(self):
            while self.at < 5:
                read.append(self.at)
                self.at += 1
                yield self.at - 1
            self.at = 0

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    read, loader, resumed = [], Loader(Stream(), 2), Loader(Stream(), 2)
    seen = lists(itertools.islice(loader, taken))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert seen + lists(resumed) == [[0, 1], [2, 3], [4]] and read.count(0) == 1


def test_torch_output_keeps_bfloat16():
    (batch,) = Loader([torch.ones(2, dtype=torch.bfloat16)] * 2, 2, output="torch")
    assert batch.dtype == torch.bfloat16 and batch.tolist() == [[1, 1]] * 2


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.size(0),
        lambda x: x.to("cpu"),
        lambda x: torch.nn.Linear(2, 2)(x),
        lambda x: torch.nn.Conv1d(2, 2, 1)(x),
        lambda x: torch.nn.BatchNorm1d(2)(x),
        lambda x: torch.nn.functional.cross_entropy(torch.ones(2, 2), x),
        lambda x: torch.cat([x, x]),
    ],
)
def test_a_tensor_given_to_torch_by_mistake_says_what_to_do(model):
    with pytest.raises((TypeError, AttributeError), match='output="torch"'):
        model(af.ones((2, 2), dtype="float32"))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_stages_run_in_the_grad_mode_of_their_loop(mode):
    def modes(*_):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    pipeline = af.data.Pipeline([0]).map(modes).flat_map(lambda first: [first, modes()])
    with mode():
        assert list(pipeline) == [modes()] * 2


def test_stages_follow_autocast():
    pipeline = af.data.Pipeline([torch.ones(1, 1)]).map(lambda x: (x @ x).dtype)
    with torch.autocast("cpu", torch.bfloat16):
        assert list(pipeline) == [torch.bfloat16]
    assert list(pipeline) == [torch.float32]


def test_torchs_wrappers_of_an_async_dataset_are_async():
    joined = torch.utils.data.ConcatDataset([Remote(2), Remote(3)])
    assert lists(Loader(torch.utils.data.Subset(joined, [4, 1]), 2)) == [[2, 1]]


def test_a_transform_that_only_returns_a_coroutine_is_refused():
    with pytest.raises(TypeError, match="returned a coroutine"):
        list(Loader(range(2), transform=lambda x: asyncio.sleep(0, x), workers=1))


def test_those_messages_change_nothing_that_works():
    x = af.ones(2, dtype="float32")
    assert type(x.size) is int and (x / x.size).dtype == np.float32 and not hasattr(x, "to")
    assert torch.as_tensor(x).tolist() == torch.from_dlpack(x).tolist() == [1, 1]
    assert torch.zeros(af.asarray(2)).shape == (2,)


def test_a_source_that_is_split_by_rank_is_not_split_again():
    def own_share(world_size=2):
        yield from range(0, 4, world_size)

    sampler = torch.utils.data.DistributedSampler(range(4), 2, 1, shuffle=False)
    assert lists(Loader(sampler, 2, rank=1, world_size=2)) == [[1, 3]]
    theirs = torch.utils.data.DataLoader(range(4), sampler=sampler)
    assert lists(Loader(theirs, None, transform=np.asarray, rank=1, world_size=2)) == [[1], [3]]

    for ours in af.data.Pipeline(sampler), Loader(range(4), None, rank=1, world_size=2):
        assert lists(Loader(ours, 2, rank=1, world_size=2)) == [[1, 3]]

    def wrapped():
        yield from sampler

    for source in own_share, wrapped, wrapped(), af.data.Pipeline(own_share):
        with pytest.warns(RuntimeWarning, match="pass world_size=1"):
            Loader(source, rank=0, world_size=2)


@pytest.mark.parametrize("wrap", [lambda x: x[:0:-1], lambda x: torch.from_numpy(x)[1:]])
def test_workers_map_a_memory_mapped_dataset(tmp_path, wrap):
    np.save(tmp_path / "rows.npy", np.arange(8000).reshape(4, -1))
    rows = wrap(np.load(tmp_path / "rows.npy", mmap_mode="r+"))

    def load(index):
        with open("/proc/self/maps") as maps:
            return int(rows[index, 1]), "rows.npy" in maps.read()

    loader = Loader(range(3), 3, transform=load, workers=1, processes=True)
    assert lists(loader) == [[rows[:, 1].tolist(), [True] * 3]]


def test_a_mapping_keeps_its_class_through_a_loader_and_a_graph():
    (batch,) = Loader([collections.UserDict(ids=np.arange(2))] * 2, 2)
    result = af.graph(lambda x: collections.UserDict(twice=x["ids"] * 2))(batch)
    assert type(batch) is type(result) is collections.UserDict
    assert plain(result["twice"]) == [[0, 2]] * 2


def test_skipping_covers_an_odd_shape_and_names_the_item_but_not_everything_in_silence():
    errors = {}
    loader = Loader(iter([[1], [2, 3], [4]]), 3, on_error=errors.__setitem__)
    assert lists(loader) == [[[1], [4]]] and errors[1].item == [2, 3]
    with pytest.warns(RuntimeWarning, match="skipped 3 of its 3 .*AttributeError"):
        assert lists(Loader(range(3), transform=lambda x: x.typo, on_error="skip")) == []


def test_a_file_that_threads_share_is_a_warning(tmp_path):
    tarfile.open(tmp_path / "a.tar", "w").close()
    with tarfile.open(tmp_path / "a.tar") as archive:
        Loader(Mapped(1, archive.extractfile), workers=1)
        in_memory = tarfile.TarFile(fileobj=io.BytesIO((tmp_path / "a.tar").read_bytes()))
        joined = torch.utils.data.ConcatDataset([Mapped(1, archive.extractfile)])
        for dataset, name in [
            (Mapped(1, archive.extractfile), "a.tar"),
            (torch.utils.data.Subset(joined, [0]), "a.tar"),
            (Mapped(1, collections.OrderedDict(shard=archive)), "a.tar"),
            (Mapped(1, in_memory.extractfile), "in memory"),
        ]:
            with pytest.warns(RuntimeWarning, match=f"share the open file .*{name}"):
                Loader(dataset, workers=2)
        with pytest.warns(RuntimeWarning, match="pass concurrency=1") as caught:
            af.data.Pipeline([]).map(lambda name: archive.extractfile(name).read(), concurrency=2)
        assert caught[0].filename == __file__


@pytest.mark.parametrize("batches", [3, 50])
def test_skipping_most_samples_warns_once_even_in_a_resumed_epoch(batches):
    ragged = Mapped(8 * batches, np.zeros)
    loader = Loader(ragged, 8, on_error="skip", workers=0)
    loader.load_state_dict(loader.state_dict() | {"position": 8})
    with pytest.warns(RuntimeWarning, match=r"skipped \d+ of its .*`collate`") as caught:
        list(loader)
    assert len(caught) == 1


def test_only_what_a_batch_sampler_chose_stands_in_for_a_skipped_batch():
    dataset = Mapped(10, lambda index: index // (index != 7))
    options = {"on_error": "skip", "rank": 0, "world_size": 2}
    assert lists(Loader(dataset, batch_sampler=[[7], [8], [9], [6]], **options)) == [[8], [9]]


@pytest.mark.parametrize("batch", [3, [], [1, -1], [0.5]])
def test_a_batch_that_is_not_a_list_of_indices_is_named(batch):
    with pytest.raises((TypeError, ValueError), match="batch_sampler gives lists") as caught:
        list(Loader(range(9), batch_sampler=[[0], batch]))
    assert str(caught.value).endswith(f"not {batch}")


async def test_a_dataset_cannot_end_or_cancel_the_loop_in_silence():
    async def cancelled(_):
        (future := asyncio.Future()).cancel()
        await future

    async def cancels():
        yield await cancelled(0)

    def stops():
        yield 0
        raise StopAsyncIteration

    for loader, message in [
        (Loader(range(2), transform=cancelled), "sample 0 of range raised CancelledError"),
        (Loader(cancels), "'read cancels' raised CancelledError"),
        (Loader(stops), "'read stops' raised StopAsyncIteration"),
        (Loader([None], on_error=lambda *_: next(iter(()))), "on_error raised StopIteration"),
    ]:
        with pytest.raises(af.InstructionError, match=message):
            [batch async for batch in loader]


def test_an_async_dataset_inside_a_plain_one_is_refused():
    with pytest.raises(TypeError, match="returned a coroutine"):
        list(Loader(Mapped(2, Remote(2).__getitem__)))


def test_an_order_that_ranks_may_not_agree_on_is_a_warning():
    data, ranks = torch.utils.data, {"rank": 0, "world_size": 2}
    Loader(data.RandomSampler(range(4), generator=torch.Generator().manual_seed(0)), **ranks)
    Loader({1, 2}, **ranks)
    unseeded = data.RandomSampler(range(4))
    for options in [
        {"dataset": {"a.jpg", "b.jpg"}},
        {"dataset": unseeded},
        {"dataset": data.WeightedRandomSampler([1, 2], 2, replacement=False)},
        {"dataset": af.data.Pipeline(range(4)).shuffle(4).map(int)},
        {"dataset": af.data.Pipeline(range(4)).map(int, concurrency=2, ordered=False)},
        {"dataset": range(4), "batch_sampler": data.BatchSampler(unseeded, 2, False)},
    ]:
        Loader(**options)
        with pytest.warns(RuntimeWarning, match="another order on each rank") as caught:
            Loader(**options, **ranks)
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("draw", "processes"),
    [(lambda _: af.data.rng().random(), False), (lambda _: random.random(), True)],
)
def test_getitems_does_not_change_a_samples_random_numbers(draw, processes):
    class Single:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return draw(index)

    class Bulk(Single):
        def __getitems__(self, indices):
            return [*map(draw, indices)]

    options = {"seed": 1, "workers": 1, "processes": processes}
    assert lists(Loader(Bulk(), 2, **options)) == lists(Loader(Single(), 2, **options))


def test_a_process_uses_a_getitems_that_draws_nothing():
    class Bulk(list):
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    assert lists(Loader(Bulk(range(3)), 2, workers=1, processes=True)) == [[2, 2], [1]]


def test_a_shuffled_pipeline_resumes_in_a_later_epoch():
    whole, resumed = (Loader(af.data.Pipeline(range(20)).shuffle(9, seed=0), 5) for _ in range(2))
    first_epoch, batches = lists(whole), iter(whole)
    first = plain(next(batches))
    resumed.load_state_dict(whole.state_dict())
    assert lists(resumed) == (rest := [*map(plain, batches)]) and [first, *rest] != first_epoch


@pytest.mark.parametrize(("seeded", "epoch"), [(False, 0), (True, 1)])
def test_resuming_a_sampler_whose_order_may_differ_is_a_warning(seeded, epoch):
    generator = torch.Generator() if seeded else None
    loader = Loader(torch.utils.data.RandomSampler(range(4), generator=generator))
    loader.load_state_dict(state := loader.state_dict() | {"epoch": epoch})
    with pytest.warns(RuntimeWarning, match="another order than when the state was") as caught:
        loader.load_state_dict(state | {"position": 1})
    assert caught[0].filename == __file__


def test_the_state_of_a_loader_that_a_pipeline_reads_ahead_is_a_warning():
    loader = Loader(range(4))
    results = iter(af.data.Pipeline(loader).map(len))
    next(results)
    with pytest.warns(RuntimeWarning, match="ahead of your loop") as caught:
        loader.state_dict()
    assert caught[0].filename == __file__
    assert list(results) == [1] * 3 and loader.state_dict()["epoch"] == 1
    next(iter(loader))
    assert loader.state_dict()["position"] == 1


@pytest.mark.parametrize("state", ["constant", "counts epochs", "missing"])
def test_a_stream_whose_state_is_not_its_position_resumes_by_count(state):
    class Stream:
        epoch = 0

        def __iter__(self):
            self.epoch += state == "counts epochs"
            return iter(range(6))

        def state_dict(self):
            if state == "missing":
                raise NotImplementedError
            return {"epoch": self.epoch, "weights": np.ones(2)}

        def load_state_dict(self, saved):
            self.epoch = saved["epoch"]

    loader, resumed = Loader(Stream(), 2), Loader(Stream(), 2)
    next(iter(loader))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert lists(resumed) == [[2, 3], [4, 5]]


def test_a_batch_of_user_dicts_reaches_submitted_functions_as_arrays():
    (batch,) = Loader([collections.UserDict(x=1)] * 2, 2)
    for submit, kind in (af.submit, np.ndarray), (aioflow.torch.submit, torch.Tensor):
        found = submit(lambda given: (type(given), type(given["x"])), batch).result()
        assert found == (collections.UserDict, kind)
