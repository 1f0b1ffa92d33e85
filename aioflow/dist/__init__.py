"""Collectives between the ranks of a job. They complete, or fail on every rank with the cause."""

from aioflow.dist.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    recv,
    reduce_scatter,
    send,
)
from aioflow.dist.gradients import average_gradients
from aioflow.dist.groups import Group, local_rank, new_group, rank, world_size

__all__ = [
    "Group",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "average_gradients",
    "barrier",
    "broadcast",
    "local_rank",
    "new_group",
    "rank",
    "recv",
    "reduce_scatter",
    "send",
    "world_size",
]
