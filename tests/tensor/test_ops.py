import operator

import numpy as np
import pytest

import aioflow as af
from aioflow.tensor import UFUNCS
from aioflow.testing import assert_close
from tests.tensor.marks import on_cpu_and_one_gpu

pytestmark = on_cpu_and_one_gpu

DTYPES = ["bool", "uint8", "int32", "int64", "float16", "float32", "float64", "complex64"]
OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"


def sample(shape, dtype="float64", seed=0):
    values = np.random.default_rng(seed).uniform(1.0, 3.9, shape)
    return np.asarray(values > 2 if dtype == "bool" else values).astype(dtype)


def check(ours, theirs, *arrays):
    """`ours` of the arrays as tensors must be `theirs` of the arrays, or be refused alike."""
    tensors = [af.asarray(x) if isinstance(x, np.ndarray) else x for x in arrays]
    try:
        expected = np.asarray(theirs(*arrays))
    except TypeError:
        with pytest.raises(TypeError):
            ours(*tensors)
        return
    result = ours(*tensors)
    assert (result._spec.shape, result._spec.dtype) == (expected.shape, expected.dtype)
    value = result.numpy()
    assert type(value) is np.ndarray and value.dtype == expected.dtype
    assert_close(value, expected)


@pytest.mark.parametrize("name", [*UFUNCS, "real", "imag"])
def test_elementwise_functions_agree_with_numpy(name):
    theirs = getattr(np, name)
    for dtype in ["int32", "float32"]:
        arrays = [sample((2, 3), dtype), sample((3,), dtype, seed=1)]
        if dtype == "float32":
            arrays[0][0] -= 2.5
        check(getattr(af, name), theirs, *arrays[: getattr(theirs, "nin", 1)])


@pytest.mark.parametrize("left", DTYPES)
def test_types_promote_as_numpys_do(left):
    for right in [*[sample(2, dtype) for dtype in DTYPES], True, 2, 2.5, 1j, np.float64(2)]:
        check(operator.mul, operator.mul, sample(2, left), right)


@pytest.mark.parametrize("name", [*OPERATORS.split(), "lt", "le", "gt", "ge", "eq", "ne"])
def test_operators(name, timing):
    function = getattr(operator, f"__{name}__")
    left, right = sample((2, 3), "int64"), sample((3,), "int64", seed=1)
    for _ in range(2):  # the second time takes the shortcut
        for pair in [(left, right), (left, 2), (2, left), (left[0, 0, ...], 2)]:
            check(function, function, *pair)
    for mixed in (function(left, af.asarray(right)), function(af.asarray(left), right)):
        assert isinstance(mixed, af.Tensor)
        assert_close(mixed, function(left, right))


def test_the_shortcut_is_not_taken_for_a_view_of_the_same_shape():
    matrix = af.asarray([[1, 2], [3, 4]])
    for _ in range(2):
        assert_close(matrix + matrix, [[2, 4], [6, 8]])
        assert_close(matrix + matrix.T, [[2, 5], [5, 8]])
        assert_close(matrix.T - 1, [[0, 2], [1, 3]])
        assert_close(matrix - 1, [[0, 1], [2, 3]])


@pytest.mark.parametrize("name", OPERATORS.split())
def test_in_place_operators_write_through_views(name, timing):
    function = getattr(operator, f"__i{name}__")
    array = sample((3, 4), "float64" if name == "truediv" else "int64")
    tensor = af.asarray(array)
    for whole in (array, tensor):
        view = whole[1:, ::2]
        assert function(view, whole[:-1, ::2]) is view
    assert_close(tensor, array)


