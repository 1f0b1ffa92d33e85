"""Every function of the array API standard against array-api-strict, on seeded random calls.

Where array-api-strict gives a result we must give the same. Where it and NumPy both refuse a call
we must too. What only NumPy accepts is ours to accept. AIOFLOW_TEST_CALLS sets how many are tried.
"""

import dataclasses
import functools
import inspect
import itertools
import operator
import os
import random
import warnings

import array_api_strict as strict
import numpy as np
import pytest

import aioflow as af
from tests.support import Gate
from tests.tensor.standard import CALLS, ONE_OF_EACH_KIND, Draw

COMPARED = int(os.environ.get("AIOFLOW_TEST_CALLS", "6"))
REFUSALS = (ArithmeticError, IndexError, TypeError, ValueError)

SHAPED_BY_DATA = ("nonzero", "unique", "repeat", "Tensor.__getitem__")
BLOCKING = tuple(f"Tensor.__{name}__" for name in ("bool", "complex", "float", "index", "int"))
NEEDING_A_SHAPE = ("unstack", "Tensor.shape", "Tensor.size")
DECOMPOSITIONS = ("linalg.eig", "linalg.eigh", "linalg.eigvals", "linalg.svd")
# On a GPU it is `floor(x / y)`, whose special values the standard allows as well as NumPy's.
FLOORED = ("floor_divide", "floordiv__")


def find(library, name):
    owner, _, attribute = name.rpartition(".")
    if owner != "Tensor":
        return operator.attrgetter(name)(library)
    if attribute == "__setitem__":
        return lambda x, key, value: operator.setitem(x, key, value) or x
    if name in BLOCKING and attribute != "__index__":
        return {"bool": bool, "complex": complex, "float": float, "int": int}[attribute[2:-2]]
    return getattr(operator, attribute, operator.attrgetter(attribute))


