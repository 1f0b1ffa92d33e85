"""One kernel that updates many tensors. Each block takes a chunk of one of them.

The tensors' addresses are the kernel's parameters: a table in device memory would need an upload,
which a captured graph could not repeat.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from aioflow.devices.cuda.kernels import C_TYPES, THREADS, Kernel
from aioflow.devices.interface import Array, DType
from aioflow.fused import common

if TYPE_CHECKING:
    from aioflow.fused.multi_tensor import Rule

_CHUNK = 16 * THREADS
_FEW_GROUPS, _MOST_GROUPS = 8, 100  # parameters may take 4 KB


def run(rule: Rule, groups: list[list[Array]], settings: dict[str, Any]) -> None:
    kinds = tuple(
        (label, None if isinstance(value, float) else C_TYPES[value.dtype.name])
        for label, value in settings.items()
    )
    by_dtype: dict[DType, list[list[Array]]] = {}
    for arrays in groups:
        by_dtype.setdefault(arrays[0].dtype, []).append(arrays)
    for dtype, same_dtype in by_dtype.items():
        for first in range(0, len(same_dtype), _MOST_GROUPS):
            taken = same_dtype[first : first + _MOST_GROUPS]
            width = _FEW_GROUPS if len(taken) <= _FEW_GROUPS else _MOST_GROUPS
            # The elements share one numbering, in which each tensor starts at a new chunk.
            arguments: list[Any] = []
            blocks = 0
            for arrays in taken:
                end = blocks * _CHUNK + arrays[0].size
                arguments += *arrays, end
                blocks = -(-end // _CHUNK)
            arguments += [*taken[-1], end] * (width - len(taken))
            _kernel(rule, dtype, width, kinds).launch(blocks, *settings.values(), *arguments)


@functools.cache
def _kernel(
    rule: Rule, dtype: DType, width: int, settings: tuple[tuple[str, str | None], ...]
) -> Kernel:
    """`settings` has the C type of each that is a tensor."""
    pointers = {role: "const T*" if role == "grad" else "T*" for role in rule.roles}
    parameters = [f"const {c}* {label}_at" if c else f"double {label}" for label, c in settings]
    for group in range(width):
        parameters += [f"{kind} {role}_{group}" for role, kind in pointers.items()]
        parameters.append(f"long long end_{group}")
    body = f"""
    extern "C" __global__ void {rule.name}({", ".join(parameters)}) {{
        long long at = (long long)blockIdx.x * {_CHUNK}, previous_end, end;
        {" ".join(f"{kind} {role}s;" for role, kind in pointers.items())}
        {_search(rule.roles, 0, width)}
        long long start = (previous_end + {_CHUNK - 1}) / {_CHUNK} * {_CHUNK};
        long long stop = min(at + {_CHUNK}, end) - start;
        {" ".join(f"double {label} = *{label}_at;" for label, c in settings if c)}
        {rule.cuda_setup}
        for (long long i = at - start + threadIdx.x; i < stop; i += blockDim.x) {{
            {" ".join(f"Real {role} = {role}s[i];" for role in rule.roles)}
            {rule.cuda_element}
            {" ".join(f"{role}s[i] = {role};" for role in rule.roles if role != "grad")}
        }}
    }}"""
    return common.kernel_for(dtype, body, rule.name)


def _search(roles: tuple[str, ...], low: int, high: int) -> str:
    """A binary search for the group that holds element `at`."""
    if high - low == 1:
        chosen = ", ".join(f"{role}s = {role}_{low}" for role in roles)
        return f"previous_end = {f'end_{low - 1}' if low else 0}, end = end_{low}, {chosen};\n"
    middle = (low + high) // 2
    below, above = _search(roles, low, middle), _search(roles, middle, high)
    return f"if (at < end_{middle - 1}) {{ {below} }} else {{ {above} }}"
