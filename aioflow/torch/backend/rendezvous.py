"""Registers the back end, and lets `init_process_group` find the ranks under any launcher."""

from __future__ import annotations

import importlib
import os
import socket
from collections.abc import Iterator
from typing import Any

import torch.distributed as c10d
from torch._C._distributed_c10d import TCPStore

from aioflow.dist import groups, objects
from aioflow.dist.transports import connecting, gloo
from aioflow.runtime import AioflowError, find_placement, get_options, has_mpi_world
from aioflow.torch.backend.process_group import NAME, ProcessGroup

_NEEDED_BY_TORCH = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers  # noqa: SLF001
_from_environment = _handlers["env"]


def register() -> None:
    c10d.Backend.register_backend(NAME, _new_group, extended_api=True, devices=["cpu", "cuda"])
    _handlers["env"] = _from_any_launcher


def _new_group(options: Any, _: object) -> ProcessGroup:
    ranks = options.global_ranks_in_group or range(options.group_size)
    _take_place(ranks[options.group_rank], options)
    connecting.connect(options.store if not options.global_ranks_in_group else None)
    group = groups.named_group(f"torch {options.group_id}", ranks)
    return ProcessGroup(options.store, group, options.group_id, options.timeout)


def _take_place(rank: int, options: Any) -> None:
    size = c10d.get_world_size() if options.global_ranks_in_group else options.group_size
    place = find_placement()
    if place.world_size == 1 < size and not has_mpi_world():  # no launcher, as with `mp.spawn`
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
        groups.world.cache_clear()
        groups.pair.cache_clear()
    elif place[:2] != (rank, size):
        raise AioflowError(
            f"init_process_group was given rank {rank} of {size}, but the launcher made this "
            f"process rank {place.rank} of {place.world_size}"
        )


def _from_any_launcher(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
    """torch's `env://`, which would refuse mpiexec and srun for want of torchrun's variables."""
    get_options()  # starts the session, so that `aioflow inspect ranks` sees gloo's and NCCL's too
    lacking = not all(os.environ.get(name) for name in _NEEDED_BY_TORCH)
    if not lacking or ((place := find_placement()).world_size == 1 and not has_mpi_world()):
        yield from _from_environment(url, **options)
        return
    os.environ.setdefault("LOCAL_RANK", str(place.local_rank))
    if not has_mpi_world():
        yield gloo.open_store(place), place.rank, place.world_size
        return
    host = "127.0.0.1" if place.local_size == place.world_size else socket.gethostname()
    store: Any = None
    if place.rank == 0:  # on any free port
        store = TCPStore(host, 0, is_master=True, wait_for_workers=False, **options)
    address = objects.broadcast_object(store and (host, store.port), key="torch's store").result()
    yield store or TCPStore(*address, **options), place.rank, place.world_size
