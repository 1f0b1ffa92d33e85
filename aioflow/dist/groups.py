"""The ranks that take part in a collective."""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from aioflow.dist.transports import connecting
from aioflow.runtime import find_placement, has_mpi_world, type_name

# How many groups of each name and ranks have been made. `next` is atomic, so it needs no lock.
_made: defaultdict[tuple[str, tuple[int, ...]], Iterator[int]] = defaultdict(itertools.count)


class Group:
    """Some ranks of the job, in a fixed order. Made by `af.dist.new_group`."""

    __slots__ = ("_id", "_peers", "rank", "ranks", "size")

    def __init__(self, ranks: tuple[int, ...], identity: str, own_rank: int) -> None:
        self.ranks = ranks
        self.size = len(ranks)
        self.rank = ranks.index(own_rank) if own_rank in ranks else None
        """This process's position in `ranks`, or None if it is no member."""
        self._id = identity
        self._peers = tuple(rank for rank in ranks if rank != own_rank)

    def __await__(self) -> Generator[Any, None, Group]:
        yield from ()
        return self

    def __repr__(self) -> str:
        return f"Group({list(self.ranks)})"


@functools.cache
def world() -> Group:
    place = find_placement()
    # Now, so that the others are told if this rank exits before its first call. Otherwise that
    # call connects, since it takes the import of torch.
    if has_mpi_world():
        connecting.connect()
    return Group(tuple(range(place.world_size)), "", place.rank)


def rank() -> int:
    """This process's number in the job, from 0."""
    return world().rank or 0


def local_rank() -> int:
    """This process's number among the ranks on its machine."""
    return find_placement().local_rank


def world_size() -> int:
    """How many ranks the job has."""
    return world().size


def new_group(ranks: Iterable[int]) -> Group:
    """A group for the `group=` of collectives. Every member makes it; other ranks need not.

    It communicates nothing: groups of the same ranks are matched in the order that they were made.
    """
    return named_group("", ranks)


def named_group(name: str, ranks: Iterable[int]) -> Group:
    """`new_group`, matched only with the other ranks' groups of that name."""
    members = tuple(checked_rank("new_group", each) for each in ranks)
    if not members or len(set(members)) < len(members):
        raise ValueError(f"new_group: expected one or more different ranks, not {list(members)}")
    identity = digest(repr((name, members, next(_made[name, members]))))
    return Group(members, identity, rank())


def member_group(caller: str, group: Group | None) -> Group:
    """`group`, or all ranks for None. Raises unless this rank is a member."""
    if group is None:
        return world()
    if not isinstance(group, Group):
        raise TypeError(f"{caller}: group must come from new_group, not be {type_name(group)}")
    if group.rank is None:
        raise ValueError(f"{caller}: rank {rank()} is not in {group}")
    return group


def checked_rank(caller: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{caller}: a rank is an integer, not {type_name(value)}") from None
    if not 0 <= number < world_size():
        raise ValueError(f"{caller}: there is no rank {number} in a job of {world_size()}")
    return number


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=10).hexdigest()


@functools.cache
def pair(sender: int, receiver: int) -> Group:
    """The group for messages from `sender` to `receiver`."""
    ranks = (sender,) if sender == receiver else (sender, receiver)
    return Group(ranks, f"{sender}>{receiver}", rank())
