"""A replaced weight or method is noticed through decorators, containers and operators."""

import collections
import contextlib
import functools
import types

import numpy as np
import pytest

import aioflow as af

pytestmark = pytest.mark.usefixtures("aioflow_session")


@contextlib.contextmanager
def nothing():
    yield


class Model:
    def __init__(self):
        self.w = af.ones(())

    @af.errstate(all="ignore")
    def quiet(self, x):
        return x * self.w

    @staticmethod
    @np.errstate(all="ignore")
    @nothing()
    def stacked(model, x):
        return x * model.w

    @contextlib.contextmanager
    def lent(self):
        yield self.w

    @functools.singledispatchmethod
    def dispatched(self, x):
        raise NotImplementedError

    @dispatched.register
    def _(self, x: af.Tensor):
        return x * self.w

    def __sub__(self, other):
        return self.w - other

    def __radd__(self, other):
        return self.w + other

    def __neg__(self):
        return -self.w


@functools.singledispatch
def overloaded(x, model):
    raise NotImplementedError


overloaded.register(af.Tensor, lambda x, model: x * model.w)


def borrows(model, x):
    with model.lent() as w:
        return x * w


@pytest.mark.parametrize(
    "function",
    [
        Model.quiet,
        borrows,
        lambda model, x: model.quiet(x),
        lambda model, x: model.stacked(model, x),
        lambda model, x: model.dispatched(x),
        lambda model, x: overloaded(x, model),
        lambda model, x: x * (model - 0),
        lambda model, x: x * (0 + model),
        lambda model, x: x * -(-model),  # noqa: B002
    ],
)
def test_decorators_and_operators_are_followed(function):
    model = Model()
    graph = af.graph(types.MethodType(function, model))
    assert graph(af.ones(())).item() == 1
    model.w = af.full((), 7.0)
    assert [graph(af.ones(())).item() for _ in range(2)] == [7, 7]
    assert graph._cache.traces == 2


class Forwarding(collections.UserDict):
    def __getitem__(self, key):
        return super().__getitem__(key)


def sharing(kind, data):
    container = kind()
    container.data = data
    return container


CONTAINERS = {
    "UserDict": functools.partial(sharing, collections.UserDict),
    "subclass": functools.partial(sharing, Forwarding),
    "ChainMap": lambda data: collections.ChainMap({}, data),
    "proxy": types.MappingProxyType,
    "long": lambda data: data.update(dict.fromkeys(range(300), 0)) or data,
}


@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.parametrize("fetch", [lambda p: p["w"], lambda p: sum(p.values())])
def test_items_of_other_mappings_are_followed(kind, fetch):
    data = {"step": 0, "w": af.ones(())}
    params = CONTAINERS[kind](data)
    graph = af.graph(lambda x: x * fetch(params))
    assert graph(af.ones(())).item() == 1
    data["w"] = af.full((), 7.0)
    assert [graph(af.ones(())).item() for _ in range(2)] == [7, 7]
    assert graph._cache.traces == 2


def test_only_the_items_that_are_read_count():
    weights, options = collections.UserList([af.ones(())]), collections.UserDict(rate=1, step=0)
    graph = af.graph(lambda x: x * weights[0] * options["rate"])
    graph(af.ones(()))
    options["step"] += 1
    assert graph(af.ones(())).item() == graph._cache.traces == 1
    weights[0] = af.full((), 7.0)
    assert graph(af.ones(())).item() == 7


@pytest.mark.parametrize(
    "change",
    [
        "model.act = lambda x: x * 7",
        "model.shared = lambda x: x * 7",
        "Base.act = lambda self, x: x * 7",
        "Derived.act = lambda self, x: x * 7",
        "Base.shared = classmethod(lambda cls, x: x * 7)",
        "Base.static = staticmethod(lambda x: x * 7)",
        "Base.__call__ = lambda self, x: x * 7",
    ],
)
def test_a_replaced_method_is_noticed(change):
    class Base:
        shared = classmethod(lambda cls, x: x)
        static = staticmethod(lambda x: x)

        def act(self, x):
            return x

        __call__ = act

    class Derived(Base):
        pass

    model = Derived()
    graph = af.graph(lambda x: model(model.act(model.shared(Derived.static(x)))))
    assert [graph(af.ones(())).item() for _ in range(2)] == [1, 1]
    exec(change, {"model": model, "Base": Base, "Derived": Derived})
    assert [graph(af.ones(())).item() for _ in range(2)] == [7, 7]
    assert graph._cache.traces == 2


def test_a_container_that_is_stored_into_and_also_read_is_followed():
    layers = [types.SimpleNamespace(params={"w": af.ones(()), "bias": 0})]

    @af.graph
    def forward(x):
        for layer in layers:
            layer.params["bias"] = 0
            x = x * sum(dict(layer.params).values())
        return x

    forward(af.ones(()))
    layers[0].params["w"] = af.full((), 7.0)
    assert forward(af.ones(())).item() == 7


def test_what_an_op_reads_costs_no_trace():
    options = types.SimpleNamespace(factor=1.0)
    graph = af.graph(lambda x, scale=af.op(lambda x: x * options.factor): scale(x))  # noqa: B008
    graph(af.ones(())).item()
    options.factor = 7.0
    assert (graph(af.ones(())).item(), graph._cache.traces) == (7, 1)