def converted(value, array, dtype=lambda each: each):
    if isinstance(value, dict):
        return {key: converted(item, array, dtype) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(converted(item, array, dtype) for item in value)
    if isinstance(value, (np.ndarray, np.generic)):
        return array(np.array(value))
    return dtype(value) if isinstance(value, np.dtype) else value


def outcome(library, name, call, *conversions):
    args, keywords = converted(call, *conversions)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return find(library, name)(*args, **keywords)
        except REFUSALS as refusal:
            return refusal


@functools.cache
def cases(name, special):
    """Calls with what array-api-strict makes of them, until enough have given a result."""
    source, found, results = random.Random(name), [], 0
    for _ in range(60 * COMPARED):
        call = CALLS[name](Draw(source, special))
        expected = outcome(strict, name, call, strict.asarray, lambda x: getattr(strict, x.name))
        if not isinstance(expected, Exception):
            results += 1
        elif not isinstance(refusal := outcome(np, name, call, np.array), Exception):
            continue
        elif len(found) - results < COMPARED and "keyword" not in str(refusal):
            expected = [expected, refusal]
        else:
            continue
        found.append((call, expected))
        if results == COMPARED:
            return found
    raise AssertionError(f"only {results} valid calls of {name} were drawn")


def with_hermitian_input(name, call, expected):
    """On a GPU, only the spectrum of a real signal has a defined inverse."""
    if name not in ("fft.hfft", "fft.irfft", "fft.irfftn") or isinstance(expected, list):
        return call, expected
    (x,), options = call
    axis = options.get("axes", [options.get("axis", -1)])[-1]
    x = x.copy()
    np.moveaxis(x, axis, 0)[:: max(expected.shape[axis] // 2, 1)] = (
        0  # frequency 0, and the highest
    )
    return ([x], options), outcome(strict, name, ([x], options), strict.asarray)


def check_decomposition(name, result, expected):
    """cuSOLVER chooses signs, phases and the order of `eig`, so compare what those cancel in."""
    ours = [each.numpy() for each in parts(result)]
    theirs = [np.asarray(each) for each in parts(expected)]
    assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
    if name == "linalg.svd":
        k = ours[1].shape[-1]
        found, wanted = (
            u[..., :k] * s[..., None, :] @ vh[..., :k, :] for u, s, vh in (ours, theirs)
        )
    elif name == "linalg.eigvals":  # sums of powers determine them, in any order
        powers = np.arange(1, ours[0].shape[-1] + 1)
        found, wanted = ((x[..., None] ** powers).sum(-2) for (x,) in (ours, theirs))
    else:
        found, wanted = (v * w[..., None, :] @ np.linalg.inv(v) for w, v in (ours, theirs))
    limit = np.sqrt(np.finfo(found.dtype).eps)
    np.testing.assert_allclose(found, wanted, atol=limit * abs(wanted).max(initial=1), rtol=0)
    if name in ("linalg.svd", "linalg.eigh"):
        check_array(name, *[each[name == "linalg.svd"] for each in (ours, theirs)])


def parts(result):
    if dataclasses.is_dataclass(result):
        return list(dataclasses.astuple(result))
    return list(result) if isinstance(result, tuple) else [result]


def check_known_at_issue(name, result, expected):
    for ours, theirs in zip(parts(result), parts(expected), strict=True):
        if isinstance(ours, af.Tensor):
            assert ours._spec.dtype == np.asarray(theirs).dtype and ours._spec.ndim == theirs.ndim
            if ours._spec.shape is not None or not name.startswith(SHAPED_BY_DATA):
                assert ours._spec.shape == theirs.shape


def check_values(name, result, expected, device):
    assert getattr(result, "_fields", None) == getattr(expected, "_fields", None)
    if device != "cpu" and name in DECOMPOSITIONS:
        check_decomposition(name, result, expected)
        return
    if device != "cpu" and name == "nextafter":  # a GPU flushes float32 subnormals, or some of them
        least = np.finfo(np.float32).smallest_normal
        ours, theirs = (
            np.where(abs(x) < least, 0, x) for x in (result.numpy(), np.asarray(expected))
        )
        check_array(name, ours, theirs)
        return
    if name == "unique_inverse":  # which NaN stands for which is not specified
        result, expected = ((x[0], x[0][x[1]]) for x in (result, expected))
    for ours, theirs in zip(parts(result), parts(expected), strict=True):
        if isinstance(ours, np.dtype):
            assert getattr(strict, ours.name) == theirs
        elif not hasattr(theirs, "__array_namespace__"):
            assert type(ours) is type(theirs) and repr(ours) == repr(theirs)
        else:
            check_array(name, ours.numpy(), np.asarray(theirs))


def check_array(name, ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if name.startswith("empty"):
        return
    if name == "unique_values":  # in no particular order
        theirs = np.sort(theirs)
    if ours.dtype.kind not in "fc":
        np.testing.assert_array_equal(ours, theirs)
        return
    rounds = name.startswith(("linalg", "fft")) or name.endswith(("dot", "matmul", "matmul__"))
    limit = 30 * np.finfo(ours.dtype).eps
    scale = abs(theirs[np.isfinite(theirs)]).max(initial=1) if rounds else 0
    np.testing.assert_allclose(ours, theirs, rtol=limit, atol=limit * scale)
    if not rounds and not name.startswith("unique") and ours.dtype.kind == "f":
        np.testing.assert_array_equal(
            np.signbit(ours[theirs == 0]), np.signbit(theirs[theirs == 0])
        )


def check_refused(name, result, refusals, device):
    if not isinstance(result, Exception):  # the mistake is in the values, or in a shape from them
        try:
            for each in parts(result):
                each.numpy()
        except REFUSALS as failure:
            result = failure
        else:
            assert device != "cpu" and "pow" in name, f"{refusals} was not raised"
            return
    kinds = [kind for kind in REFUSALS if any(isinstance(each, kind) for each in refusals)]
    if name.startswith("Tensor.__i") and "shape" in str(result):  # the dtype may be wrong too
        kinds.append(ValueError)
    assert isinstance(result, tuple(kinds)), f"{result!r} is not like {refusals}"


class Inputs:
    """Tensors that are ready, or pending, or pending with lengths that depend on data."""

    def __init__(self, state):
        self.state, self.gate, self.held = state, Gate(), []

    def __call__(self, array):
        tensor = af.asarray(array)
        self.held.append(tensor)
        return tensor

    def ready(self, calls):
        if self.state == "ready" or not self.held:
            af.synchronize()
            return calls
        self.gate.hold(*self.held)
        return hide_lengths(calls) if self.state == "unsized" else calls


def hide_lengths(value):
    if isinstance(value, dict):
        return {key: hide_lengths(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(hide_lengths, value))
    if isinstance(value, af.Tensor) and value.ndim:
        return value[np.ones(len(value), bool)]
    return value


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("aioflow_device", ONE_OF_EACH_KIND, indirect=True)
def test_agrees_with_array_api_strict(name, aioflow_device):
    drawn = cases(name, special=aioflow_device == "cpu" or not name.endswith(FLOORED))
    if aioflow_device != "cpu":
        drawn = [with_hermitian_input(name, *each) for each in drawn]
    function = find(af, name)
    states = ["ready", "pending", "unsized"]
    states = states[: 1 if name in BLOCKING else 2 if name in NEEDING_A_SHAPE else 3]
    if aioflow_device != "cpu" and name not in BLOCKING:
        states.remove("ready")  # a GPU queues every op, whether or not its inputs are ready
    for state in states:
        inputs, results = Inputs(state), []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:  # a call that waited for its inputs would hang here
                for args, keywords in inputs.ready(converted([call for call, _ in drawn], inputs)):
                    try:
                        results.append(function(*args, **keywords))
                    except REFUSALS as refusal:
                        results.append(refusal)
                    call, expected = drawn[len(results) - 1]
                    if state != "unsized" and not isinstance(expected, list):
                        assert not isinstance(results[-1], Exception), results[-1]
                        check_known_at_issue(name, results[-1], expected)
                inputs.gate.open()
                for (call, expected), result in zip(drawn, results, strict=True):  # noqa: B007
                    if isinstance(expected, list):
                        check_refused(name, result, expected, aioflow_device)
                    else:
                        assert not isinstance(result, Exception), result
                        check_values(name, result, expected, aioflow_device)
            except Exception as error:
                error.add_note(f"with {state} inputs: {locals().get('call')}")
                raise
            finally:
                inputs.gate.open()


def standard_functions():
    for prefix, module in [("", strict), ("linalg.", strict.linalg), ("fft.", strict.fft)]:
        for name, function in vars(module).items():
            if inspect.isfunction(function) and not name.startswith("_") and "_flags" not in name:
                owned = name in module.__all__ or name in ("eig", "eigvals")
                yield from [(prefix + name, function)] * owned


def test_every_function_is_tried_and_takes_the_standards_arguments():
    assert af.__array_api_version__ == strict.__array_api_version__
    functions = dict(standard_functions())
    assert len(functions) > 170 and not functions.keys() - CALLS.keys()
    for name, theirs in functions.items():
        ours = inspect.signature(find(af, name)).parameters
        wanted = inspect.signature(theirs).parameters.values()
        for place, each in enumerate(wanted):
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                assert ours[each.name].kind in (each.kind, each.POSITIONAL_OR_KEYWORD), name
                if isinstance(each.default, (int, float, str, type(None))):
                    assert ours[each.name].default == each.default, name
            if each.kind is each.POSITIONAL_OR_KEYWORD:
                assert list(ours)[place] == each.name, name
    members = {name for name in dir(strict.ones(1)) if name[0] != "_" or name.endswith("__")}
    assert members - set(dir(af.Tensor)) <= {
        "__annotations__",
        "__buffer__",
        "__dict__",
        "__slots__",
    }
    assert {name.removeprefix("linalg.") for name in functions if "linalg." in name} <= {
        *af.linalg.__all__
    }
    assert {name for name in functions if "." not in name} <= {*af.__all__}


def test_promotion_agrees_wherever_the_standard_defines_it():
    names = list(af.__array_namespace_info__().dtypes())
    defined = 0
    for first, second in itertools.product(names, repeat=2):
        theirs, ours = ([getattr(xp, first), getattr(xp, second)] for xp in (strict, af))
        try:
            expected = strict.result_type(*theirs)
        except TypeError:
            continue
        defined += 1
        assert getattr(strict, af.result_type(*ours).name) == expected
        assert af.can_cast(*ours) == strict.can_cast(*theirs)
        assert (af.ones((), ours[0]) * af.ones(1, ours[1])).dtype == af.result_type(*ours)
    assert defined == 73


def test_the_inspection_namespace(aioflow_device):
    ours, theirs = af.__array_namespace_info__(), strict.__array_namespace_info__()
    assert ours.capabilities() == theirs.capabilities()
    for kind in [None, "bool", "integral", "numeric", ("signed integer", "complex floating")]:
        assert ours.dtypes(kind=kind).keys() == theirs.dtypes(kind=kind).keys()
    defaults = ours.default_dtypes(device=aioflow_device)
    assert {key: getattr(strict, x.name) for key, x in defaults.items()} == theirs.default_dtypes()
    assert ours.default_device() == aioflow_device and aioflow_device in ours.devices()
    with pytest.raises(ValueError, match="kind must be one of"):
        ours.dtypes(kind="float")
    tensor = af.ones(1)
    assert tensor.__array_namespace__() is tensor.__array_namespace__(api_version="2023.12") is af
    with pytest.raises(ValueError, match="'1999' of the array API standard"):
        tensor.__array_namespace__(api_version="1999")
