"""bfloat16 has float16's dtype rules, and the values of float32 rounded once."""

import copy
import pickle
import random
import warnings

import numpy as np
import pytest

import aioflow as af
from aioflow.testing import assert_close
from tests.tensor import test_everyday
from tests.tensor.standard import CALLS, ONE_OF_EACH_KIND, Draw
from tests.tensor.test_standard import REFUSALS, converted, find, parts

pytestmark = pytest.mark.parametrize("aioflow_device", ONE_OF_EACH_KIND, indirect=True)

# Their results depend on the format's precision or range.
OF_THE_FORMAT = ("finfo", "nextafter", "__array_namespace_info__", "empty", "empty_like")
MORE_LINES = """
np.softmax(x), np.log_softmax(x, 0), np.sigmoid(x), np.gelu(x), np.relu(x), np.topk(x, 2)
np.layer_norm(x, v[:3], v[3:]), np.einsum("ij,kj->ik", x, x), np.einsum("ij,k->", x, v)
np.einsum("i,j->ij", v, v), np.dot(x, x.T), np.pad(x, 1), np.pad(x, 1, "reflect")
np.scatter_add(x, i, x), np.cumprod(v), np.round(x, 1), np.isclose(x, x + 1)
np.nansum(odd, initial=1), np.nanmax(odd, initial=2), np.searchsorted(np.sort(v), 0.25)
"""


def calls_of(name, count):
    """Calls whose floats are all float64, with values that every float holds exactly."""
    source = random.Random(name)
    for _ in range(count):
        draw = Draw(source, special=True)
        draw.dtype = "float64"
        yield CALLS[name](draw)


def as_floats(dtype):
    def array(x):
        return af.asarray(x.astype(af.bfloat16).astype(dtype) if x.dtype == np.float64 else x)

    return array, lambda named: dtype if named == np.float64 else named


def outcome(function, *args, **keywords):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = flat(function(*args, **keywords))
            return [each.numpy() if isinstance(each, af.Tensor) else each for each in found]
    except REFUSALS as refusal:
        af.session().reset(cancel=True)
        return refusal


def flat(result):
    if isinstance(result, (tuple, list)):
        return [part for each in result for part in flat(each)]
    return parts(result)


def check(run, label, tolerance):
    """`run(dtype)` gives an outcome."""
    found, half, single = map(run, (af.bfloat16, af.float16, af.float32))
    if isinstance(half, Exception) or isinstance(found, Exception):
        assert type(found) is type(half), (label, found, half)
        return
    for ours, like, wide in zip(found, half, single, strict=True):
        if not isinstance(like, (np.ndarray, np.dtype)):
            assert repr(ours) == repr(wide), label
            continue
        dtype, narrow, usual = (getattr(x, "dtype", x) for x in (ours, like, wide))
        assert dtype == (narrow if narrow == usual else af.bfloat16), label
        if isinstance(ours, np.ndarray):
            ours, wide = (x.astype(dtype).astype("complex128") for x in (ours, wide))
            np.testing.assert_allclose(ours, wide, tolerance, tolerance, err_msg=label)


@pytest.mark.parametrize("part", range(12))  # a GPU compiles each kernel on first use
def test_the_standard(part, aioflow_device):
    for name in sorted(CALLS.keys() - set(OF_THE_FORMAT))[part::12]:
        for call in calls_of(name, 3 if aioflow_device == "cpu" else 1):

            def run(dtype, name=name, call=call):
                args, keywords = converted(call, *as_floats(dtype))
                return outcome(find(af, name), *args, **keywords)

            check(run, f"{name}{call}", 0.01 if "norm" in name else 1e-6)


@pytest.mark.parametrize("part", range(4))
def test_beyond_the_standard(part):
    arrays = {
        name: np.round(x * 8) / 8 if x.dtype.kind == "f" else x
        for name, x in test_everyday.ARRAYS.items()
    }
    arrays["cube"] = arrays["cube"].astype(np.float64)
    arrays["odd"] = np.clip(arrays["odd"], -9, 9)
    lines = (test_everyday.LINES + test_everyday.NEEDING_A_SHAPE + MORE_LINES).split("\n")
    for line in lines[part::4]:

        def run(dtype, line=line):
            tensors = {name: as_floats(dtype)[0](x) for name, x in arrays.items()}
            return outcome(test_everyday.run, line or "()", af, tensors)

        check(run, line, 0.03)


