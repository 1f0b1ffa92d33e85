"""Random calls of every function in the array API standard, good and bad.

A call is a list of arguments and a dict of keywords, with NumPy arrays where arrays belong.
"""

import inspect
import math

import array_api_strict as strict
import numpy as np

from aioflow import devices

ONE_OF_EACH_KIND = [device.name for device in devices.present()[:2]]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
REAL_FLOATS = ["float32", "float64"]
FLOATS = [*REAL_FLOATS, "complex64", "complex128"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 0.5, 1.0, -1.0]


class Draw:
    """A source of arguments. A call's arrays mostly share a dtype, so that most calls are valid."""

    def __init__(self, random, special):
        self.random, self.special = random, special
        self.dtype = self.pick(*self.pick(["bool"], INTEGERS, REAL_FLOATS, FLOATS))

    def pick(self, *choices):
        return self.random.choice(choices)

    def seldom(self):
        return self.random.random() < 0.12

    def flag(self):
        return self.pick(False, True)

    def number(self, low, high):
        return self.random.randint(low, high)

    def shape(self, least=0, most=3):
        ndim = self.number(0 if self.seldom() else least, most)
        return tuple(self.pick(0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5) for _ in range(ndim))

    def array(self, shape=None, dtype=None, *, least=0, special=True):
        shape = self.shape(least) if shape is None else shape
        dtype = np.dtype(dtype or (self.pick(*DTYPES) if self.seldom() else self.dtype))
        values = [self.element(dtype.kind, special) for _ in range(math.prod(shape))]
        return np.array(values, dtype).reshape(shape)

    def element(self, kind, special=False):
        if kind == "c":
            return complex(self.element("f", special), self.element("f"))
        if kind == "f":
            odd = special and self.special and self.random.random() < 0.25
            return self.pick(*SPECIAL) if odd else self.pick(-1, 1) * self.number(1, 15) / 4
        return self.flag() if kind == "b" else self.number(-4 if kind == "i" else 0, 6)

    def scalar(self):
        return self.element(self.pick(*"bifc") if self.seldom() else np.dtype(self.dtype).kind)

    def alike(self, shape):
        """A shape that mostly broadcasts with `shape`."""
        if self.seldom():
            return self.shape()
        return tuple(self.pick(1, n, n) for n in shape[self.number(0, len(shape)) :])

    def operand(self, x):
        return self.scalar() if self.number(0, 3) == 0 else self.array(self.alike(x.shape))

    def axis(self, x, extra=0):
        ndim = x.ndim + extra
        return self.number(-ndim, ndim - 1) if ndim and not self.seldom() else ndim + 1

    def axes(self, x):
        several = tuple(self.random.sample(range(x.ndim), self.number(0, x.ndim)))
        return self.pick(None, self.axis(x), several, (self.axis(x), self.axis(x)))

    def positions(self, length, shape):
        values = [self.number(-length, max(length - 1, 0)) for _ in range(math.prod(shape))]
        return np.array(values if length else [], self.pick("int32", "int64")).reshape(
            shape if length else 0
        )

    def named_dtype(self):
        return np.dtype(self.pick(*DTYPES))

    def related_dtype(self):
        """Across these groups the standard leaves promotion open."""
        group = next(each for each in (["bool"], INTEGERS, FLOATS) if self.dtype in each)
        return np.dtype(self.pick(*group))

    def matrices(self, square=False):
        """Well conditioned, so that results can be compared."""
        rows = self.pick(0, 1, 2, 2, 3, 3, 4)
        shape = (
            *self.shape(0, 2),
            rows,
            rows if square and not self.seldom() else self.number(1, 4),
        )
        x = self.array(shape, self.pick(*FLOATS), special=False)
        x = x + (20 * np.eye(*shape[-2:]) * np.arange(1, shape[-1] + 1)).astype(x.dtype)
        return x.reshape(-1) if self.seldom() else x

    def hermitian(self):
        x = self.matrices(square=True)
        return x + x.conj().mT if x.ndim > 1 and x.shape[-1] == x.shape[-2] else x

    def key(self, x):
        if self.number(0, 4) == 0:
            return self.array(x.shape[: self.number(0, x.ndim)], "bool")
        if self.number(0, 3) == 0:
            shape = self.shape(0, 2)
            return tuple(self.positions(n, self.pick(shape, shape[1:])) for n in x.shape)
        items = [self.pick(self.number(-n, n), self.slice(n), self.slice(n)) for n in x.shape]
        if self.flag():
            start = self.number(0, len(items))
            items[start : self.number(start, len(items))] = [...]
        if self.flag():
            items.insert(self.number(0, len(items)), None)
        return tuple(items)

    def slice(self, n):
        bounds = [self.pick(None, self.number(-n, max(n - 1, 0))) for _ in range(2)]
        return slice(*bounds, self.pick(None, 1, 2, -1, -2))


