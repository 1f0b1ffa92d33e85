"""Collectives between the ranks of a job. They complete, or fail on every rank with the cause.

Each call returns at once, and cannot be cancelled. Its input is a tensor, an array or a number, of
any size. The collectives on tensors of one shape, and `average_gradients`, also work inside
`@af.graph`.

Keywords:
    out: A tensor to fill. `out=t` works in place.
    group: The ranks that take part. `root`, `to` and `source` are still ranks of the whole job.
    key: A string, an integer or a tuple of them. The nth call with a key is matched with each
        other rank's nth. Calls without one are matched by issue order, and each launches only
        after those before it have; they may complete in any order.
    overlap: By default a call runs beside compute. With False it waits for its turn on the current
        stream, and on a GPU runs on that CUDA stream.

The dtype is kept, except that the mean of integers or bools is float64. For bools, "sum" is or and
"prod" (or "product") is and. On the CPU, 16-bit floats are summed in float32, and all ranks get the
same bits. On a GPU the ranks first agree on NCCL's launch order, in one more round of messages.

Over MPI, a rank joins as `aioflow run` starts it, or else at its first use of `af.dist`, even
`rank()`. One that is killed is noticed at once on its machine, and elsewhere by the launcher or the
timeout. Over gloo, a rank joins at its first collective or `init_process_group("aioflow")`, and one
that is killed is noticed as its connections close. MPI takes one thread; gloo takes one, its own,
and two for each other rank.

A waiting rank sleeps between polls, for 4 ms at most. On an event loop, a call of up to 4 KiB may
run in the caller for 0.1 ms. If a signal handler raises during that time, communication fails on
all ranks.

In the source, `collectives` has the calls and `issuing` makes their instructions. When a call's
turn comes, `engine` sends every other rank a header with its op, shape, dtype and line. All ranks
match the same headers in `ordering`, so all reach the same verdict. `transports` move the data.
"""

from aioflow.dist.collectives import (
    all_concat,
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
from aioflow.dist.objects import all_gather_object, broadcast_object

__all__ = [
    "Group",
    "all_concat",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "all_to_all",
    "average_gradients",
    "barrier",
    "broadcast",
    "broadcast_object",
    "local_rank",
    "new_group",
    "rank",
    "recv",
    "reduce_scatter",
    "send",
    "world_size",
]
