"""Splitting an array along one axis, to share it among threads."""

from __future__ import annotations

from collections.abc import Iterable

from aioflow.devices.interface import Shape


def axis_to_split(shape: Shape, pieces: int, among: Iterable[int]) -> int:
    """The outermost axis that is long enough, as that keeps pieces contiguous; else the longest."""
    return max(among, key=lambda axis: min(shape[axis], pieces))


def split_axis(axis: int, length: int, pieces: int) -> list[tuple[slice, ...]]:
    """Indices for at most `pieces` nearly equal parts of `axis`."""
    pieces = min(pieces, length)
    outer = (slice(None),) * axis
    return [
        (*outer, slice(length * i // pieces, length * (i + 1) // pieces)) for i in range(pieces)
    ]