def of_one(args=lambda d, x: [], least=0, make=None, **keywords):
    """Calls on one array, with further arguments that are drawn to suit it."""

    def call(d):
        x = d.array(least=least) if make is None else make(d)
        drawn = {key: draw(d, x) for key, draw in keywords.items() if not d.seldom()}
        return [x, *args(d, x)], drawn

    return call


def of_none(args, **keywords):
    return lambda d: (args(d), {key: draw(d, None) for key, draw in keywords.items()})


def choice(*choices):
    return lambda d, _: d.pick(*choices)


def small(d, _):
    return d.number(-3, 3)


def dtype(d, _):
    return d.pick(None, d.named_dtype())


def wider(d, x):
    return d.pick(None, np.result_type(x, "int64" if x.dtype.kind in "bi" else "float64"))


def axis_or_none(d, x):
    return d.pick(None, d.axis(x), d.axis(x))


def binary(d):
    x = d.array()
    return d.pick(lambda *pair: pair, lambda a, b: (b, a))(x, d.operand(x)), {}


def clip(d):
    x = d.array(None, d.pick(*INTEGERS, *REAL_FLOATS * 4))
    low = d.array(d.alike(x.shape), x.dtype)
    limits = {"min": d.pick(None, 1, low.clip(max=2)), "max": d.pick(None, 2)}
    return [x], limits


def joined(d, stacking):
    x = d.array(least=1)
    axis = d.axis(x, stacking)
    shapes = [list(d.shape() if d.seldom() else x.shape) for _ in range(d.number(0, 2))]
    for shape in shapes:
        if not stacking and -len(shape) <= axis < len(shape):
            shape[axis] = d.number(0, 3)
    return [[x, *map(d.array, shapes)]], {"axis": axis if stacking or d.number(0, 4) else None}


def right_factor(d, x):
    core = d.pick(x.shape[-1:], (*x.shape[-1:], d.number(0, 3)))
    shape = (*d.alike(x.shape[:-2]), *core) if len(core) == 2 else core
    return [d.array(d.shape() if d.seldom() else shape, x.dtype, special=False)]


def finite(d):
    return d.array(least=1, special=False)


def tensordot(d):
    x = finite(d)
    count = d.number(0, x.ndim)
    axes = d.random.sample(range(x.ndim), count) if d.flag() else None
    shared = x.shape[x.ndim - count :] if axes is None else [x.shape[axis] for axis in axes]
    y = d.array(d.shape() if d.seldom() else (*shared, *d.shape(0, 2)), special=False)
    return [x, y], {"axes": count if axes is None else (axes, list(range(count)))}


def vectors(d, length):
    after = d.shape(0, 1)
    before = d.shape(0, 2)
    x = d.array((*before, length, *after), special=False)
    y = d.array((*d.alike(before), length + d.seldom(), *after), special=False)
    return [x, y], {"axis": -1 - len(after)}


def take(d):
    x = d.array(least=1)
    axis = d.axis(x)
    return [x, d.positions(x.shape[axis] if axis < x.ndim else 1, d.shape(1, 1))], {"axis": axis}


def take_along_axis(d):
    x = d.array(least=1)
    axis, shape, length = d.axis(x), [d.pick(1, n, n) for n in x.shape], 1
    if axis < x.ndim:
        length, shape[axis] = x.shape[axis], d.number(0, 3)
    return [x, d.positions(length, shape)], {"axis": axis}


