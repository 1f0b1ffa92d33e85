"""The life of every call, on the one transport thread.

A call is *ready* when its inputs are, *announced* by a header to its group when its turn comes, and
*moving* once all ranks' headers have come and agree. Nothing here blocks, so a call that waits for
a rank holds up no other, and a rank that has nothing to give still says so.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Iterable
from functools import partial
from itertools import count, islice, repeat
from time import monotonic, thread_time
from typing import Any

import numpy as np

from aioflow.devices import CPU
from aioflow.dist import errors, groups
from aioflow.dist.call import Call, Header, Steps
from aioflow.dist.engine import headers, membership, timeouts
from aioflow.dist.engine.exit_deadlock import Stalemate
from aioflow.dist.engine.point_to_point import Messages
from aioflow.dist.ordering.issue_order import Orders
from aioflow.dist.ordering.launch_order import Ticket
from aioflow.dist.ordering.matching import Channel
from aioflow.dist.transports import cpu, mpi
from aioflow.dist.transports.mpi import ARRIVED, BROKEN, FLUSH, LEAVING, MESSAGE, PROPOSAL, STALLED
from aioflow.dist.transports.nccl import GpuLaunches
from aioflow.runtime import (
    CollectiveError,
    Failure,
    Node,
    end_task,
    locked,
    new_failure,
    poll_soon,
    polled_queue,
)

# MPI cannot be waited for without spinning. So after a moment this thread sleeps between polls,
# each time for a share of how long it has waited: less if data is moving, which polls may drive.
_SPIN, _SPIN_WHILE_MOVING = 150e-6, 400e-6
_SLEEP_SHARE, _SLEEP_SHARE_WHILE_MOVING = 1 / 8, 1 / 32
_LONGEST_SLEEP = 0.004
_SWEEP_PERIOD = 0.02
_SWEEP_SHARE = 1 / 20  # of the time, at most: a sweep looks at every call
_SLICE = 16  # calls
_PUSHES = 32  # a test of a request may send only one of the packets that are queued before it
_LONG_TRANSFER_BYTES = 2 << 20


class Transport:
    """`orders` is guarded by the session's lock and the rest by `mutex`."""

    def __init__(self) -> None:
        self.queue = polled_queue("transport", self)
        self.mutex = threading.RLock()
        self.orders = Orders()
        self.channels: dict[str, Channel] = {}
        self.messages = Messages(self)
        self.roster = membership.Roster()
        self.stalemate = Stalemate()
        self.gpu = GpuLaunches(self._tell_proposal, partial(poll_soon, self.queue))
        self.link: mpi.Connection | None = None
        self.live: dict[Call, None] = {}  # ready, and not ended
        self.moving: dict[Call, None] = {}
        self.announced = self.completed = 0  # of the transport order
        self.left: membership.Departure | None = None
        self._due_orders: dict[str, None] = {}
        self._rota: list[Call] = []
        self._owed: set[int] = set()  # ranks for which MPI may hold back a receipt
        self.unsent: list[Any] = []  # requests for notes that no call waits for
        self._abandoned: list[object] = []  # MPI or NCCL may still touch their memory
        self._serials = count()
        self._quiet = contextvars.Context()  # costs a tenth of `np.errstate`
        self._quiet.run(np.seterr, all="ignore")
        self._stirred = False
        self._stirred_at = self._sweep_at = 0.0

    def begin(self, call: Call, spoilt: Failure | None) -> None:
        with self.mutex:
            call.ready, call.failure, call.since = True, spoilt, monotonic()
            self.live[call] = self._due_orders[call.order] = None

    def ahead_of(self, instruction: Node) -> Iterable[Node]:
        return self.orders.ahead_of(instruction)

    def poll(self) -> float | None:
        with self.mutex:
            try:
                if self._due_orders and (self.link is not None or self._connect()):
                    self._announce_due()
                if self._owed and not self.moving:
                    self._flush()
                if self.link is not None and (self.live or self.moving or self.unsent):
                    self._hear()
            except Exception as error:  # from MPI, as when a connection drops
                self.give_up(f"the link to the other ranks broke: {error}")
                self.unsent.clear()
            for call in list(self.moving) if len(self.moving) <= 3 * _SLICE else self._sample():
                self._advance(call)
            if not (self.live or self.moving or self.unsent or self._owed):
                return None
            now = monotonic()
            if self._stirred:
                self._stirred, self._stirred_at = False, now
            if now >= self._sweep_at:
                self._sweep(now)
            waited = now - self._stirred_at
            if waited < (_SPIN_WHILE_MOVING if self.moving else _SPIN):
                return 0
            share = _SLEEP_SHARE_WHILE_MOVING if self.moving else _SLEEP_SHARE
            return min(waited * share, _LONGEST_SLEEP)

    def _flush(self) -> None:
        """Keep polling until a note has gone out behind the receipts, which senders wait for.

        MPI queues those if a rank's inbox is full, and sends them only while this one polls.
        """
        ranks, self._owed = tuple(self._owed - self.roster.gone.keys()), set()
        if self.link is not None and self.left is None:
            self.unsent += self.link.post(ranks, (FLUSH,))

    def _sample(self) -> list[Call]:
        """Of a long backlog, which few polls change: the oldest, the newest, the rest in turn."""
        if not self._rota:
            self._rota = list(reversed(self.moving))
        in_turn, self._rota[-_SLICE:] = self._rota[-_SLICE:], []
        ends = *islice(self.moving, _SLICE), *islice(reversed(self.moving), _SLICE)
        return [call for call in dict.fromkeys((*ends, *in_turn)) if not call.ended]

    def _sweep(self, now: float) -> None:
        began = thread_time()
        self._sweep_at = now
        timeouts.end_the_doomed(self, now)
        if now - self._stirred_at > _SWEEP_PERIOD / 2:
            self.messages.fetch_early()
        if self._sweep_at:  # else it has found cause for another at once
            self._sweep_at += max(_SWEEP_PERIOD, (thread_time() - began) / _SWEEP_SHARE)

    def is_idle(self) -> bool:
        busy = self.live or self.moving or self.unsent or self.orders.waiting
        return self.link is not None and not busy

    def give_up(self, reason: str) -> None:
        """Fail every call from now on, here and on the other ranks."""
        with self.mutex:
            self.roster.unreachable = reason, (groups.rank(),)
            with contextlib.suppress(Exception):
                self.leave(membership.FAILED)
            for call in [*self.live, *self.moving]:
                self.end(call, self.roster.doom(call, ()))

    def leave(self, departure: membership.Departure) -> None:
        """Tell every rank that this one will issue no more."""
        if self.left is None and self.link is not None:
            self.note_deaths()
            self.left = departure
            self.unsent += self.link.post(groups.world()._peers, (LEAVING, *departure))

    def listen(self) -> bool:
        """Take in the others' news, for exit. False while this rank's own notes are unsent."""
        self._hear()
        self.note_deaths()
        return not self.unsent

    def _connect(self) -> bool:
        attempt = mpi.connect()
        if attempt is None:
            return True
        if attempt.done() and attempt.exception() is None:
            self.link = attempt.result()
            if self.roster.unreachable is not None:
                self.leave(membership.FAILED)
        elif attempt.done():
            for call in list(self.live):
                self.end(call, attempt.exception())
        return self.link is not None

    def _announce_due(self) -> None:
        self._stirred = True
        due: list[Call] = []
        while self._due_orders:
            order = self._due_orders.popitem()[0]
            due += locked(self.orders.take_due, order)
        for call in due:
            if not call.ended:
                self._announce(call)

    def _announce(self, call: Call) -> None:
        serial = next(self._serials) % (self.link.tags if self.link else 1)
        call.header = header = headers.header_for(call, serial, self.gpu.prepare)
        call.since = monotonic()
        self.announced += not call.order
        if call.name == "recv":
            self.messages.receive(call)
        elif self.left is not None or call.group._id in self.roster.broken:
            self.end(call, call.failure or self.roster.doom(call, ()) or new_failure(None, None))
        elif call.name == "send":
            self.messages.send(call)
        else:
            assert self.link is not None
            call.requests = self.link.post(call.group._peers, (ARRIVED, call.channel, *header))
            self._channel(call.channel).calls.append(call)
            if header.trouble is not None:  # it stays on its channel, for the others' headers
                self.move(call, iter(()))
            self._match(call.channel)

    def _hear(self) -> None:
        assert self.link is not None
        while (received := self.link.next_note()) is not None:
            self._stirred = True
            rank, (kind, *fields) = received
            if kind == ARRIVED:
                self._channel(fields[0]).hear(rank, Header(*fields[1:]))
                self._match(fields[0])
            elif kind == MESSAGE:
                self.messages.take_in(rank, fields[0], Header(*fields[1:]))
            elif kind == PROPOSAL:
                self._hear_proposal(rank, *fields)
            elif kind == STALLED:
                self.stalemate.hear(rank)
            elif kind == BROKEN:
                self.roster.broken.setdefault(fields[0], (fields[1], fields[2]))
            elif kind == LEAVING:
                self.roster.gone[rank] = membership.Departure(*fields)
            if kind in (BROKEN, LEAVING):
                self._sweep_at = 0.0
        if self.unsent and any(map(self.link.all_complete, repeat(self.unsent, _PUSHES))):
            self.unsent = []

    def _channel(self, name: str) -> Channel:
        if name not in self.channels:
            self.channels[name] = Channel()
        return self.channels[name]

    def _match(self, name: str) -> None:
        channel = self.channels[name]
        while channel.is_met():
            call, arrived = channel.pop()
            if channel.calls:
                channel.calls[0].since = monotonic()
            if not call.ended and call.steps is None:
                self._start(call, arrived)
        if not channel.calls and not channel.heard:
            del self.channels[name]

    def _start(self, call: Call, arrived: dict[int, Header]) -> None:
        own = call.header
        call.headers = [arrived.get(rank, own) for rank in call.group.ranks]
        for header in call.headers:
            if header.trouble is not None or header.signature != own.signature:
                by_rank = dict(zip(call.group.ranks, call.headers, strict=True))
                self.fail(call, errors.trouble(call, by_rank) or errors.mismatch(call, by_rank))
                return
        assert self.link is not None
        if call.input is not None and call.input.nbytes >= _LONG_TRANSFER_BYTES:
            self.link.neighbours.move_apart()
        if call.device is CPU:
            self.move(call, cpu.exchange(call, self.link.data[call.traffic]))
        else:
            self.move(call, self.gpu.exchange(call))

    def _tell_proposal(self, call: Call, ticket: Ticket, time: int) -> None:
        assert self.link is not None
        self.unsent += self.link.post(call.group._peers, (PROPOSAL, ticket, time))

    def _hear_proposal(self, rank: int, ticket: Ticket, time: int) -> None:
        self.gpu.agreement.hear(ticket, rank, time)
        self.gpu.launch_due()

    def move(self, call: Call, steps: Steps) -> None:
        call.steps, call.since = steps, monotonic()
        # One collective at a time fills no inbox, and a payload in a header needs no receipt.
        if (self.moving or call.name == "recv") and call.header.payload is None:
            self._owed.update(call.group._peers)
        self.moving[call] = None

    def fail(self, call: Call, error: CollectiveError) -> None:
        """End `call` once its header has gone, which the others need to fail in the same way."""
        call.failure = self.failure(call, error)
        self.move(call, iter(()))

    def _advance(self, call: Call) -> None:
        if call.ended or call.group._id in self.roster.broken:
            self._sweep_at = 0.0
            return
        assert call.steps is not None
        try:
            while not call.requests or self.link.all_complete(call.requests):  # type: ignore[union-attr]
                awaited = self._quiet.run(next, call.steps, call)
                if awaited is None:
                    call.requests = []
                    return
                self._stirred = True
                if not isinstance(awaited, list):
                    call.requests, call.steps = [], None
                    self.end(call, call.failure)
                    return
                call.requests, call.since = awaited, monotonic()
        except Exception as error:
            self.note_deaths()
            if (doom := self.roster.doom(call, ())) is None:
                reason = f"rank {groups.rank()} failed in {call.title}: {error!r}"
                self.break_group(call, reason, (groups.rank(),))
            self.end(call, doom or error)

    def break_group(self, call: Call, reason: str, ranks: tuple[int, ...]) -> None:
        reason = errors.shortened(reason)
        self.roster.broken[call.group._id] = reason, ranks
        self._sweep_at = 0.0
        if self.link is not None:
            note = BROKEN, call.group._id, reason, ranks
            self.unsent += self.link.post(call.group._peers, note)

    def note_deaths(self) -> None:
        if self.link is not None:
            self.link.dead.update(self.link.neighbours.dead())
            for rank in self.link.dead:
                self.roster.gone.setdefault(rank, membership.DIED)

    def failure(self, call: Call, error: BaseException) -> Failure:
        return new_failure(call.instruction, error).report()

    def end(self, call: Call, outcome: Failure | BaseException | None) -> None:
        if call.ended:
            return
        call.ended = self._stirred = True
        self.live.pop(call, None)
        self.moving.pop(call, None)
        if call.requests or call.steps is not None:
            self._abandoned += call.requests, call.steps, call.input, call.output, call.launch
            if call.device is not CPU:
                self.gpu.abandon(call)
        if call.instruction is None:  # a message, which is kept until a `recv` claims it
            call.error = outcome.see() if isinstance(outcome, Failure) else outcome
            if call.heir is not None:
                self.messages.deliver(call)
            return
        if call.name == "recv":
            self.messages.mailbox.remove(call)
        self.completed += not call.order
        failure = self.failure(call, outcome) if isinstance(outcome, BaseException) else outcome
        instruction, snapshot = call.instruction, None if failure else call.snapshot()
        call.let_go()
        end_task(instruction, snapshot, failure)
