"""A copy of a model that holds a graph, op or batched function answers with its own weights."""

import copy
import functools
import inspect
import pickle
import threading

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


class Scaler:
    def __init__(self):
        self.factor, self.rows = 1.0, 1
        self.ops = [
            af.op(self.scale),
            af.op(self, shape=self.shape, dtype=af.float64),
            af.op(functools.partial(Scaler.scale, self)),
        ]

    def scale(self, x):
        return x.repeat(self.rows) * self.factor

    __call__ = scale

    def shape(self, x):
        return (self.rows,)


@copiers
def test_a_copy_has_its_own_ops(copier):
    model = Scaler()
    twin, alone = copier(model), copier(model.ops[0])
    twin.factor, twin.rows = 5.0, 2
    assert [each(af.ones(1)).tolist() for each in twin.ops] == [[5, 5]] * 3
    assert [each(af.ones(1)).tolist() for each in model.ops] == [[1]] * 3
    model.factor = 3.0
    assert alone(af.ones(1)).tolist() == [1] and alone.__name__ == "scale"


def test_an_op_of_a_partial_has_a_name():
    assert isinstance(af.op(functools.partial(abs)).__name__, str)


def test_an_op_of_something_that_cannot_be_copied_is_shared():
    kernel = Scaler()
    kernel.lock = threading.Lock()
    assert copy.deepcopy(kernel.ops) == kernel.ops
    with pytest.raises(TypeError, match="lock"):
        copy.deepcopy([kernel.ops, kernel])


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
