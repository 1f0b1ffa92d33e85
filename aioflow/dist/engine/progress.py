"""Drives every call from ready to completed or failed, by polling on one thread.

1. A call is *ready* once its input is.
2. When it is first in its issue order it is *announced*: a header goes to the rest of its group.
3. Once all the group's headers have come and agree, it is *in flight*: a transport moves the data.

Nothing here blocks, so a call that waits for a rank holds up no other. A rank whose input failed
still sends a header, which carries the reason, so the call fails everywhere instead of hanging.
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
from aioflow.dist.call import Call, Header, IncomingMessage, Steps
from aioflow.dist.engine import headers, membership, timeouts
from aioflow.dist.engine.exit_deadlock import ExitDeadlockDetector
from aioflow.dist.engine.point_to_point import PointToPoint
from aioflow.dist.ordering.issue_order import IssueOrder
from aioflow.dist.ordering.launch_order import CallId
from aioflow.dist.ordering.matching import Channel
from aioflow.dist.transports import connecting, cpu
from aioflow.dist.transports.interface import (
    ARRIVED,
    BROKEN,
    FLUSH,
    LEAVING,
    MESSAGE,
    POINT_TO_POINT,
    PROPOSAL,
    STALLED,
    Connection,
)
from aioflow.dist.transports.nccl import NcclTransport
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

# MPI's own waits spin a core. So the thread spins briefly, then sleeps between polls for a fraction
# of the time since the last progress. The fraction is smaller during a transfer, which polls drive.
_SPIN, _SPIN_IN_FLIGHT = 150e-6, 400e-6
_SLEEP_FRACTION, _SLEEP_FRACTION_IN_FLIGHT = 1 / 8, 1 / 32
_MAX_SLEEP = 0.004
_CHECK_PERIOD = 0.02  # seconds between checks for timeouts and lost ranks
_CHECK_SHARE = 1 / 20  # a check visits every call, so it may take at most this share of the time
_SAMPLE = 16  # calls; see `_sample`
_SEND_ATTEMPTS = 32  # each MPI_Test may send only one of the packets queued before the request


class ProgressEngine:
    """`issue_order` is guarded by the session's lock, and the rest by `mutex`."""

    def __init__(self) -> None:
        self.queue = polled_queue("transport", self)
        self.mutex = threading.RLock()
        self.issue_order = IssueOrder()
        self.channels: dict[str, Channel] = {}
        self.messages = PointToPoint(self)
        self.membership = membership.Membership()
        self.exit_deadlock = ExitDeadlockDetector()
        self.nccl = NcclTransport(self._send_proposal, partial(poll_soon, self.queue))
        self.connection: Connection | None = None
        self.active: dict[Call, None] = {}  # ready, and not ended
        self.in_flight: dict[Call, None] = {}
        self.announced = self.completed = 0  # counts of collectives, without messages
        self.departure: membership.Departure | None = None  # once this rank has left
        self._due_orders: dict[str, None] = {}
        self._unpolled: list[Call] = []
        self._needs_flush: set[int] = set()  # ranks; see `_flush`
        self.unsent: list[Any] = []  # requests of control messages that no call waits for
        self._abandoned: list[object] = []  # MPI or NCCL may still touch their memory
        self._serials = count()
        self._no_float_warnings = contextvars.Context()  # costs a tenth of `np.errstate`
        self._no_float_warnings.run(np.seterr, all="ignore")
        self._progressed = False
        self._progressed_at = self._next_check = 0.0

    def begin(self, call: Call, input_failure: Failure | None) -> None:
        """Called by the runtime once the call's input is ready, or has failed."""
        with self.mutex:
            call.ready, call.failure, call.since = True, input_failure, monotonic()
            self.active[call] = self._due_orders[call.route.order] = None

    def ahead_of(self, instruction: Node) -> Iterable[Node]:
        return self.issue_order.ahead_of(instruction)

    def poll(self) -> float | None:
        """Advance every call. Returns the seconds until the next poll, or None when idle."""
        with self.mutex:
            try:
                if self._due_orders and (self.connection is not None or self._connect()):
                    self._announce_due()
                if self._needs_flush and not self.in_flight:
                    self._flush()
                if self.connection is not None and (self.active or self.in_flight or self.unsent):
                    self._receive_control()
            except Exception as error:  # from the transport, as when a connection drops
                self.give_up(f"the link to the other ranks broke: {error}")
                self.unsent.clear()
            few = len(self.in_flight) <= 3 * _SAMPLE
            for call in list(self.in_flight) if few else self._sample():
                self._advance(call)
            if not (self.active or self.in_flight or self.unsent or self._needs_flush):
                return None
            now = monotonic()
            if self._progressed:
                self._progressed, self._progressed_at = False, now
            if now >= self._next_check:
                self._check(now)
            waited = now - self._progressed_at
            if waited < (_SPIN_IN_FLIGHT if self.in_flight else _SPIN):
                return 0
            fraction = _SLEEP_FRACTION_IN_FLIGHT if self.in_flight else _SLEEP_FRACTION
            return min(waited * fraction, _MAX_SLEEP)

    def _flush(self) -> None:
        """Make sure that MPI's acknowledgements reach the ranks that sent us data.

        If a sender's inbox is full, MPI queues them here and sends them only while this rank
        polls. An empty control message queues behind them, and polling goes on until it is sent.
        """
        ranks, self._needs_flush = tuple(self._needs_flush - self.membership.departed.keys()), set()
        if self.departure is None:
            self.notify(ranks, FLUSH)

    def _sample(self) -> list[Call]:
        """The part of a long backlog to poll now: the oldest, the newest, and others in turn."""
        if not self._unpolled:
            self._unpolled = list(reversed(self.in_flight))
        in_turn, self._unpolled[-_SAMPLE:] = self._unpolled[-_SAMPLE:], []
        ends = *islice(self.in_flight, _SAMPLE), *islice(reversed(self.in_flight), _SAMPLE)
        return [call for call in dict.fromkeys((*ends, *in_turn)) if not call.ended]

    def _check(self, now: float) -> None:
        began = thread_time()
        self._next_check = now
        timeouts.fail_stuck_calls(self, now)
        if now - self._progressed_at > _CHECK_PERIOD / 2:
            self.messages.prefetch()
        if self._next_check:  # zero if the check asked for another at once
            self._next_check += max(_CHECK_PERIOD, (thread_time() - began) / _CHECK_SHARE)

    def is_idle(self) -> bool:
        busy = self.active or self.in_flight or self.unsent or self.issue_order.waiting
        return self.connection is not None and not busy

    def give_up(self, reason: str) -> None:
        """Fail every call from now on, here and on the other ranks."""
        with self.mutex:
            self.membership.unreachable = reason, (groups.rank(),)
            with contextlib.suppress(Exception):
                self.leave(membership.FAILED)
            for call in [*self.active, *self.in_flight]:
                self.end(call, self.membership.error_for(call, ()))

    def leave(self, departure: membership.Departure) -> None:
        """Tell every rank that this one will issue no more."""
        if self.departure is None and self.connection is not None:
            self.detect_dead_ranks()
            self.departure = departure
            self.notify(groups.world()._peers, LEAVING, *departure)

    def notify(self, ranks: tuple[int, ...], *message: object) -> None:
        """Send a control message that no call waits for."""
        if self.connection is not None:
            self.unsent += self.connection.send_control(ranks, message)

    def poll_for_exit(self) -> bool:
        """Receive control messages. Returns whether all of this rank's own have been sent."""
        self._receive_control()
        self.detect_dead_ranks()
        return not self.unsent

    def _connect(self) -> bool:
        attempt = connecting.connect()
        if attempt is None:
            return True
        if attempt.done() and attempt.exception() is None:
            self.connection = attempt.result()
            if self.membership.unreachable is not None:
                self.leave(membership.FAILED)
        elif attempt.done():
            for call in list(self.active):
                self.end(call, attempt.exception())
        return self.connection is not None

    def _announce_due(self) -> None:
        self._progressed = True
        due: list[Call] = []
        while self._due_orders:
            order = self._due_orders.popitem()[0]
            due += locked(self.issue_order.take_due, order)
        for call in due:
            if not call.ended:
                self._announce(call)

    def _announce(self, call: Call) -> None:
        serial = next(self._serials) % (self.connection.tags if self.connection else 1)
        call.header = header = headers.header_for(call, serial, self.nccl.prepare)
        call.since = monotonic()
        self.announced += call.route.traffic != POINT_TO_POINT
        if call.name == "recv":
            self.messages.receive(call)
        elif self.departure is not None or call.group._id in self.membership.broken:
            cause = call.failure or self.membership.error_for(call, ())
            self.end(call, cause or new_failure(None, None))
        elif call.name == "send":
            self.messages.send(call)
        else:
            assert self.connection is not None
            call.requests = self.connection.send_control(
                call.group._peers, (ARRIVED, call.route.channel, *header)
            )
            self._channel(call.route.channel).calls.append(call)
            if header.problem is not None:  # fail now; it stays on the channel to be matched
                self.start_transfer(call, iter(()))
            self._match(call.route.channel)

    def _receive_control(self) -> None:
        assert self.connection is not None
        while (received := self.connection.receive_control()) is not None:
            self._progressed = True
            rank, (kind, *fields) = received
            if kind == ARRIVED:
                self._channel(fields[0]).add_header(rank, Header(*fields[1:]))
                self._match(fields[0])
            elif kind == MESSAGE:
                self.messages.on_arrival(rank, fields[0], Header(*fields[1:]))
            elif kind == PROPOSAL:
                self._receive_proposal(rank, *fields)
            elif kind == STALLED:
                self.exit_deadlock.on_stalled(rank)
            elif kind == BROKEN:
                self.membership.broken.setdefault(fields[0], (fields[1], fields[2]))
            elif kind == LEAVING:
                self.membership.departed[rank] = membership.Departure(*fields)
            if kind in (BROKEN, LEAVING):
                self._next_check = 0.0
        if self.unsent and any(
            map(self.connection.all_complete, repeat(self.unsent, _SEND_ATTEMPTS))
        ):
            self.unsent = []

    def _channel(self, name: str) -> Channel:
        if name not in self.channels:
            self.channels[name] = Channel()
        return self.channels[name]

    def _match(self, name: str) -> None:
        channel = self.channels[name]
        while channel.is_matched():
            call, arrived = channel.pop()
            if channel.calls:
                channel.calls[0].since = monotonic()
            if not call.ended and call.steps is None:
                self._start(call, arrived)
        if not channel.calls and not channel.received:
            del self.channels[name]

    def _start(self, call: Call, arrived: dict[int, Header]) -> None:
        own = call.header
        call.headers = [arrived.get(rank, own) for rank in call.group.ranks]
        for header in call.headers:
            if header.problem is not None or header.signature != own.signature:
                by_rank = dict(zip(call.group.ranks, call.headers, strict=True))
                self.fail(call, errors.peer_error(call, by_rank) or errors.mismatch(call, by_rank))
                return
        if own.rows is not None:
            by_rank = dict(zip(call.group.ranks, call.headers, strict=True))
            if (error := errors.rows_mismatch(call, by_rank)) is not None:
                self.fail(call, error)
                return
        assert self.connection is not None
        if call.device is CPU:
            self.start_transfer(call, cpu.exchange(call, self.connection))
        else:
            self.start_transfer(call, self.nccl.exchange(call))

    def _send_proposal(self, call: Call, call_id: CallId, time: int) -> None:
        self.notify(call.group._peers, PROPOSAL, call_id, time)

    def _receive_proposal(self, rank: int, call_id: CallId, time: int) -> None:
        self.nccl.order.add_proposal(call_id, rank, time)
        self.nccl.launch_due()

    def start_transfer(self, call: Call, steps: Steps) -> None:
        call.steps, call.since = steps, monotonic()
        # A lone collective cannot fill an inbox, and data sent in a header is not acknowledged.
        if (self.in_flight or call.name == "recv") and call.header.payload is None:
            self._needs_flush.update(call.group._peers)
        self.in_flight[call] = None

    def fail(self, call: Call, error: CollectiveError) -> None:
        """Fail `call` once its header is sent: the other ranks need that to fail the same way."""
        call.failure = self.failure(call, error)
        self.start_transfer(call, iter(()))

    def _advance(self, call: Call) -> None:
        if call.ended or call.group._id in self.membership.broken:
            self._next_check = 0.0
            return
        assert call.steps is not None
        try:
            while not call.requests or self.connection.all_complete(call.requests):  # type: ignore[union-attr]
                awaited = self._no_float_warnings.run(next, call.steps, call)
                if awaited is None:
                    call.requests = []
                    return
                self._progressed = True
                if not isinstance(awaited, list):
                    call.requests, call.steps = [], None
                    self.end(call, call.failure)
                    return
                call.requests, call.since = awaited, monotonic()
        except Exception as error:
            self.detect_dead_ranks()
            if (known := self.membership.error_for(call, ())) is None:
                reason = f"rank {groups.rank()} failed in {call.title}: {error!r}"
                self.break_group(call, reason, (groups.rank(),))
            self.end(call, known or error)

    def break_group(self, call: Call, reason: str, ranks: tuple[int, ...]) -> None:
        """Fail all present and future calls of the call's group, on every rank."""
        reason = errors.truncate(reason)
        self.membership.broken[call.group._id] = reason, ranks
        self._next_check = 0.0
        self.notify(call.group._peers, BROKEN, call.group._id, reason, ranks)

    def detect_dead_ranks(self) -> None:
        if self.connection is not None:
            self.connection.dead.update(self.connection.local_ranks.dead())
            for rank in self.connection.dead:
                self.membership.departed.setdefault(rank, membership.DIED)

    def failure(self, call: Call, error: BaseException) -> Failure:
        return new_failure(call.instruction, error).report()

    def end(self, call: Call, outcome: Failure | BaseException | None) -> None:
        if call.ended:
            return
        call.ended = self._progressed = True
        self.active.pop(call, None)
        self.in_flight.pop(call, None)
        if call.requests or call.steps is not None:
            self._abandoned += call.requests, call.steps, call.input, call.output, call.launch
            if call.device is not CPU:
                self.nccl.abandon(call)
        if isinstance(call, IncomingMessage):  # it is kept for its `recv`
            call.error = outcome.see() if isinstance(outcome, Failure) else outcome
            if call.receiver is not None:
                self.messages.deliver(call)
            return
        if call.name == "recv":
            self.messages.mailbox.remove(call)
        self.completed += call.route.traffic != POINT_TO_POINT
        failure = self.failure(call, outcome) if isinstance(outcome, BaseException) else outcome
        instruction, snapshot = call.instruction, None if failure else call.snapshot()
        assert instruction is not None
        call.release()
        end_task(instruction, snapshot, failure)