def repeat(d):
    x = d.array()
    axis = axis_or_none(d, x) if x.ndim else None
    length = x.size if axis is None or axis >= x.ndim else x.shape[axis]
    counts = d.array(d.pick((), (1,), (length,), (length + d.seldom(),)), d.pick("uint8", "uint64"))
    return [x, d.pick(counts, d.number(-1 if x.size else 0, 3))], {"axis": axis}


def roll(d):
    x = d.array()
    axis = d.axes(x) if x.ndim else None
    several = isinstance(axis, tuple) and d.flag()
    return [x], {
        "shift": tuple(small(d, x) for _ in axis) if several else d.number(-7, 7),
        "axis": axis,
    }


def searchsorted(d):
    x = d.array(d.shape(1, 1))
    options = {"side": d.pick("left", "right", "right", "left", "middle")}
    if x.ndim and d.flag():
        options["sorter"] = np.argsort(x)
    elif x.ndim:
        x = np.sort(x)
    return [x, d.pick(d.array(), d.array(), d.scalar())], options


def diff(d):
    x = d.array(least=1)
    options = {"axis": d.axis(x), "n": d.pick(-1, 0, 1, 1, 2, 3)}
    for end in ("prepend", "append"):
        if d.flag():
            options[end] = d.array(d.pick(x.shape, x.shape, ()), x.dtype)
    return [x], options


def reshaped(d, x):
    shape = [*d.random.sample(x.shape, x.ndim), d.pick(1, 1, 1, 2)]
    if d.flag():
        shape[:2] = [-1]
    return [tuple(shape)]


def moved(d, x):
    count = d.number(0, x.ndim)
    several = [tuple(d.random.sample(range(x.ndim), count)) for _ in range(2)]
    return d.pick(several, [d.axis(x), d.axis(x)])


def assignment(d):
    x = d.array()
    key = d.key(x)
    arrays = isinstance(key, tuple) and any(isinstance(item, np.ndarray) for item in key)
    try:  # which of several values a repeated position gets is not specified
        shape = () if arrays else d.alike(x[key].shape)
    except IndexError:
        shape = ()
    return [x, key, d.pick(d.scalar(), d.array(shape, x.dtype))], {}


def transform(d, name):
    real = name in ("rfft", "rfftn", "ihfft") and not d.seldom()
    x = d.array(None, d.pick(*FLOATS[:2] if real else FLOATS[2:]), least=1, special=False)
    if not x.size:  # for some of these, NumPy returns memory that it never wrote
        x = d.array((0, 2), x.dtype)
        return [x], {}
    options = {"norm": d.pick("backward", "ortho", "forward", "ortho")}
    if x.ndim and d.seldom():
        return [x], {"norm": "none"}
    if not name.endswith("n"):
        return [x], {"n": d.pick(None, d.number(0, 6)), "axis": d.axis(x), **options}
    if d.flag() and x.ndim:
        options["axes"] = d.random.sample(range(-x.ndim, 0), d.number(1, x.ndim))
        options["s"] = d.pick(None, [d.pick(-1, 1, 2, 5) for _ in options["axes"]])
    return [x], options


def tolerance(d, x):
    return d.pick(None, 1e-3, 0.6, np.full(x.shape[:-2], 0.6))


def square(d):
    return d.matrices(square=True)


def dtype_or_array(d):
    return d.pick(d.array(), np.dtype(d.dtype), d.named_dtype())


flag, axis, axes = choice(False, True), Draw.axis, Draw.axes
KINDS = [
    "bool",
    "signed integer",
    "unsigned integer",
    "integral",
    "real floating",
    "complex floating",
    "numeric",
    "float",
]
ORDERS = [1, -1, 2, -2, math.inf, -math.inf]
UNARY_OPERATORS = ["abs", "invert", "neg", "pos"]
IN_PLACE = "add and floordiv lshift mod mul or pow rshift sub truediv xor"

