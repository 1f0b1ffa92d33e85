"""A function that changes what it reads is right or refused. One that only logs is traced once."""

import collections
import functools
import textwrap
import time
import types

import pytest

import aioflow as af

pytestmark = pytest.mark.usefixtures("aioflow_session")


def note(log, entry):
    log.append(entry)


def stepper(body):
    """A function of `x`, and its `self`."""
    scope = {"af": af, "note": note, "time": time}
    exec(f"def step(self, x, key='k'):\n{textwrap.indent(body, ' ')}", scope)
    model = types.SimpleNamespace(pos=0, first=True, mask=None, cache=af.zeros(4), keys=[])
    model.state, model.counts, model.nested = {}, collections.Counter(), {"k": {"t": 0}}
    model.window = collections.deque([0.0, 0.0], maxlen=2)
    return types.MethodType(scope["step"], model), model


def results(step):
    return [step(af.asarray(float(n))).tolist() for n in range(1, 5)]


@pytest.mark.parametrize(
    "body",
    [
        "pos = self.pos\nself.cache[pos] = x\nself.pos += 1\nreturn self.cache * 1",
        "self.pos += 1; return x / self.pos",
        "if self.first: self.cache = af.arange(2.0); self.first = False\nreturn x * self.cache",
        "if self.first: x = x * 2; self.first = False\nreturn x",
        "n = self.state.get('n', 0) + 1\nself.state['n'] = n\nreturn x / n",
        "self.counts[key] += 1\nreturn x / self.counts[key]",
        "self.state[key] = self.state.get(key, 0) + 1\nreturn x / self.state[key]",
        "own = self.nested[key]\nown['t'] += 1\nreturn x / own['t']",
        "self.keys.append(1.0)\nreturn x * sum(self.keys)",
        "self.keys += [1.0]\nreturn x * sum(self.keys)",
        "self.keys.append(x)\nreturn x * len(self.keys)",
        "self.window.append(1.0)\nreturn x * sum(self.window)",
        "self.pos += 1\nself.keys = [x * 2]\nreturn self.keys[0] / self.pos",
    ],
)
def test_state_in_python_values_is_right(body):
    assert results(af.graph(stepper(body)[0])) == results(stepper(body)[0])


@pytest.mark.parametrize(
    "body",
    [
        "self.keys.append(x)\nreturn af.stack(self.keys)",
        "keys = self.keys\nkeys.append((x, x))\nreturn sum(k for k, _ in keys)",
        "self.keys = self.keys + [x]\nreturn af.stack(self.keys)",
        "self.keys.append(x)\nreturn self.keys[0]",
        "self.keys.append(x)\nreturn self.keys[-2] if self.keys[1:] else x",
        "m = self.state.setdefault('m', af.zeros(()))\nm += x\nreturn m * 1",
        "m = self.state.setdefault(key, af.zeros(()))\nm += x\nreturn m * 1",
        "self.state[key] = self.state.get(key, 0) + x\nreturn self.state[key]",
    ],
)
def test_state_in_new_tensors_is_refused_and_undone(body):
    step, model = stepper(body)
    with pytest.raises(af.TraceError, match=r"reads self\.(keys|state).* in place"):
        af.graph(step)(af.ones(()))
    assert (model.keys, model.state) == ([], {})


@pytest.mark.parametrize(
    "body",
    [
        "self.keys.append(x)\nreturn x",
        "self.keys.append('called')\nreturn x * getattr(self, key + 'x', 2)",
        "log = self.keys\nlog.append('called')\nreturn x",
        "note(self.keys, x)\nreturn x",
        "self.keys.append(0)\nself.pos = self.pos + time.perf_counter()\nreturn x",
        "self.keys += ['called']\nreturn x",
        "self.keys.append(0)\nself.counts[key] += 1\nself.pos = self.pos + 1\nreturn x",
        "self.keys.append(0)\nself.state['n'] = self.state.get('n', 0) + 1\nreturn x",
        "self.keys.clear()\nself.keys.append(x * 2)\nreturn af.stack(self.keys)",
        "self.keys = []\nself.keys.append(x * 2)\nreturn af.stack(self.keys)",
        "if not self.keys: self.keys.append(af.arange(2.0))\nreturn x * self.keys[0]",
        "if self.mask is None: self.mask = af.eye(2)\nnote(self.keys, x)\nreturn x * self.mask",
    ],
)
def test_logs_scratch_lists_and_tables_are_traced_once(body):
    step, model = stepper(body)
    graph = af.graph(step)
    assert results(graph) == results(stepper(body)[0])
    assert (graph._cache.traces, len(model.keys)) == (1, 1)


def test_a_tensor_that_is_only_written_may_be_replaced():
    step, model = stepper("self.cache[...] = x\nself.state['mode'] = 'ran'\nreturn x")
    model.state["mode"] = "ran"
    graph = af.graph(step)
    graph(af.ones(()))
    model.state["other"] = 1
    graph(af.ones(()))
    assert graph._cache.traces == 1
    model.cache = af.zeros(2)
    graph(af.ones(()))
    assert model.cache.tolist() == [1, 1]


def test_a_tensor_that_a_cache_kept_is_refused_with_advice_that_works():
    table = functools.cache(lambda n: af.arange(float(n)))
    graph = af.graph(lambda x: af.sum(x) * table(2))
    graph(af.ones(2))
    with pytest.raises(af.TraceError, match="call the cached function once before"):
        graph(af.ones(3))
    table.cache_clear()
    table(2)
    assert graph(af.ones(3)).tolist() == [0, 3]


@pytest.mark.parametrize(
    "made",
    [
        "af.arange(2.0)",
        "af.asarray([1.0, 2.0])",
        "af.exp(af.eye(3)[1:, ::2].T * 0) @ (self.cache[:2] + 1)",
        "af.tril(af.ones((200, 200)))[1, :3]",
        "af.concat([af.zeros(1), af.linspace(0, 1, 3)])",
    ],
)
def test_a_constant_that_is_made_at_first_use_is_kept(made):
    body = f"if self.first:\n self.mask = {made}\n self.first = False\nreturn x * self.mask"
    (step, model), (plain, expected) = stepper(body), stepper(body)
    graph = af.graph(step)
    assert results(graph) == results(plain)
    assert (graph._cache.traces, model.mask.tolist()) == (2, expected.mask.tolist())
