"""The life of every call, on the one transport thread.

A call is *ready* when its inputs are, *announced* by a header to its group when its turn comes, and
*moving* once all ranks' headers have come and agree. Nothing here blocks, so a call that waits for
a rank holds up no other, and a rank that has nothing to give still says so.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable
from time import monotonic
from typing import Any

import numpy as np

from aioflow.devices import CPU
from aioflow.dist import connection, groups, headers, host, mail, roster, verdicts
from aioflow.dist.agreement import Ticket
from aioflow.dist.call import Call, Header, Signature, Steps
from aioflow.dist.channels import Channel
from aioflow.dist.gpu import GpuLaunches
from aioflow.dist.orders import Orders
from aioflow.runtime import polling, shutdown
from aioflow.runtime.errors import CollectiveError
from aioflow.runtime.failure import Failure
from aioflow.runtime.instruction import Instruction
from aioflow.runtime.ledger import ledger, lock

_ARRIVED, _MESSAGE, _PROPOSAL, _BROKEN, _LEAVING = range(5)  # the kinds of note

# MPI cannot be waited for without spinning. So after a moment this thread sleeps between polls,
# each time for a share of how long it has waited: less if data is moving, which polls may drive.
_SPIN, _SPIN_WHILE_MOVING = 150e-6, 400e-6
_SLEEP_SHARE, _SLEEP_SHARE_WHILE_MOVING = 1 / 8, 1 / 32
_LONGEST_SLEEP = 0.004
_SWEEP_PERIOD = 0.02


class Transport:
    """`orders` is guarded by the ledger's lock and the rest by `mutex`."""

    def __init__(self) -> None:
        self.lane = polling.PolledLane("transport", self)
        self.mutex = threading.RLock()
        self.orders = Orders()
        self.channels: dict[str, Channel] = {}
        self.mailbox = mail.Mailbox()
        self.roster = roster.Roster()
        self.gpu = GpuLaunches(self._tell_proposal, self.lane.poll_soon)
        self.link: connection.Connection | None = None
        self.live: dict[Call, None] = {}  # ready, and not ended
        self.moving: dict[Call, None] = {}
        self.announced = self.completed = 0  # of the transport order
        self.left: roster.Departure | None = None
        self._due_orders: dict[str, None] = {}
        self._unsent: list[Any] = []  # requests for notes that no call waits for
        self._abandoned: list[object] = []  # MPI or NCCL may still touch their memory
        self._serials = itertools.count()
        self._stirred = False
        self._stirred_at = self._sweep_at = 0.0

    def begin(self, call: Call, spoilt: Failure | None) -> None:
        with self.mutex:
            call.ready, call.failure, call.since = True, spoilt, monotonic()
            self.live[call] = self._due_orders[call.order] = None

    def ahead_of(self, instruction: Instruction[Any]) -> Iterable[Instruction[Any]]:
        return self.orders.ahead_of(instruction)

    def poll(self) -> float | None:
        with self.mutex:
            if self._due_orders and (self.link is not None or self._connect()):
                self._announce_due()
            if self.link is not None and (self.live or self.moving or self._unsent):
                self._hear()
            for call in list(self.moving):
                self._advance(call)
            if not (self.live or self.moving or self._unsent):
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

    def leave(self, departure: roster.Departure) -> None:
        """Tell every rank that this one will issue no more."""
        if self.left is None and self.link is not None:
            self._unsent += self.link.post(groups.world()._peers, (_LEAVING, *departure))
            self.left = departure

    def listen(self) -> bool:
        """Take in the others' news, for exit. False while this rank's own notes are unsent."""
        self._hear()
        self._note_deaths()
        return not self._unsent

    def _connect(self) -> bool:
        attempt = connection.connect()
        if attempt is None:
            return True
        if attempt.done() and attempt.exception() is None:
            self.link = attempt.result()
            if groups.world()._id in self.roster.broken:  # it gave up waiting for this
                self.leave(roster.FAILED)
        elif attempt.done():
            for call in list(self.live):
                self._end(call, attempt.exception())
        return self.link is not None

    def _announce_due(self) -> None:
        self._stirred = True
        due: list[Call] = []
        while self._due_orders:
            order = self._due_orders.popitem()[0]
            with lock:
                due += self.orders.take_due(order)
        for call in due:
            if not call.ended:
                self._announce(call)

    def _announce(self, call: Call) -> None:
        serial = next(self._serials) % (self.link.tags if self.link else 1)
        call.header = header = headers.header_for(call, serial, self.gpu.prepare)
        call.since = monotonic()
        self.announced += not call.order
        if call.name == "recv":
            if (message := self.mailbox.add_receiver(call)) is not None:
                self._claim(message, call)
        elif self.left is not None or call.group._id in self.roster.broken:
            self._end(call, call.failure or self.roster.doom(call, ()) or Failure(None, None))
        elif call.name == "send":
            self._send(call, header)
        else:
            assert self.link is not None
            call.requests = self.link.post(call.group._peers, (_ARRIVED, call.channel, *header))
            self._channel(call.channel).calls.append(call)
            if header.trouble is not None:  # it stays on its channel, for the others' headers
                self._move(call, iter(()))
            self._match(call.channel)

    def _hear(self) -> None:
        assert self.link is not None
        while (received := self.link.next_note()) is not None:
            self._stirred = True
            rank, (kind, *fields) = received
            if kind == _ARRIVED:
                self._channel(fields[0]).hear(rank, Header(*fields[1:]))
                self._match(fields[0])
            elif kind == _MESSAGE:
                self._take_in(mail.incoming(rank, groups.rank(), fields[0], Header(*fields[1:])))
            elif kind == _PROPOSAL:
                self._hear_proposal(rank, *fields)
            elif kind == _BROKEN:
                self.roster.broken.setdefault(fields[0], (fields[1], fields[2]))
            else:
                self.roster.gone[rank] = roster.Departure(*fields)
            if kind in (_BROKEN, _LEAVING):
                self._sweep_at = 0.0
        if self._unsent and self.link.all_complete(self._unsent):
            self._unsent = []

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
                self._fail(
                    call, verdicts.trouble(call, by_rank) or verdicts.mismatch(call, by_rank)
                )
                return
        assert self.link is not None
        if call.device is CPU:
            self._move(call, host.exchange(call, self.link.data[call.traffic]))
        else:
            self._move(call, self.gpu.exchange(call))

    def _send(self, call: Call, header: Header) -> None:
        call.headers = [header]
        steps: Steps = iter(())
        if self.link is None or call.group.size == 1:
            self._take_in(mail.incoming(groups.rank(), groups.rank(), call.channel, header))
        elif (error := self.roster.doom(call, call.group._peers)) is not None:
            call.failure = call.failure or self._failure(call, error)
        else:
            call.requests = self.link.post(call.group._peers, (_MESSAGE, call.channel, *header))
            if header.trouble is None and call.device is CPU:
                steps = mail.send(call, self.link.data[call.traffic])
            elif header.trouble is None:
                steps = self.gpu.exchange(call)
        self._move(call, steps)

    def _take_in(self, message: Call) -> None:
        if (receiver := self.mailbox.add_message(message)) is not None:
            self._claim(message, receiver)

    def _claim(self, message: Call, receiver: Call) -> None:
        message.heir = receiver
        if message.ended:
            self._deliver(message)
        elif message.steps is None:
            self._fetch(message, receiver.device)

    def _fetch(self, message: Call, device: Any) -> None:
        message.since = monotonic()
        sender, header = message.group.ranks[0], message.header
        if header.trouble is not None:
            self._end(message, verdicts.trouble(message, {sender: header}))
        elif not Signature(*header.signature).on_gpu or message.group.size == 1:
            self._move(message, mail.fetch(message, self.link and self.link.data[message.traffic]))
        elif device not in (None, CPU):
            message.device = device
            self._move(message, self._fetch_on_gpu(message))
        elif message.heir is not None:
            error = mail.misfit(message, message.heir)
            self._break(message, str(error), (groups.rank(),))
            self._end(message, error)

    def _fetch_on_gpu(self, message: Call) -> Steps:
        self.gpu.prepare(message)
        yield from self.gpu.exchange(message)

    def _deliver(self, message: Call) -> None:
        receiver = message.heir
        assert receiver is not None
        if not receiver.ended:
            error = message.error or mail.misfit(message, receiver)
            if error is None:
                receiver.buffer.fill(message.buffer.array)  # type: ignore[union-attr]
            self._end(receiver, error)
        message.let_go()

    def _tell_proposal(self, call: Call, ticket: Ticket, time: int) -> None:
        assert self.link is not None
        self._unsent += self.link.post(call.group._peers, (_PROPOSAL, ticket, time))

    def _hear_proposal(self, rank: int, ticket: Ticket, time: int) -> None:
        self.gpu.agreement.hear(ticket, rank, time)
        self.gpu.launch_due()

    def _move(self, call: Call, steps: Steps) -> None:
        call.steps, call.since = steps, monotonic()
        self.moving[call] = None

    def _fail(self, call: Call, error: CollectiveError) -> None:
        """End `call` once its header has gone, which the others need to fail in the same way."""
        call.failure = self._failure(call, error)
        self._move(call, iter(()))

    def _advance(self, call: Call) -> None:
        if call.ended or call.group._id in self.roster.broken:
            self._sweep_at = 0.0
            return
        assert call.steps is not None
        try:
            while not call.requests or self.link.all_complete(call.requests):  # type: ignore[union-attr]
                with np.errstate(all="ignore"):
                    awaited = next(call.steps, call)
                if awaited is None:
                    call.requests = []
                    return
                self._stirred = True
                if not isinstance(awaited, list):
                    call.requests, call.steps = [], None
                    self._end(call, call.failure)
                    return
                call.requests, call.since = awaited, monotonic()
        except Exception as error:
            self._note_deaths()
            if (doom := self.roster.doom(call, ())) is None:
                reason = f"rank {groups.rank()} failed in {call.title}: {error!r}"
                self._break(call, reason, (groups.rank(),))
            self._end(call, doom or error)

    def _sweep(self, now: float) -> None:
        """End the calls that never would."""
        self._sweep_at = now + _SWEEP_PERIOD
        self._note_deaths()
        if shutdown.is_hurried():
            self.leave(roster.FAILED)
            for call in [*self.live, *self.moving]:
                self._end(call, call.failure or Failure(call.instruction, None))
            self._unsent.clear()
            return
        for call, awaited, timed in self._waits():
            late = timed and now - call.since > ledger.options.collective_timeout
            if late and self.roster.doom(call, awaited) is None:
                self._time_out(call, awaited)
            if (error := self.roster.doom(call, awaited)) is not None:
                self._end(call, call.failure or error)
        self.gpu.launch_due()
        if now - self._stirred_at > _SWEEP_PERIOD / 2:
            for message in list(self.mailbox.unfetched()):
                self._fetch(message, self.gpu.device)

    def _waits(self) -> list[tuple[Call, Any, bool]]:
        """Each waiting call, the ranks that it has not heard from, and whether its time runs."""
        if self.link is None:
            return [(call, call.group._peers, True) for call in self.live]
        waits: list[tuple[Call, Any, bool]] = []
        for channel in self.channels.values():
            for index, (call, missing) in enumerate(channel.unmet()):
                first = call.steps is None and not index
                if first and (error := verdicts.trouble(call, channel.arrived_for(call))):
                    self._fail(call, error)
                waits.append((call, missing, not index))
        waits += [(call, call.group._peers, True) for call in self.mailbox.waiting()]
        for call in self.moving:
            waits.append((call, call.group._peers if call.name == "send" else (), True))
        return waits

    def _time_out(self, call: Call, awaited: Any) -> None:
        ranks = tuple(awaited or call.group._peers or call.group.ranks)
        if self.link is None and len(ranks) > 1:
            reason = f"one or more of {verdicts.overdue(call, ranks, 'connect')}"
        else:
            reason = verdicts.overdue(call, ranks, "arrive" if awaited else "carry on")
        if call.name == "recv" and call.steps is None:  # nothing is out of step
            self._end(call, CollectiveError(reason, ranks))
            return
        if self.link is None:
            self.roster.broken[groups.world()._id] = reason, ranks
        self._break(call, reason, ranks)

    def _break(self, call: Call, reason: str, ranks: tuple[int, ...]) -> None:
        reason = verdicts.shortened(reason)
        self.roster.broken[call.group._id] = reason, ranks
        self._sweep_at = 0.0
        if self.link is not None:
            note = _BROKEN, call.group._id, reason, ranks
            self._unsent += self.link.post(call.group._peers, note)

    def _note_deaths(self) -> None:
        for rank in self.link.dead_neighbours() if self.link else ():
            self.roster.gone.setdefault(rank, roster.DIED)

    def _failure(self, call: Call, error: BaseException) -> Failure:
        failure = Failure(call.instruction, error)
        failure.record_unseen()
        return failure

    def _end(self, call: Call, outcome: Failure | BaseException | None) -> None:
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
                self._deliver(call)
            return
        if call.name == "recv":
            self.mailbox.remove(call)
        self.completed += not call.order
        failure = self._failure(call, outcome) if isinstance(outcome, BaseException) else outcome
        instruction = call.instruction
        call.let_go()
        polling.end(instruction, failure)
