"""A graph follows changes to what its function reads, and refuses the changes it cannot replay."""

import collections
import dataclasses
import functools
import gc
import re
import sys
import types
import weakref

import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close

pytestmark = pytest.mark.usefixtures("aioflow_session")

OFFSET = 0.0


def passed_through(method):
    @functools.wraps(method)
    def wrapper(*args):
        return method(*args)

    return wrapper


def shifted(x):
    return x + OFFSET


class Layer:
    __slots__ = ("weight",)

    def __init__(self, weight):
        self.weight = af.full(2, weight)

    def __call__(self, x):
        return x * self.weight


class Base:
    gain = 1.0

    def forward(self, x):
        return x * self.gain


class Model(Base):
    def __init__(self):
        self.params = {"w": af.ones(2), "steps": 0}
        self.layers = [Layer(2.0), Layer(3.0)]
        self.options = types.SimpleNamespace(axes=(0,), activation=af.tanh)
        self.biases = collections.defaultdict(float, first=af.ones(2))
        self.training, self._rate, self.named0 = True, 0.5, af.ones(2)
        self.host = np.ones(2)
        self.step = self.weight = 0  # unrelated to the attributes of these names that are read
        self.itself = self

    @property
    def rate(self):
        return self._rate

    @passed_through
    def biased(self, x):
        return x + sum(each for each in self.biases.values())

    def forward(self, x):
        x = super().forward(x) * self.itself.params["w"] + self.host
        for layer in self.layers:
            x = layer(x)
        x = self.biased(shifted(x * self.rate if self.training else x))
        x = x + af.sum(self.options.activation(x), axis=self.options.axes)
        return x * getattr(self, "optional", 1.0)


CHANGES = [
    "model.params = {'w': af.full(2, 8.0)}",
    "model.params['w'] = af.full(2, 8.0)",
    "model.params['w'] = 4.0",
    "model.layers[1].weight = af.full(2, 8.0)",
    "model.layers[0] = Layer(5.0)",
    "model.layers.append(Layer(5.0))",
    "model.layers.pop()",
    "model.biases['second'] = af.ones(2)",
    "model.biases['first'] = af.zeros(2)",
    "model.training = False",
    "model._rate = 0.25",
    "model.gain = 2.0",
    "model.optional = 2.0",
    "model.host = np.zeros(2)",
    "model.options.axes = ()",
    "model.options.activation = af.sin",
    "model.itself = Model(); model.itself.params['w'] += 1",
    "vars(model).update(training=False)",
    "monkeypatch.setattr(Base, 'gain', 3.0)",
    "monkeypatch.setattr(module, 'OFFSET', 1.0)",
]
WAYS_TO_REACH = {
    "method": lambda model: af.graph(model.forward),
    "closure": lambda model: af.graph(lambda x: model.forward(x)),
    "partial": lambda model: af.graph(functools.partial(Model.forward, model)),
    "argument": lambda model: functools.partial(af.graph(lambda m, x: m.forward(x)), model),
    "nested": lambda model: af.graph(lambda x, inner=af.graph(model.forward): inner(x)),  # noqa: B008
}


@pytest.mark.parametrize("way", WAYS_TO_REACH)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, way, monkeypatch):
    model, x = Model(), af.asarray([0.125, 0.25])
    graph = WAYS_TO_REACH[way](model)
    before = [graph(x).tolist() for _ in range(2)][-1]
    exec(
        change,
        globals(),
        {"model": model, "monkeypatch": monkeypatch, "module": sys.modules[__name__]},
    )
    assert model.forward(x).tolist() != before
    for _ in range(2):
        assert_close(graph(x), model.forward(x))


def test_rebound_variables_and_computed_names_are_followed():
    weight, holder = af.ones(2), types.SimpleNamespace(w0=af.ones(2))
    graph = af.graph(lambda x: sum(x * weight * getattr(holder, f"w{n}") for n in range(1)))
    assert_close(graph(af.ones(2)), [1.0, 1.0])
    weight = af.full(2, 2.0)
    assert_close(graph(af.ones(2)), [2.0, 2.0])
    holder.w0 = af.full(2, 3.0)
    assert_close(graph(af.ones(2)), [6.0, 6.0])


def test_what_is_not_read_costs_no_trace():
    class Trainer:
        def __init__(self):
            self.last = af.ones(2)
            self.state = {"w": af.ones(2), "step": 0}
            self.optimizer = types.SimpleNamespace(step=af.negative)
            self.step, self.traces, self.log = 0, 0, []

        @af.graph
        def train(self, x):
            self.traces += 1
            self.log.append(x.shape)
            self.last = x * self.state["w"]
            return self.optimizer.step(self.last)

    trainer = Trainer()
    for n in range(1, 5):
        for shape in ((2,), (1, 2)):
            assert af.reshape(trainer.train(af.ones(shape)), -1).tolist() == [-n, -n]
        trainer.step += 1
        trainer.state = {"w": trainer.state["w"], "step": n}
        trainer.state["w"] += 1
    assert trainer.traces == 2


def test_switching_a_flag_back_needs_no_trace():
    model, x = Model(), af.ones(2)
    graph = af.graph(model.forward)
    for n in range(40):
        model.training = n % 2 == 0
        assert_close(graph(x), model.forward(x))
    assert graph._cache.traces == 2


