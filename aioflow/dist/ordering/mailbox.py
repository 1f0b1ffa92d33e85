"""Messages that wait for their `recv`, and `recv` calls that wait for their message."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TypeVar

from aioflow.dist.call import Call, IncomingMessage

Ours = TypeVar("Ours", bound=Call)
Theirs = TypeVar("Theirs", bound=Call)
ANY_SENDER = "*"  # in place of the pair of ranks, which a channel names before its first slash


class Mailbox:
    """By channel, which names the sender and the key. No queue is empty."""

    def __init__(self) -> None:
        self.messages: dict[str, deque[IncomingMessage]] = {}
        self.receivers: dict[str, deque[Call]] = {}

    def add_message(self, message: IncomingMessage) -> Call | None:
        """Returns the `recv` that was waiting for it."""
        channel = message.route.channel
        if channel not in self.receivers:
            channel = _from_any_sender(channel)
        return _match(message, channel, self.receivers, self.messages)

    def add_receiver(self, receiver: Call) -> IncomingMessage | None:
        """Returns the message that was waiting for it."""
        channel = receiver.route.channel
        if channel.startswith(ANY_SENDER):
            channel = next((c for c in self.messages if _from_any_sender(c) == channel), channel)
        return _match(receiver, channel, self.messages, self.receivers)

    def unfetched(self) -> Iterator[IncomingMessage]:
        for messages in self.messages.values():
            yield from (each for each in messages if each.steps is None and not each.ended)

    def waiting(self) -> list[Call]:
        return [each for receivers in list(self.receivers.values()) for each in list(receivers)]

    def remove(self, receiver: Call) -> None:
        if receiver in (queue := self.receivers.get(receiver.route.channel, deque())):
            queue.remove(receiver)
            if not queue:
                del self.receivers[receiver.route.channel]


def _from_any_sender(channel: str) -> str:
    return f"{ANY_SENDER}/{channel.partition('/')[2]}"


def _match(
    call: Ours, channel: str, theirs: dict[str, deque[Theirs]], ours: dict[str, deque[Ours]]
) -> Theirs | None:
    if channel not in theirs:
        ours.setdefault(call.route.channel, deque()).append(call)
        return None
    queue = theirs[channel]
    if len(queue) == 1:
        del theirs[channel]
    return queue.popleft()
