"""A copy of a model that holds a graph or a batched function answers with its own weights."""

import copy
import functools
import inspect
import pickle

import pytest

import aioflow as af

pytestmark = pytest.mark.usefixtures("aioflow_session")

COPIERS = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x))}
copiers = pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)


@af.graph
def doubled(x):
    return x * 2


@af.batched
def echoed(items):
    return items


class Model:
    def __init__(self):
        self.weight = af.ones(())
        self.graph = af.graph(self.forward, name="named", cache_size=3)
        self.shadowed = af.graph(self.shadowed)
        self.bound = self.decorated
        self.batched = [
            af.batched(self.many, max_wait=0, key=self.kind),
            af.batched(self.later, max_wait=0),
            af.batched(self, max_wait=0),
            af.batched(functools.partial(Model.many, self), max_wait=0),
        ]
        self.shared = doubled, echoed

    def forward(self, x):
        return x * self.weight

    def shadowed(self, x):
        return x * self.weight

    @af.graph
    def decorated(self, x):
        return x * self.weight

    def many(self, items):
        return [float(self.graph(af.asarray(each))) for each in items]

    async def later(self, items):
        return [await (self.weight * each) for each in items]

    def __call__(self, items):
        return self.many(items)

    def kind(self, item):
        return item > 0

    async def answers(self):
        graphs = self.graph, self.shadowed, self.bound, self.decorated
        found = [await each(af.ones(())) for each in graphs]
        return {*map(float, found), *[float(await each(1.0)) for each in self.batched]}


@copiers
async def test_a_copy_has_its_own_weights(copier):
    model = Model()
    assert await model.answers() == {1}
    twin = copier(model)
    twin.weight += 1
    assert (await twin.answers(), await model.answers()) == ({2}, {1})
    assert twin.shared == (doubled, echoed) and "'named'" in repr(twin.graph)
    model.graph.close()
    assert await twin.answers() == {2}


@copiers
async def test_copying_the_callable_takes_its_model_along(copier):
    model = Model()
    graph, batched = copier(model.graph), copier(model.batched[0])
    model.weight += 1
    assert (float(await graph(af.ones(()))), await batched(1.0)) == (1, 1)


async def test_a_shallow_copy_has_its_own_decorated_methods():
    model = Model()
    twin = copy.copy(model)
    twin.weight = af.zeros(())
    assert [float(await each.decorated(af.ones(()))) for each in (model, twin)] == [1, 0]


def test_a_batched_method_still_looks_like_an_async_function():
    batched = Model().batched[0]
    assert inspect.iscoroutinefunction(batched) and batched.__name__ == "many"


async def test_a_stream_is_shared_by_copies_and_not_pickled():
    model = Model()
    with af.Stream() as stream:
        model.batched = [af.batched(model.many, stream=stream, max_wait=0)]
    with pytest.raises(TypeError, match="its stream belongs to this process"):
        pickle.dumps(model.batched)
    assert await copy.deepcopy(model).answers() == {1}
    stream.close()