def test_a_count_that_the_function_keeps_is_right_and_warns_once():
    class Averager:
        count = 0

        @af.graph
        def step(self, x):
            self.count += 1
            return x / self.count

    averager, line = Averager(), Averager.step.__wrapped__.__code__.co_firstlineno + 2
    with pytest.warns(RuntimeWarning, match=f"self.count .*test_guards.py:{line}") as told:
        found = [float(averager.step(af.ones(()))) for _ in range(40)]
    assert found == [1 / n for n in range(1, 41)] and len(told) == 1


def test_neither_replaced_weights_nor_the_model_are_kept_alive():
    class Graphed(Model):
        forward = af.graph(Model.forward)

    model = Graphed()
    for shape in ((2,), (1, 2)):
        model.forward(af.ones(shape)).numpy()
    old = weakref.ref(model.params["w"])
    model.params["w"] = af.zeros(2)
    model.forward(af.ones(2)).numpy()
    assert old() is None
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("assignment", ["self.params['w'] = new", "self.params = {'w': new}"])
def test_replacing_a_captured_tensor_is_refused_and_undone(assignment):
    scope = {}
    exec(f"def step(self, x):\n new = self.params['w'] - x\n {assignment}", scope)
    model = Model()
    with pytest.raises(af.TraceError, match=r"self.params\['w'\] at <string>:2 and then replaces"):
        af.graph(types.MethodType(scope["step"], model))(af.ones(2))
    assert_close(model.params["w"], [1.0, 1.0])


class Recurrent:
    def __init__(self):
        self.total, self.hidden, self.mask, self.saved = 0, None, None, None

    def adds_up(self, x):
        self.total += af.sum(x)

    def remembers(self, x):
        self.hidden = x if self.hidden is None else self.hidden + x

    def keeps_no_state(self, x):
        if self.mask is None:
            self.mask = af.arange(2.0)
        return x * self.mask

    def saves_for_later(self, x):
        self.saved = x + 1
        return self.saved * af.arange(2.0)


@pytest.mark.parametrize(("method", "label"), [("adds_up", "total"), ("remembers", "hidden")])
def test_state_that_starts_as_no_tensor_is_refused_and_undone(method, label):
    model = Recurrent()
    with pytest.raises(af.TraceError, match=f"reads self.{label} at .* and then replaces"):
        af.graph(getattr(model, method))(af.ones(2))
    assert vars(model) == vars(Recurrent())


@pytest.mark.parametrize("method", ["keeps_no_state", "saves_for_later"])
def test_an_attribute_that_carries_nothing_between_calls_is_allowed(method):
    graph, eager = af.graph(getattr(Recurrent(), method)), getattr(Recurrent(), method)
    for n in (1.0, 2.0, 3.0):
        assert_close(graph(af.full(2, n)), eager(af.full(2, n)))
    assert graph._cache.traces == 1


@dataclasses.dataclass
class State:
    weight: af.Tensor
    history: list
    extras: dict

    @functools.cached_property
    def doubled(self):
        return self.weight * 2


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda state: setattr(state, "weight", state.weight + 1), r"\.weight"),
        (lambda state: setattr(state, "new", 1), r"\.new"),
        (lambda state: state.history.append(state.weight), r"\.history\[2\]"),
        (lambda state: state.history.reverse(), r"\.history\[0\]"),
        (lambda state: state.extras.update(n=2), r"\.extras\['n'\]"),
        (lambda state: state.extras.pop("n"), r"\.extras\['n'\]"),
    ],
)
def test_a_change_to_a_container_argument_happens_and_is_logged(change, path, caplog):
    ours, named, expected = (
        State(af.ones(2), [af.ones(2), af.zeros(2)], {"n": 1}) for _ in range(3)
    )
    af.graph(change)(ours)
    af.graph(change)(state=named)
    change(expected)
    af.synchronize()
    assert repr(vars(ours)) == repr(vars(named)) == repr(vars(expected))
    words = f"test_guards.py:{change.__code__.co_firstlineno} changes state{path},"
    assert len(re.findall(words, caplog.text)) == 2


def test_a_graph_may_return_the_container_that_it_changed(caplog):
    def step(params, x):
        params["w"] = params["w"] * af.max(x)
        return params

    graph, params = af.graph(step), {"w": af.ones(1)}
    for _ in range(3):
        assert graph(params, af.full(3, 2.0)) is params
    assert params["w"].tolist() == [8] and len(caplog.records) == 1
    assert "runs as eager ops" in graph.explain()
    with pytest.raises(af.TraceError, match=r"changes params\['w'\]"):
        af.graph(step, buckets=af.Bucket("x", axis=0, out_axis=None))(params, af.ones(3))


def test_updates_in_place_through_a_container_are_replayed():
    @af.graph
    def step(state, **options):
        state.weight += state.doubled
        state.history[0] *= options.pop("scale")

    weight, history = af.ones(2), [af.ones(2)]
    for _ in range(2):
        step(State(weight, history, {}), scale=2)
    assert_close(af.stack([weight, *history]), [[9.0, 9.0], [4.0, 4.0]])


def test_updating_a_numpy_argument_warns_once():
    graph = af.graph(lambda x: af.negative(x, out=x))
    graph.warmup(np.ones(2))  # which updates nothing
    with pytest.warns(RuntimeWarning, match="only a copy") as told:
        assert [graph(np.ones(2)).tolist() for _ in range(2)] == [[-1, -1]] * 2
    assert len(told) == 1
