"""A connection through a gloo process group of torch's, for launchers that give no MPI world.

A gloo send or receive cannot be tested, only waited for, and a wait that times out closes the whole
group. So each peer has two threads: one receives its control messages, and one waits for transfers.
The second waits only for a transfer that both sides have posted, so that none holds up the next.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, TCPStore

from aioflow._platform import HelperThread, never_free
from aioflow.devices.interface import Array
from aioflow.dist.transports.interface import MAX_CONTROL_BYTES
from aioflow.dist.transports.local_ranks import LocalRanks
from aioflow.runtime import Placement, get_options, store_address

_CONTROL_TAG, _UNUSED_TAG, _FIRST_DATA_TAG = range(3)
_POSTED = -1  # a control message of this transport's own: a send or a receive has been posted
_RECEIVES_AHEAD = 8  # of control messages, since gloo sends only what a receive is waiting for
_NO_TIMEOUT = timedelta(days=3650)  # the engine keeps the time
_CLOSE_TIMEOUT = timedelta(seconds=5)

Transfer = tuple[bool, int]  # whether this rank sends it, and its tag


def open_store(place: Placement) -> Any:
    """The store at the launcher's address, which `init_process_group` can share."""
    hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return TCPStore(
        *store_address(),
        is_master=place.rank == 0 and not hosted,
        timeout=timedelta(seconds=min(2 * get_options().collective_timeout + 60, 1e6)),
        wait_for_workers=False,
        multi_tenant=True,
    )


class _Request:
    """Written by one of its peer's threads, and read by the engine."""

    __slots__ = ("done", "is_data", "work")

    def __init__(self, work: Any, *, is_data: bool) -> None:
        self.work = work
        self.is_data = is_data
        self.done = False


class _Peer:
    def __init__(self, group: Any, rank: int, inbox: deque[tuple[int, Any]]) -> None:
        self._group, self._rank, self._inbox = group, rank, inbox
        self._lock = threading.Lock()  # guards the next two, and the order of `_due`
        self._ours: dict[Transfer, deque[_Request]] = {}  # posted here, and not yet there
        self._theirs: dict[Transfer, int] = {}  # how many are posted there, and not yet here
        self._due: SimpleQueue[_Request | None] = SimpleQueue()
        self._threads = [
            HelperThread(self._receive_control, f"aioflow-gloo-in-{rank}"),
            HelperThread(self._wait_for_transfers, f"aioflow-gloo-out-{rank}"),
        ]

    def send_control(self, message: torch.Tensor) -> _Request:
        """A message to a rank that has gone counts as sent: its going is reported by itself."""
        request = _Request(None, is_data=False)
        with contextlib.suppress(RuntimeError):
            request.work = self._group.send([message], self._rank, _CONTROL_TAG)
        self._due.put(request)
        return request

    def post(self, data: Array, tag: int, *, sends: bool) -> _Request:
        if not data.flags.writeable:  # torch warns of read-only memory
            data = data.copy()
        start = self._group.send if sends else self._group.recv
        request = _Request(
            start([torch.from_numpy(data)], self._rank, _FIRST_DATA_TAG + tag), is_data=True
        )
        self.send_control(_pack((_POSTED, not sends, tag)))
        with self._lock:
            if posted := self._theirs.pop((sends, tag), 0):
                if posted > 1:
                    self._theirs[sends, tag] = posted - 1
                self._due.put(request)
            else:
                self._ours.setdefault((sends, tag), deque()).append(request)
        return request

    def join(self) -> None:
        """Call once the group is closed, which ends every wait."""
        self._due.put(None)
        for thread in self._threads:
            thread.result()

    def _on_posted(self, transfer: Transfer) -> None:
        with self._lock:
            if (requests := self._ours.get(transfer)) is None:
                self._theirs[transfer] = self._theirs.get(transfer, 0) + 1
                return
            self._due.put(requests.popleft())
            if not requests:
                del self._ours[transfer]

    def _receive_control(self) -> None:
        def listen(array: Array) -> tuple[Array, Any]:
            return array, self._group.recv([torch.from_numpy(array)], self._rank, _CONTROL_TAG)

        listening: deque[tuple[Array, Any]] = deque()
        with contextlib.suppress(RuntimeError):  # the connection has closed
            for _ in range(_RECEIVES_AHEAD):
                listening.append(listen(np.empty(MAX_CONTROL_BYTES, np.uint8)))
        with contextlib.suppress(RuntimeError):
            while listening:
                array, work = listening.popleft()
                work.wait(_NO_TIMEOUT)
                message = marshal.loads(array.data)
                if message[0] == _POSTED:
                    self._on_posted(message[1:])
                else:
                    self._inbox.append((self._rank, message))
                with contextlib.suppress(RuntimeError):  # those posted earlier may have been filled
                    listening.append(listen(array))
        self._inbox.append((self._rank, None))

    def _wait_for_transfers(self) -> None:
        while (request := self._due.get()) is not None:
            try:
                if request.work is not None:
                    request.work.wait(_NO_TIMEOUT)
            except RuntimeError:
                if request.is_data:  # it never completes; the peer has gone, which fails the call
                    continue
            request.work, request.done = None, True


