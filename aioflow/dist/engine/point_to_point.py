"""`send` and `recv`.

A message may be fetched before its `recv` is issued, so that ranks which all await their sends do
not deadlock. That happens only while this rank is itself waiting, so a fast sender still gets
back-pressure.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.devices.dtypes import dtype_to_text
from aioflow.dist import errors, groups
from aioflow.dist.call import Call, Header, IncomingMessage, Route, Signature, Steps
from aioflow.dist.ordering.mailbox import Mailbox
from aioflow.dist.transports import cpu
from aioflow.dist.transports.interface import MESSAGE, POINT_TO_POINT, Connection
from aioflow.runtime import CollectiveMismatch
from aioflow.tensor import Buffer, spec_of

if TYPE_CHECKING:
    from aioflow.dist.engine.progress import ProgressEngine


class PointToPoint:
    """Part of the progress engine, and guarded by its mutex."""

    def __init__(self, engine: ProgressEngine) -> None:
        self.mailbox = Mailbox()
        self._engine = engine

    def send(self, call: Call) -> None:
        engine, header, peers = self._engine, call.header, call.group._peers
        call.headers = [header]
        steps: Steps = iter(())
        if engine.connection is None or not peers:
            self.on_arrival(groups.rank(), call.route.channel, header)
        elif (error := engine.membership.error_for(call, peers)) is not None:
            call.failure = call.failure or engine.failure(call, error)
        else:
            call.requests = engine.connection.send_control(
                peers, (MESSAGE, call.route.channel, *header)
            )
            if header.problem is None and call.device is CPU:
                steps = _send_on_cpu(call, engine.connection)
            elif header.problem is None:
                steps = engine.nccl.exchange(call)
        engine.start_transfer(call, steps)

    def receive(self, receiver: Call) -> None:
        if (message := self.mailbox.add_receiver(receiver)) is not None:
            self._claim(message, receiver)

    def on_arrival(self, sender: int, channel: str, header: Header) -> None:
        """The header of a `send` has come."""
        pair = groups.pair(sender, groups.rank())
        message = IncomingMessage("recv", pair, Route(POINT_TO_POINT, channel, channel))
        message.header, message.headers = header, [header]
        message.buffer = message.target = Buffer(spec_of(None, None, CPU))
        if (receiver := self.mailbox.add_message(message)) is not None:
            self._claim(message, receiver)

    def prefetch(self) -> None:
        for message in list(self.mailbox.unfetched()):
            self._fetch(message, self._engine.nccl.device)

    def deliver(self, message: IncomingMessage) -> None:
        receiver, message.receiver = message.receiver, None
        assert receiver is not None
        if not receiver.ended:
            error = message.error or _mismatch(message, receiver)
            if error is None:
                receiver.buffer.fill(message.buffer.array)  # type: ignore[union-attr]
            self._engine.end(receiver, error)
        message.release()

    def _claim(self, message: IncomingMessage, receiver: Call) -> None:
        message.receiver = receiver
        receiver.group = message.group  # which tells a `recv` from any rank its sender
        if message.ended:
            self.deliver(message)
        elif message.steps is None:
            self._fetch(message, receiver.device)

    def _fetch(self, message: IncomingMessage, device: Device | None) -> None:
        engine, sender, header = self._engine, message.group.ranks[0], message.header
        if header.problem is not None:
            engine.end(message, errors.peer_error(message, {sender: header}))
        elif not Signature(*header.signature).on_gpu or message.group.size == 1:
            engine.start_transfer(message, _fetch_on_cpu(message, engine.connection))
        elif device is not None and device is not CPU:
            message.device = device
            engine.start_transfer(message, self._fetch_on_gpu(message))
        elif message.receiver is not None:
            error = _mismatch(message, message.receiver)
            engine.break_group(message, str(error), (groups.rank(),))
            engine.end(message, error)

    def _fetch_on_gpu(self, message: IncomingMessage) -> Steps:
        self._engine.nccl.prepare(message)
        yield from self._engine.nccl.exchange(message)


def _send_on_cpu(call: Call, connection: Connection) -> Steps:
    if call.input is not None:
        yield cpu.Peers(call, connection).send(1, call.input)


def _fetch_on_cpu(message: IncomingMessage, connection: Connection | None) -> Steps:
    assert message.buffer is not None
    shape, dtype = Signature(*message.header.signature).spec()
    payload = message.header.payload
    if isinstance(payload, bytes):
        message.buffer.fill(np.frombuffer(payload, dtype).reshape(shape).copy())
    elif payload is not None:  # from this rank itself, which has made a copy already
        message.buffer.fill(payload)
    else:
        message.buffer.fill(CPU._empty(shape, dtype))
        assert connection is not None
        yield cpu.Peers(message, connection).receive(0, message.buffer.array.reshape(-1))


def _mismatch(message: IncomingMessage, receiver: Call) -> CollectiveMismatch | None:
    """The error if `message` is not what `receiver` asked for."""
    sent = Signature(*message.header.signature)
    wanted = sent._replace(name="recv", on_gpu=receiver.device is not CPU)
    if receiver.expected is not None:
        wanted = wanted._replace(
            shape=receiver.expected[0], dtype=dtype_to_text(receiver.expected[1])
        )
    if wanted[1:] == sent[1:]:
        return None
    sender, own = message.group.ranks[0], message.group.ranks[-1]
    return CollectiveMismatch(
        "a message does not fit its recv:\n"
        f"  rank {sender}: {errors.describe(sent)}, issued at {message.header.line}\n"
        f"  rank {own}: {errors.describe(wanted)}, issued at {receiver.header.line}",
        (sender, own),
    )
