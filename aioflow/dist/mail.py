"""Messages from one rank to another, and the `recv` calls that wait for them.

A message may be fetched before its `recv` is issued, so that ranks that all wait for their sends do
not hang. That happens only while this rank is waiting anyway, so a fast sender is still held back.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from aioflow.devices import CPU
from aioflow.dist import host, verdicts
from aioflow.dist.call import Call, Header, Signature, Steps
from aioflow.dist.connection import POINT_TO_POINT
from aioflow.dist.groups import pair
from aioflow.runtime.errors import CollectiveMismatch
from aioflow.tensor.spec import spec_of
from aioflow.tensor.storage import new_buffer


class Mailbox:
    """By channel, which names the sender and the key. No queue is empty."""

    def __init__(self) -> None:
        self.messages: dict[str, deque[Call]] = {}
        self.receivers: dict[str, deque[Call]] = {}

    def add_message(self, message: Call) -> Call | None:
        """Returns the `recv` that was waiting for it."""
        return _meet(message, self.receivers, self.messages)

    def add_receiver(self, receiver: Call) -> Call | None:
        """Returns the message that was waiting for it."""
        return _meet(receiver, self.messages, self.receivers)

    def unfetched(self) -> Iterator[Call]:
        for messages in self.messages.values():
            yield from (each for each in messages if each.steps is None and not each.ended)

    def waiting(self) -> list[Call]:
        return [each for receivers in list(self.receivers.values()) for each in list(receivers)]

    def remove(self, receiver: Call) -> None:
        if receiver in (queue := self.receivers.get(receiver.channel, deque())):
            queue.remove(receiver)
            if not queue:
                del self.receivers[receiver.channel]


def _meet(call: Call, theirs: dict[str, deque[Call]], ours: dict[str, deque[Call]]) -> Call | None:
    if call.channel not in theirs:
        ours.setdefault(call.channel, deque()).append(call)
        return None
    queue = theirs[call.channel]
    if len(queue) == 1:
        del theirs[call.channel]
    return queue.popleft()


def incoming(sender: int, receiver: int, channel: str, header: Header) -> Call:
    """The call that fetches a message into a buffer of its own."""
    message = Call("recv", pair(sender, receiver), POINT_TO_POINT, channel, channel)
    message.header, message.headers = header, [header]
    message.buffer = message.target = new_buffer(spec_of(None, None, CPU))
    return message


def send(call: Call, communicator: Any) -> Steps:
    if call.input is not None:
        yield host.Links(call, communicator).send(1, call.input)


def fetch(message: Call, communicator: Any) -> Steps:
    assert message.buffer is not None
    shape, dtype = Signature(*message.header.signature).spec()
    payload = message.header.payload
    if isinstance(payload, bytes):
        message.buffer.fill(np.frombuffer(payload, dtype).reshape(shape).copy())
    elif payload is not None:  # from this rank itself, which has made a copy already
        message.buffer.fill(payload)
    else:
        message.buffer.fill(CPU._empty(shape, dtype))
        yield host.Links(message, communicator).receive(0, message.buffer.array.reshape(-1))


def misfit(message: Call, receiver: Call) -> CollectiveMismatch | None:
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
        f"  rank {sender}: {verdicts.describe(sent)}, issued at {message.header.line}\n"
        f"  rank {own}: {verdicts.describe(wanted)}, issued at {receiver.header.line}",
        (sender, own),
    )