@pytest.mark.parametrize("length", [1000, 600_000])
def test_sums_are_made_in_float32(length, timing):
    ones, total = af.ones(length, af.bfloat16), float(af.bfloat16.type(length))
    column = ones[:, None]
    sums = [ones.sum(), column.sum(0), ones.cumsum()[-1], ones @ ones, af.vecdot(ones, ones)]
    sums += [af.einsum("i->", ones), af.nansum(ones), af.ones(length).sum(dtype=af.bfloat16)]
    sums.append(af.scatter_add(ones[:1] * 0, af.zeros(length, af.int32), ones))
    for each in sums:
        assert (each.dtype, each.item()) == (af.bfloat16, total)
    assert (ones.mean().item(), ones.var().item(), (ones * 0.5 + ones).min().item()) == (1, 0, 1.5)
    assert af.einsum("i,i->", ones[:259], ones[:259].astype("float32")).item() == 259


def test_promotion_and_limits():
    x = af.asarray([0.1, 1], dtype="bfloat16")
    others = {"bool": x, "int8": x, "float16": af.float32, "int16": af.float32, "int64": af.float64}
    for name, wanted in others.items():
        other, wanted = af.ones(2, name), af.result_type(wanted)
        assert af.result_type(x, other) == wanted
        for result in x + other, x @ other, af.concat([x, other]), af.where(x > 0, x, other):
            assert result.dtype == result.numpy().dtype == wanted
    assert (af.result_type(x, 1.0), (x * 1j).dtype) == (af.bfloat16, af.complex64)
    assert x.astype("float16").astype(af.bfloat16).dtype == af.bfloat16
    assert (x == 0.1).tolist() == [True, False]
    assert af.isdtype(af.bfloat16, "real floating") and not af.isdtype(af.bfloat16, "integral")
    info = af.finfo(x)
    assert (info.bits, info.eps, info.tiny, info.dtype) == (16, 2**-7, 2**-126, af.bfloat16)
    assert af.nextafter(x, 2.0)[1].item() == 1 + info.eps
    assert af.nan_to_num(x / 0)[0].item() == info.max
    with pytest.raises(TypeError, match="inv: not defined for bfloat16"):
        af.linalg.inv(af.eye(2, dtype=af.bfloat16))


def test_updates_in_place(timing):
    x = af.zeros((300, 400), af.bfloat16)
    x += 1.5
    x *= af.full(400, 2, af.float32)
    x[[0, 2], 1] = af.asarray([7.0, 0.1])
    x[1] = 4
    assert x[:3, :2].tolist() == [[3, 7], [4, 4], [3, 0.10009765625]]


def test_a_dtype_that_is_known_only_when_the_op_runs():
    late = af.op(lambda x: x.astype(af.bfloat16), dtype=None, shape=None)(af.ones(1000))
    assert late.sum().item() == 1000


def test_random_numbers():
    for draw in af.random.normal, af.random.uniform:
        drawn = []
        for dtype in af.bfloat16, af.float32:
            af.random.seed(1)
            drawn.append(draw((3000,), dtype=dtype))
        assert drawn[0].dtype == af.bfloat16
        assert_close(*drawn)
    assert drawn[0].max().item() < 1


def test_printing_pickling_and_assert_close():
    x = af.asarray([1.5, -2], dtype=af.bfloat16)
    assert str(x) == "[1.5 -2]"
    assert repr(x).startswith("Tensor([1.5, -2], shape=(2,), dtype=bfloat16")
    assert (f"{x[0]:.2f}", float(x[0]), int(x[1])) == ("1.50", 1.5, -2)
    for same in pickle.loads(pickle.dumps(x)), copy.deepcopy(x), af.asarray(x.numpy()):
        assert (same.dtype, same.tolist()) == (af.bfloat16, [1.5, -2])
    assert_close(x, [1.51, -2])
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_close(x, [1.6, -2])
