"""Messages from one rank to another.

A message may be fetched before its `recv` is issued, so that ranks that all wait for their sends do
not hang. That happens only while this rank is waiting anyway, so a fast sender is still held back.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from aioflow.devices import CPU, Device
from aioflow.dist import errors, groups
from aioflow.dist.call import Call, Header, Signature, Steps
from aioflow.dist.ordering.mailbox import Mailbox
from aioflow.dist.transports import cpu
from aioflow.dist.transports.mpi import MESSAGE, POINT_TO_POINT
from aioflow.runtime import CollectiveMismatch
from aioflow.tensor import Buffer, spec_of

if TYPE_CHECKING:
    from aioflow.dist.engine.progress import Transport


class Messages:
    """The transport's point-to-point half, under its mutex."""

    def __init__(self, transport: Transport) -> None:
        self.mailbox = Mailbox()
        self._transport = transport

    def send(self, call: Call) -> None:
        transport, header, peers = self._transport, call.header, call.group._peers
        call.headers = [header]
        steps: Steps = iter(())
        if transport.link is None or not peers:
            self.take_in(groups.rank(), call.channel, header)
        elif (error := transport.roster.doom(call, peers)) is not None:
            call.failure = call.failure or transport.failure(call, error)
        else:
            call.requests = transport.link.post(peers, (MESSAGE, call.channel, *header))
            if header.trouble is None and call.device is CPU:
                steps = _send(call, transport.link.data[call.traffic])
            elif header.trouble is None:
                steps = transport.gpu.exchange(call)
        transport.move(call, steps)

    def receive(self, receiver: Call) -> None:
        if (message := self.mailbox.add_receiver(receiver)) is not None:
            self._claim(message, receiver)

    def take_in(self, sender: int, channel: str, header: Header) -> None:
        """A message is a call of its own, which fetches the data into a new buffer."""
        message = Call("recv", groups.pair(sender, groups.rank()), POINT_TO_POINT, channel, channel)
        message.header, message.headers = header, [header]
        message.buffer = message.target = Buffer(spec_of(None, None, CPU))
        if (receiver := self.mailbox.add_message(message)) is not None:
            self._claim(message, receiver)

    def fetch_early(self) -> None:
        for message in list(self.mailbox.unfetched()):
            self._fetch(message, self._transport.gpu.device)

    def deliver(self, message: Call) -> None:
        receiver = message.heir
        assert receiver is not None
        if not receiver.ended:
            error = message.error or _misfit(message, receiver)
            if error is None:
                receiver.buffer.fill(message.buffer.array)  # type: ignore[union-attr]
            self._transport.end(receiver, error)
        message.let_go()

    def _claim(self, message: Call, receiver: Call) -> None:
        message.heir = receiver
        if message.ended:
            self.deliver(message)
        elif message.steps is None:
            self._fetch(message, receiver.device)

    def _fetch(self, message: Call, device: Device | None) -> None:
        transport, sender, header = self._transport, message.group.ranks[0], message.header
        if header.trouble is not None:
            transport.end(message, errors.trouble(message, {sender: header}))
        elif not Signature(*header.signature).on_gpu or message.group.size == 1:
            link = transport.link
            transport.move(message, _fetch(message, link and link.data[message.traffic]))
        elif device is not None and device is not CPU:
            message.device = device
            transport.move(message, self._fetch_on_gpu(message))
        elif message.heir is not None:
            error = _misfit(message, message.heir)
            transport.break_group(message, str(error), (groups.rank(),))
            transport.end(message, error)

    def _fetch_on_gpu(self, message: Call) -> Steps:
        self._transport.gpu.prepare(message)
        yield from self._transport.gpu.exchange(message)


def _send(call: Call, communicator: Any) -> Steps:
    if call.input is not None:
        yield cpu.Links(call, communicator).send(1, call.input)


def _fetch(message: Call, communicator: Any) -> Steps:
    assert message.buffer is not None
    shape, dtype = Signature(*message.header.signature).spec()
    payload = message.header.payload
    if isinstance(payload, bytes):
        message.buffer.fill(np.frombuffer(payload, dtype).reshape(shape).copy())
    elif payload is not None:  # from this rank itself, which has made a copy already
        message.buffer.fill(payload)
    else:
        message.buffer.fill(CPU._empty(shape, dtype))
        yield cpu.Links(message, communicator).receive(0, message.buffer.array.reshape(-1))


def _misfit(message: Call, receiver: Call) -> CollectiveMismatch | None:
    """The error if `message` is not what `receiver` asked for."""
    sent = Signature(*message.header.signature)
    wanted = sent._replace(name="recv", on_gpu=receiver.device is not CPU)
    if receiver.expected is not None:
        wanted = wanted._replace(shape=receiver.expected[0], dtype=receiver.expected[1].str)
    if wanted[1:] == sent[1:]:
        return None
    sender, own = message.group.ranks[0], message.group.ranks[-1]
    return CollectiveMismatch(
        "a message does not fit its recv:\n"
        f"  rank {sender}: {errors.describe(sent)}, issued at {message.header.line}\n"
        f"  rank {own}: {errors.describe(wanted)}, issued at {receiver.header.line}",
        (sender, own),
    )
