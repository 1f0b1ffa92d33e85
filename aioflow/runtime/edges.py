"""An instruction's neighbours in the order, whichever way they are stored. Under the lock."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aioflow.runtime.instruction import Instruction


def predecessors(instruction: Instruction[Any]) -> Collection[Instruction[Any]]:
    stored = instruction._predecessors
    return () if stored is None else stored if isinstance(stored, set) else (stored,)


def successors(instruction: Instruction[Any]) -> Collection[Instruction[Any]]:
    stored = instruction._successors
    return () if stored is None else stored if isinstance(stored, list) else (stored,)


def add_successor(earlier: Instruction[Any], later: Instruction[Any]) -> None:
    stored = earlier._successors
    if stored is None:
        earlier._successors = later
    elif isinstance(stored, list):
        stored.append(later)
    else:
        earlier._successors = [stored, later]
