"""In asyncio's debug mode, says which `await` to write in place of a call that blocks the loop."""

from __future__ import annotations

import warnings

from aioflow._platform import is_ours, running_loop, stack_outwards
from aioflow.runtime.context import this_thread

_SCALAR_CONVERSIONS = ("bool", "complex", "float", "int")
# By the name of our function that was called: what the user wrote, and what to write.
_ADVICE = {
    "numpy": ("t.numpy()", "await t"),
    "item": ("t.item()", "(await t).item()"),
    "tolist": ("t.tolist()", "(await t).tolist()"),
    **{f"__{name}__": (f"{name}(t)", f"{name}(await t)") for name in _SCALAR_CONVERSIONS},
    "tobytes": ("t.tobytes()", "(await t).tobytes()"),
    "__round__": ("round(t)", "round((await t).item())"),
    "__index__": ("a tensor as an index", "int(await t)"),
    "__format__": ("formatting a tensor", "format(await t, ...)"),
    "_contains": ("x in t", "x in await t"),
    **dict.fromkeys(
        ("__array__", "__array_function__", "__array_ufunc__"),
        ("giving a tensor to NumPy", "await t"),
    ),
    "__dlpack__": ("exporting a tensor", "await t.ready()"),
    "__reduce__": ("pickling a tensor", "await asyncio.to_thread(pickle.dumps, ...)"),
    "result": ("instruction.result()", "await instruction"),
    "synchronize": ("af.synchronize()", "await af.drain()"),
    "reset": ("session.reset()", "await session.areset()"),
}
_SHAPE_ADVICE = "asking for a shape that depends on data", "await t.ready()"


def warn_if_on_a_debugged_loop() -> None:
    """Called by a thread that is about to block."""
    loop = running_loop()
    if loop is None or not loop.get_debug() or this_thread.worker is not None:
        return
    advice = None
    for level, frame in enumerate(stack_outwards(), 1):  # noqa: B007
        package = frame.f_globals.get("__name__", "").split(".")[0]
        if package != "numpy" and not is_ours(frame.f_code):
            break
        name = frame.f_code.co_name
        if advice is not _SHAPE_ADVICE:
            advice = _SHAPE_ADVICE if name in ("shape", "dtype") else _ADVICE.get(name, advice)
    if advice is not None:  # back-pressure has a warning of its own
        warnings.warn(
            f"{advice[0]} blocks the event loop at {frame.f_code.co_filename}:{frame.f_lineno}; "
            f"use `{advice[1]}`",
            RuntimeWarning,
            stacklevel=level,
        )