_GROUPS = {
    "all any count_nonzero max mean min": of_one(axis=axes, keepdims=flag),
    "argmax argmin": of_one(axis=axis_or_none, keepdims=flag),
    "sum prod": of_one(axis=axes, keepdims=flag, dtype=wider),
    "std var": of_one(axis=axes, keepdims=flag, correction=choice(0, 0.5, 1)),
    "cumulative_sum cumulative_prod": of_one(
        make=finite, axis=axis_or_none, dtype=wider, include_initial=flag
    ),
    "sort argsort": of_one(
        make=lambda d: d.array((d.number(0, 9), *d.shape(0, 2))), axis=axis, descending=flag
    ),
    "nonzero unique_all unique_counts unique_inverse unique_values": of_one(),
    "matrix_transpose linalg.matrix_transpose Tensor.mT": of_one(least=2),
    "Tensor.T": of_one(make=lambda d: d.array(d.shape(2, 2))),
    "Tensor.__bool__ Tensor.__complex__ Tensor.__float__ Tensor.__index__ Tensor.__int__": of_one(
        make=lambda d: d.array(d.shape(0, 0))
    ),
    "Tensor.ndim Tensor.shape Tensor.size": of_one(),
    "Tensor.__getitem__": of_one(lambda d, x: [d.key(x)]),
    "Tensor.__setitem__": assignment,
    "asarray": of_none(lambda d: [d.pick(d.array(), d.array().tolist())], copy=choice(None, True)),
    "from_dlpack": of_one(copy=choice(None, True, False)),
    "astype": of_one(
        lambda d, x: [d.named_dtype()], make=lambda d: np.asarray(abs(finite(d))), copy=flag
    ),
    "empty ones zeros": of_none(lambda d: [d.pick(d.shape(), d.number(-1, 3))], dtype=dtype),
    "empty_like ones_like zeros_like": of_one(dtype=dtype),
    "full": of_none(
        lambda d: [d.shape(), d.element(np.dtype(d.dtype).kind)],
        dtype=lambda d, _: d.pick(None, np.dtype(d.dtype)),
    ),
    "full_like": of_one(lambda d, x: [d.element(x.dtype.kind)]),
    "arange": of_none(
        lambda d: [d.element(d.pick(*"if")) or 1 for _ in range(d.number(1, 3))],
        dtype=choice(None, np.dtype("float32")),
    ),
    "linspace": of_none(
        lambda d: [d.element(d.pick(*"ifc")), d.element("f"), d.number(-1, 5)], endpoint=flag
    ),
    "eye": of_none(lambda d: [d.number(-1, 4), d.pick(None, 0, 3)], k=small, dtype=dtype),
    "meshgrid": of_none(
        lambda d: [d.array(d.shape(1, 1)) for _ in range(d.number(0, 3))],
        indexing=choice("xy", "ij", "ij", "yx"),
    ),
    "tril triu": of_one(least=2, k=small),
    "broadcast_arrays": of_one(lambda d, x: [d.array(d.alike(x.shape)) for _ in range(2)]),
    "broadcast_shapes": of_none(lambda d: [d.shape() for _ in range(d.number(0, 2))]),
    "broadcast_to": of_one(
        lambda d, x: [(*d.shape(0, 1), *[3 if n == 1 else n + d.seldom() for n in x.shape])]
    ),
    "can_cast": of_none(lambda d: [d.array((), d.dtype), d.related_dtype()]),
    "finfo iinfo": of_none(lambda d: [dtype_or_array(d)]),
    "isdtype": of_none(
        lambda d: [np.dtype(d.dtype), d.pick(*KINDS, d.named_dtype(), ("bool", d.named_dtype()))]
    ),
    "result_type": of_none(lambda d: [dtype_or_array(d), d.pick(dtype_or_array(d), d.scalar())]),
    "clip": clip,
    # Of a complex infinity NumPy gives a direction, as we do, and array-api-strict gives NaN.
    "sign": of_one(make=lambda d: d.array(None, d.dtype, special="complex" not in d.dtype)),
    "where": lambda d: ([d.array(d.alike((x := d.array()).shape), "bool"), x, d.operand(x)], {}),
    "concat": lambda d: joined(d, stacking=False),
    "stack": lambda d: joined(d, stacking=True),
    "expand_dims": of_one(lambda d, x: [d.pick(d.axis(x, 1), (d.axis(x, 2), d.axis(x, 2)))]),
    "flip": of_one(axis=axes),
    "squeeze": of_one(
        lambda d, x: [d.pick(d.axis(x), tuple(np.flatnonzero(np.equal(x.shape, 1)).tolist()))]
    ),
    "moveaxis": of_one(moved),
    "permute_dims": of_one(
        lambda d, x: [tuple(d.random.sample(range(-x.ndim, 0), x.ndim)) + (0,) * d.seldom()]
    ),
    "reshape": of_one(reshaped, copy=choice(None, True)),
    "tile": of_one(lambda d, x: [d.shape()]),
    "unstack": of_one(least=1, axis=axis),
    "isin": of_one(lambda d, x: [d.pick(d.array(), d.array(), d.scalar())]),
    "repeat": repeat,
    "roll": roll,
    "diff": diff,
    "searchsorted": searchsorted,
    "take": take,
    "take_along_axis": take_along_axis,
    "matmul linalg.matmul Tensor.__matmul__ Tensor.__imatmul__": of_one(right_factor, make=finite),
    "tensordot linalg.tensordot": tensordot,
    "vecdot linalg.vecdot": lambda d: vectors(d, d.number(0, 3)),
    "linalg.cross": lambda d: vectors(d, 3),
    "linalg.outer": of_none(lambda d: [d.array(d.shape(1, 1)) for _ in range(2)]),
    "linalg.cholesky": of_one(make=Draw.hermitian, upper=flag),
    "linalg.eigh linalg.eigvalsh": of_one(make=Draw.hermitian),
    "linalg.det linalg.eig linalg.eigvals linalg.inv linalg.slogdet": of_one(make=square),
    "linalg.solve": of_one(right_factor, make=square),
    "linalg.matrix_power": of_one(lambda d, x: [small(d, x)], make=square),
    "linalg.matrix_rank linalg.pinv": of_one(make=Draw.matrices, rtol=tolerance),
    "linalg.matrix_norm": of_one(
        make=Draw.matrices, keepdims=flag, ord=choice(*ORDERS, "fro", "nuc", 3)
    ),
    "linalg.vector_norm": of_one(
        make=lambda d: d.array(None, d.pick(*FLOATS)),
        axis=axes,
        keepdims=flag,
        ord=choice(*ORDERS, 0, 3),
    ),
    "linalg.qr": of_one(make=Draw.matrices, mode=choice("reduced", "complete")),
    "linalg.svd": of_one(make=Draw.matrices, full_matrices=flag),
    "linalg.svdvals": of_one(make=Draw.matrices),
    "linalg.diagonal": of_one(least=2, offset=small),
    "linalg.trace": of_one(least=2, offset=small, dtype=wider),
    "fft.fftshift fft.ifftshift": of_one(
        make=lambda d: d.array((3, *d.shape())),
        axes=lambda d, x: d.pick(None, d.axis(x), tuple({0, x.ndim - 1})),
    ),
    "fft.fftfreq fft.rfftfreq": of_none(
        lambda d: [d.number(1, 6)], d=choice(1.0, 0.3), dtype=choice(None, np.dtype("float32"))
    ),
}
_ELEMENTWISE = {
    name: len(inspect.signature(function).parameters)
    for name, function in vars(strict._elementwise_functions).items()
    if name in strict.__all__ and inspect.isfunction(function)
}
CALLS = {
    **{name: binary if count == 2 else of_one() for name, count in _ELEMENTWISE.items()},
    **{f"Tensor.__{name}__": of_one() for name in UNARY_OPERATORS},
    **{f"Tensor.__{name}__": binary for name in f"{IN_PLACE} eq ge gt le lt ne".split()},
    **{f"Tensor.__i{name}__": of_one(lambda d, x: [d.operand(x)]) for name in IN_PLACE.split()},
    **{
        f"fft.{name}": lambda d, name=name: transform(d, name)
        for name in [
            "fft",
            "ifft",
            "rfft",
            "irfft",
            "hfft",
            "ihfft",
            "fftn",
            "ifftn",
            "rfftn",
            "irfftn",
        ]
    },
    **{name: call for names, call in _GROUPS.items() for name in names.split()},
}