@pytest.mark.parametrize(
    "name", ["sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "all", "any"]
)
def test_reductions(name):
    for dtype in ["bool", "int32", "float32"]:
        for axis in [None, 0, -1, *([] if "arg" in name else [(0, 2), ()])]:
            options = {"axis": axis, "keepdims": axis == 0}
            check(
                lambda x, options=options: getattr(af, name)(x, **options),
                lambda x, options=options: getattr(np, name)(x, **options),
                sample((2, 3, 2), dtype),
            )


def test_reduction_options():
    array = sample((4, 3), "float32")
    check(lambda x: af.std(x, axis=0, correction=1), lambda x: x.std(axis=0, ddof=1), array)
    check(lambda x: af.sum(x, dtype=af.float64), lambda x: x.sum(dtype="f8"), array)
    check(af.sum, np.sum, np.zeros((0, 3)))


@pytest.mark.parametrize(
    ("left", "right"),
    [((3,), (3,)), ((2, 3), (3,)), ((3,), (2, 3, 4)), ((5, 1, 2, 3), (4, 3, 2)), ((0, 3), (3, 2))],
)
def test_matmul(left, right):
    check(operator.matmul, operator.matmul, sample(left), sample(right, "float32"))


def test_combining_and_choosing(timing):
    a, b = sample((2, 3)), sample((2, 3), "int32", seed=1)
    for name, axis in [
        ("concat", 0),
        ("concat", -1),
        ("concat", None),
        ("stack", 0),
        ("stack", -1),
    ]:
        check(
            lambda *xs, name=name, axis=axis: getattr(af, name)(xs, axis=axis),
            lambda *xs, name=name, axis=axis: getattr(np, name)(xs, axis=axis),
            a,
            b,
        )
    check(af.where, np.where, a > 2, a, 0)
    check(af.where, np.where, False, a, b)
    check(af.round, np.round, a)
    for bounds in [(1, 2), (None, 2), (b, None)]:
        check(af.clip, np.clip, a, *bounds)
    check(lambda x: af.astype(x, af.int8), lambda x: x.astype("i1"), a)


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("zeros", [(2, 0)], {}),
        ("ones", [3], {"dtype": "int8"}),
        ("full", [(), True], {}),
        ("full", [(2,), 1.5], {"dtype": "float32"}),
        ("arange", [5], {}),
        ("arange", [1, -1, -0.3], {}),
        ("arange", [3, 1], {}),
        ("linspace", [0, 1, 5], {"endpoint": False}),
        ("eye", [2, 3], {"k": 1}),
    ],
)
def test_creation(name, args, options, aioflow_device):
    check(lambda: getattr(af, name)(*args, **options), lambda: getattr(np, name)(*args, **options))
    made = getattr(af, name)(*args, **options)
    assert made.device == af.ones_like(made).device == aioflow_device
    assert_close(af.full_like(made, 1), np.ones(made.shape))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: x @ x, ValueError, r"matmul: shapes \(3, 4\) and \(3, 4\) do not align"),
        (lambda x: x + x.T, ValueError, r"add: shapes \(3, 4\) and \(4, 3\) do not broadcast"),
        (lambda x: x & x, TypeError, "bitwise_and: not defined for float64 and float64"),
        (lambda x: x + "1", TypeError, "unsupported operand"),
        (lambda x: x[0].__iadd__(x), ValueError, r"shape \(3, 4\) cannot go into \(4,\)"),
        (lambda x: x.__iadd__(1j), TypeError, "complex128 cannot go into float64"),
        (lambda x: af.sum(x, axis=2), ValueError, "sum: axis 2 is out of bounds"),
        (lambda x: af.max(x[:0]), ValueError, "max: .* no elements"),
        (lambda x: af.concat([x, x.T]), ValueError, "concat: .* differ outside axis 0"),
        (lambda x: af.stack([]), ValueError, "needs at least one"),
        (lambda x: af.reshape(x, (5, -1)), ValueError, r"cannot arrange shape \(3, 4\)"),
        (lambda x: af.broadcast_to(x, (2, 3, 4)).__iadd__(1), ValueError, "read-only"),
        (lambda x: x[3], IndexError, "index 3 is out of bounds for axis 0"),
        (lambda x: x[0, 0, 0], IndexError, "too many indices"),
        (lambda x: x[x], IndexError, "must be integers or booleans"),
        (lambda x: x[x[0] > 0], IndexError, "mask of shape"),
        (lambda x: x.__setitem__(0, x), ValueError, "assign: .* does not broadcast"),
        (lambda x: af.zeros((2, -1)), ValueError, "negative length"),
        (lambda x: af.zeros(2.5), TypeError, "whole numbers"),
        (lambda x: af.asarray(["a"]), TypeError, "booleans and numbers"),
        (lambda x: af.ones(1, device="tpu"), ValueError, "unknown device 'tpu'"),
        (bool, ValueError, "not a single value"),
    ],
)
def test_mistakes_raise_at_issue(gate, call, kind, message):
    pending = af.ones((3, 4))
    gate.hold(pending)
    with pytest.raises(kind, match=message):
        call(pending)
    gate.open()
