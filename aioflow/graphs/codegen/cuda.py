"""Writes a loop nest as CUDA C.

A point is one iteration of the outer loop. Its inner loops are shared by several threads of a
block, its lanes. A very long reduction is also cut into parts, each for another block.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from aioflow.devices.cuda.kernels import C_TYPES, THREADS, Kernel, kernel
from aioflow.devices.dtypes import is_half, kind_of
from aioflow.graphs.codegen.expressions import Expr, identity_element, topological_order
from aioflow.graphs.codegen.loop_nest import Access, Axis, IterationSpace, Pass, Schedule

_WARP = 32
_LONGEST_FOR_A_BLOCK = 1 << 13
_ENOUGH_BLOCKS = 256
_MOST_BLOCKS = 4096

_FUNCTIONS = """
    acos acosh asin asinh atan atanh ceil cos cosh erfc exp expm1 floor isfinite isinf log log10
    log1p log2 rint signbit sin sinh sqrt tan tanh trunc
"""
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "equal": "==", "not_equal": "!="}
_OPERATORS |= {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
_ANY = {name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()} | {
    "cast": "{0}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "negative": "-{0}",
    "sign": "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)",
    "where": "{0} ? {1} : {2}",
}
_BITS = _ANY | {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
# NVRTC optimises as if signed arithmetic never overflowed, so these get unsigned operands.
_WRAPPING = {name: _ANY[name] for name in ("add", "subtract", "multiply", "negative")}
_WRAPPING["abs"] = "{x} < 0 ? -{0} : {0}"
_INTEGERS = _BITS | {"abs": _WRAPPING["abs"], "bitwise_invert": "~{0}"}
# By the dtype's kind of the last argument.
_TEMPLATES = {
    "b": _BITS | {"abs": "{0}", "bitwise_invert": "!{0}"},
    "u": _INTEGERS,
    "i": _INTEGERS,
    "f": _ANY
    | {name: f"{name}({{0}})" for name in _FUNCTIONS.split()}
    | {name: f"{name}({{0}}, {{1}})" for name in ("atan2", "copysign", "hypot", "nextafter", "pow")}
    | {
        "abs": "fabs({0})",
        "divide": "{0} / {1}",
        "multiply_add": "fma({0}, {1}, {2})",
        "remainder": "floored({0}, {1})",
    },
}
_HELPERS = """
template <class T> __device__ T floored(T x, T y) {
    T rest = fmod(x, y);
    return rest == 0 ? copysign(rest, y) : (rest < 0) != (y < 0) ? rest + y : rest;
}
"""


def supports(value: Expr) -> bool:
    if value.dtype.name not in C_TYPES:
        return False
    if not value.args or value.op == "reduce":
        return True
    return value.op in _TEMPLATES.get(kind_of(value.args[-1].dtype), ())


def needs_many_blocks(space: IterationSpace) -> bool:
    """Whether blocks must share an outer point to fill a GPU. They can for one pass only."""
    return space.inner > _LONGEST_FOR_A_BLOCK and space.outer < _ENOUGH_BLOCKS


class KernelSource:
    """The kernel takes the number of points, the offsets of the accesses, and the slots' arrays.

    If blocks share points, it also takes a zeroed counter for each of `groups`, and an array of
    `partial_results` elements for each of the reductions in `shared`.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, space = schedule, schedule.space
        self._names: dict[Expr, str] = {}
        self._lines: list[str] = []
        # Neighbouring threads should read neighbouring elements.
        self._adjacent_lanes = not any(
            schedule.outer[-1].strides[each] == 1 and schedule.inner[-1].strides[each]
            for each in schedule.accesses
        )
        most = (
            THREADS
            if self._adjacent_lanes
            else THREADS // min(_next_power_of_two(space.outer), _WARP)
        )
        # Elements for each lane. Lanes whose reads are not coalesced pay only in a long loop.
        share = 4 if self._adjacent_lanes else _WARP
        self._lanes = min(_next_power_of_two(-(-space.inner // share)), most)
        self._points = THREADS // self._lanes  # outer ones, in each block
        self.groups = -(-space.outer // self._points)
        self._parts = 1
        self.shared: list[Expr] = []
        if needs_many_blocks(space) and schedule.passes:
            wanted = -(-space.inner // (16 * self._lanes))
            self._parts = min(wanted, -(-4 * _ENOUGH_BLOCKS // self.groups))
            self.shared = schedule.passes[0].reductions
        self.partial_results = self.groups * self._points * self._parts
        self.blocks = min(self.groups, _MOST_BLOCKS) * self._parts
        self.kernel = self._generate()

    def _generate(self) -> Kernel:
        schedule, lanes, points, parts = self._schedule, self._lanes, self._points, self._parts
        parameters = ["long long count", *[f"long long s{n}" for n in range(len(schedule.shifted))]]
        for number, slot in enumerate(schedule.slots):
            const = "" if slot in schedule.written else "const "
            parameters.append(f"{const}{C_TYPES[slot.spec.dtype.name]}* p{number}")  # type: ignore[union-attr]
        if self.shared:
            parameters.append("unsigned* tickets")
            parameters += [f"{_type(each)}* partial{n}" for n, each in enumerate(self.shared)]
        lane, point = f"% {lanes}", f"/ {lanes}"
        if not self._adjacent_lanes:
            lane, point = f"/ {points}", f"% {points}"
        self._lines += [
            f'extern "C" __global__ void region({", ".join(parameters)}) {{',
            f"const int lane = threadIdx.x {lane}, part = blockIdx.x % {parts};",
            f"for (long long group = blockIdx.x / {parts}; group * {points} < count;",
            f"     group += gridDim.x / {parts}) {{",
            # A thread with no point of its own must still reach every barrier.
            f"const long long own = group * {points} + threadIdx.x {point};",
            "const bool active = own < count;",
            "const long long outer = active ? own : count - 1;" if lanes > 1 else
            "if (!active) continue;\nconst long long outer = own;",
        ]  # fmt: skip
        reduced = {each.dtype: None for one in schedule.passes for each in one.reductions}
        for dtype in reduced if lanes > 1 else ():
            self._lines.append(f"__shared__ {C_TYPES[dtype.name]} of_lanes_{dtype}[{THREADS}];")
        for number, access in enumerate(schedule.accesses):
            shift = f"s{schedule.shifted.index(access)} + " if access.offset else ""
            offset = _offset_expression("outer", schedule.outer, access)
            self._lines.append(f"const long long at{number} = {shift}{offset};")
        for each in schedule.passes:
            self._pass(each)
        self._compute(schedule.last)
        self._lines.append("if (active && lane == 0) {")
        self._store(schedule.last_stores.items())
        self._lines.append("}\n}\n}")
        # Without contraction, every op rounds as it does in eager code.
        return kernel(_HELPERS + "\n".join(self._lines), "region", ("--fmad=false",))

    def _pass(self, one: Pass) -> None:
        self._compute(one.invariants)
        for each in one.reductions:
            self._declare(each, _literal(identity_element(each)))
        outside = dict(self._names)
        self._lines.append(
            f"for (long long inner = part * {self._lanes} + lane; active && inner < "
            f"{self._schedule.space.inner}; inner += {self._lanes * self._parts}) {{"
        )
        terms = [each.args[0] for each in one.reductions]
        self._compute(topological_order([*terms, *one.stores.values()], outside))
        for each, term in zip(one.reductions, terms, strict=True):
            self._accumulate(each, self._names[term])
        self._store(one.stores.items())
        self._lines.append("}")
        self._names = outside
        self._reduce_across_lanes(one.reductions)
        if self.shared:
            self._reduce_across_blocks()

    def _reduce_across_lanes(self, reductions: Sequence[Expr]) -> None:
        """A tree reduction in shared memory, after which every lane has the results."""
        if self._lanes == 1 or not reductions:
            return
        step = 1 if self._adjacent_lanes else self._points
        for each in reductions:
            name, slots = self._names[each], f"of_lanes_{each.dtype}"
            self._lines += [
                f"for (int half = {self._lanes // 2}; half; half /= 2) {{",
                f"if (lane >= half && lane < 2 * half) {slots}[threadIdx.x] = {name};",
                "__syncthreads();",
                "if (lane < half)",
            ]
            self._accumulate(each, f"{slots}[threadIdx.x + half * {step}]")
            self._lines += [
                "}",
                f"if (lane == 0) {slots}[threadIdx.x] = {name};",
                "__syncthreads();",
                f"{name} = {slots}[threadIdx.x - lane * {step}];",
                "__syncthreads();",
            ]

    def _reduce_across_blocks(self) -> None:
        """The last block to finish combines all the parts, in a fixed order, and alone goes on."""
        parts = self._parts
        for number, each in enumerate(self.shared):
            result = self._names[each]
            self._lines.append(f"if (lane == 0) partial{number}[own * {parts} + part] = {result};")
        self._lines += [
            "__shared__ bool is_last;",
            "__threadfence();",
            "__syncthreads();",
            f"if (threadIdx.x == 0) is_last = atomicAdd(tickets + group, 1u) == {parts - 1};",
            "__syncthreads();",
            "if (!is_last) return;",
            "__threadfence();",
            "if (threadIdx.x == 0) tickets[group] = 0;",
        ]
        for number, each in enumerate(self.shared):
            self._lines += [
                f"{self._names[each]} = {_literal(identity_element(each))};",
                f"for (int other = lane; other < {parts}; other += {self._lanes}) {{",
                f"{_type(each)} theirs = ",
                f"    ((volatile {_type(each)}*)partial{number})[own * {parts} + other];",
            ]
            self._accumulate(each, "theirs")
            self._lines.append("}")
        self._reduce_across_lanes(self.shared)

    def _accumulate(self, reduction: Expr, term: str) -> None:
        name = self._names[reduction]
        self._lines.append(f"{name} = {_apply(reduction.detail, reduction, name, term)};")

    def _compute(self, values: Iterable[Expr]) -> None:
        for value in values:
            if value.op == "constant":
                text = _literal(value)
            elif value.op == "load":
                text = self._element(value.detail)
            elif value.op == "index":
                text = "inner"
            else:
                # The prelude's 16-bit floats convert to nothing but float.
                names = [
                    f"(float){self._names[each]}" if is_half(each.dtype) else self._names[each]
                    for each in value.args
                ]
                text = _apply(value.op, value, *names)
            self._declare(value, text)

    def _declare(self, value: Expr, text: str) -> None:
        name = self._names[value] = f"v{len(self._lines)}"
        self._lines.append(f"{_type(value)} {name} = ({_type(value)})({text});")

    def _store(self, stores: Iterable[tuple[Access, Expr]]) -> None:
        self._lines += [f"{self._element(at)} = {self._names[value]};" for at, value in stores]

    def _element(self, access: Access) -> str:
        schedule = self._schedule
        array, start = schedule.slots.index(access.slot), schedule.accesses.index(access)
        return f"p{array}[at{start} + {_offset_expression('inner', schedule.inner, access)}]"


def _apply(op: str, value: Expr, *names: str) -> str:
    """The expression for `op` on these variables, which hold arguments of `value`."""
    kind = kind_of(value.args[-1].dtype)
    if op == "cast" and kind == "f" and value.dtype.kind == "u":
        return f"{names[0]} > 0 ? {names[0]} : 0"  # as eager code gives; C leaves it undefined
    if op in _WRAPPING and value.dtype.kind in "iu":
        unsigned = "unsigned long long" if value.dtype.itemsize == 8 else "unsigned"
        return _WRAPPING[op].format(*[f"({unsigned}){each}" for each in names], x=names[0])
    return (_ANY if value.op == "reduce" else _TEMPLATES[kind])[op].format(*names)


def _offset_expression(index: str, axes: Sequence[Axis], access: Access) -> str:
    """The first axis's length does not appear, so batches of any size share a kernel."""
    terms = []
    for at, axis in enumerate(axes):
        if stride := axis.strides[access]:
            later = math.prod(each.length for each in axes[at + 1 :])
            quotient = f"{index} / {later}" if later > 1 else index
            terms.append(f"{quotient}{f' % {axis.length}' if at else ''} * {stride}")
    return " + ".join(terms) or "0"


def _literal(value: Expr) -> str:
    number = value.detail.item()
    if value.dtype.kind != "f":
        return f"({_type(value)}){int(number) % (1 << 64)}ull"
    if math.isfinite(number):
        return repr(number)
    return "FLOAT_NAN" if math.isnan(number) else "FLOAT_INF" if number > 0 else "-FLOAT_INF"


def _type(value: Expr) -> str:
    return C_TYPES[value.dtype.name]


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
