"""Measuring a graph twice: with NumPy alone, and with the `native` extra."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from harness import Figure, against, describe

import aioflow as af

INSTALLS = {"NumPy alone": False, "native code": True}


def with_each_install(run: Callable[[], Any]) -> dict[str, Callable[[], Any]]:
    import llvmlite  # noqa: F401 (without it, both rows would be NumPy's)

    def contender(native: bool) -> Any:
        af.configure(native=native)
        return run()

    return {install: partial(contender, native) for install, native in INSTALLS.items()}


def for_each_install(
    work: str, seconds: dict[str, float], target: float, beside: str | None = None, **units: Any
) -> Iterator[Figure]:
    """The contender `beside` is reported, but sets no target."""
    peers = {name: value for name, value in seconds.items() if name not in {beside, *INSTALLS}}
    aside = f"; {describe({beside: seconds[beside]}, **units)}" if beside else ""
    for install in INSTALLS:
        pair = {"aioflow": seconds[install], **peers}
        figure = against(f"{work}, {install}", pair, target, **units)
        yield dataclasses.replace(figure, detail=figure.detail + aside)