class GlooConnection:
    """A `Connection`. The group is its own, and `torch.distributed` does not know of it."""

    piece_bytes = 4 << 20
    tags = (1 << 31) - _FIRST_DATA_TAG

    def __init__(self, place: Placement, store: Any) -> None:
        # torchrun's store may outlive a restart, with the addresses of the attempt before.
        prefix = f"aioflow/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store: Any = PrefixStore(prefix, open_store(place) if store is None else store)
        self._place = place
        self.local_ranks = LocalRanks(place.rank, self._all_gather)
        self._group: Any = ProcessGroupGloo(self._store, *place[:2], _NO_TIMEOUT)
        never_free(self._group)  # its destructor joins threads, which a forked child lacks
        self.dead: set[int] = set()
        self.all_complete: Callable[[list[Any]], bool] = _all_complete
        self._closed = False
        # The peers' threads append messages, and None once a peer has gone.
        self._inbox: deque[tuple[int, Any]] = deque()
        others = [rank for rank in range(place.world_size) if rank != place.rank]
        self._peers = {rank: _Peer(self._group, rank, self._inbox) for rank in others}

    def send(self, traffic: int, data: Array, rank: int, tag: int) -> Any:
        return self._peers[rank].post(data, tag, sends=True)

    def receive(self, traffic: int, data: Array, rank: int, tag: int) -> Any:
        return self._peers[rank].post(data, tag, sends=False)

    def send_control(self, ranks: tuple[int, ...], message: tuple[Any, ...]) -> list[Any]:
        packed = _pack(message)
        return [self._peers[rank].send_control(packed) for rank in ranks if rank not in self.dead]

    def receive_control(self) -> tuple[int, tuple[Any, ...]] | None:
        while self._inbox:
            rank, message = self._inbox.popleft()
            if message is not None:
                return rank, message
            self.dead.add(rank)
        return None

    def finalize(self) -> None:
        with contextlib.suppress(RuntimeError):  # closing may drop what a rank has yet to read
            self._group.barrier().wait(_CLOSE_TIMEOUT)
        self.abandon()

    def abandon(self) -> None:
        """A thread that came back from gloo as the interpreter ends would abort the process."""
        self._closed = True
        for rank in self._peers:
            with contextlib.suppress(RuntimeError):  # only a timeout makes gloo close its sockets
                never_sent = self._group.recv([torch.empty(1)], rank, _UNUSED_TAG)
                never_sent.wait(timedelta(milliseconds=1))
        for peer in self._peers.values():
            peer.join()

    def is_finalized(self) -> bool:
        return self._closed

    def _all_gather(self, own: Any) -> list[Any]:
        keys = [f"process/{rank}" for rank in range(self._place.world_size)]
        self._store.set(keys[self._place.rank], marshal.dumps(own))
        return [marshal.loads(self._store.get(key)) for key in keys]


def _all_complete(requests: list[_Request]) -> bool:
    return all(each.done for each in requests)


def _pack(message: tuple[Any, ...]) -> torch.Tensor:
    return torch.frombuffer(bytearray(marshal.dumps(message)), dtype=torch.uint8)
