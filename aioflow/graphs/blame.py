"""Ties what goes wrong in a replay to the line that was traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from aioflow.graphs.ir import Node
from aioflow.runtime import add_note, format_stack


def note(node: Node, error: BaseException) -> None:
    where = format_stack(node.origin) or "  an unrecorded line"
    add_note(error, f"In a graph, {node.label!r} was traced at:\n{where}")


def guarded(node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under the `np.errstate` that the traced function had entered."""
    return function if node.errors is None else np.errstate(**node.errors)(function)
