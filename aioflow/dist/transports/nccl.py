"""Calls on GPU tensors. One thread launches them all, in the order that the ranks agree on.

That is not the progress engine's thread, because any NCCL call may block until the other ranks
make it too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aioflow.devices import Device
from aioflow.dist import arithmetic
from aioflow.dist.call import Call, Signature, Steps
from aioflow.dist.ordering.launch_order import CallId, LaunchOrder
from aioflow.runtime import (
    COLLECTIVE,
    RunQueue,
    detach,
    issue_unthrottled,
    new_queue,
    on_end,
    prepare,
    result_of,
)

if TYPE_CHECKING:
    from aioflow.devices.cuda.nccl import Communicator


class NcclTransport:
    """Guarded by the engine's mutex, except `_launch`, which runs on the launching thread."""

    def __init__(
        self, send_proposal: Callable[[Call, CallId, int], None], wake: Callable[[], None]
    ) -> None:
        self.order: LaunchOrder[Call] = LaunchOrder()
        self.device: Device | None = None
        self._send_proposal = send_proposal
        self._wake = wake
        self._queue: RunQueue
        self._ids: dict[str, bytes] = {}  # of communicators; this and the next by group
        self._communicators: dict[str, Communicator] = {}

    def prepare(self, call: Call) -> bytes | None:
        """Raises if this rank cannot take part. A group's first rank gets the communicator's id."""
        from aioflow.devices.cuda import nccl

        nccl.require()
        if self.device is None:
            self.device = call.device
            self._queue = new_queue(
                f"{self.device}-nccl", new_launcher=self.device._new_launcher, owner="transport"
            )
        if call.device is not self.device:
            raise ValueError(
                f"{call.name}: a rank communicates from one GPU, and this one has used "
                f"{self.device}; move the tensor there from {call.device}"
            )
        if call.position == 0 and call.group._id not in self._ids:
            self._ids[call.group._id] = nccl.new_id()
        return self._ids[call.group._id] if call.position == 0 else None

    def exchange(self, call: Call) -> Steps:
        call_id = _call_id(call)
        while call.name == "send" and not self.order.has_proposal(call_id):
            yield None  # until the receiver proposes, which shows that it is ready
        self._send_proposal(call, call_id, self.order.propose(call_id, call, call.group.size))
        self.launch_due()
        while call.launch is None or not call.launch.done:
            if (communicator := self._communicators.get(call.group._id)) is not None:
                communicator.check()
            yield None
        result_of(call.launch)

    def launch_due(self) -> None:
        for call in self.order.due():
            arguments = call, call.source, call.buffer, call.target, call.stream_marker
            where = call.instruction.callsite if call.instruction else []
            launch = prepare(
                COLLECTIVE, call.name, self._launch, arguments, (), (), self._queue, where
            )
            on_end(detach(launch, launch.context), self._wake)
            call.launch = launch
            issue_unthrottled(launch)

    def abandon(self, call: Call) -> None:
        """Abort a failed call, whose kernel would otherwise wait for ever and block the stream."""
        if hasattr(call, "headers"):
            self.order.withdraw(_call_id(call))
        if (communicator := self._communicators.get(call.group._id)) is not None:
            communicator.abort()

    def close(self, *, orderly: bool) -> None:
        while self._communicators:
            communicator = self._communicators.popitem()[1]
            communicator.destroy() if orderly else communicator.abort()
            communicator.join()

    def _launch(
        self, call: Call, source: Any, buffer: Any, target: Any, stream_marker: Any
    ) -> None:
        from aioflow.devices.cuda import nccl

        group, first = call.group, call.headers[0]
        if group._id not in self._communicators and not call.ended:
            assert first.payload is not None
            self._communicators[group._id] = nccl.Communicator(
                first.payload, group.size, call.position
            )
            if call.ended:  # `abandon` may have come too early to find it
                self._communicators[group._id].abort()
        if call.ended:
            return
        if buffer is not None and buffer.array is None:
            known = not call.is_uneven and arithmetic.result_of(
                call, *Signature(*first.signature).spec()
            )
            buffer.fill(call.device._empty(*(known or arithmetic.uneven_result(call))))
        communicator, stream = self._communicators[group._id], stream_marker and stream_marker.value
        arrays = source and source.array, target and target.array
        try:
            if call.is_uneven:
                sent, received = arithmetic.sent_span, arithmetic.received_span
                spans = [
                    (sent(call, call.position, p), received(call, p)) for p in range(group.size)
                ]
                communicator.exchange(*arrays, spans, stream)
            else:
                reduction, root = call.reduction, call.root or 0
                communicator.run(call.name, *arrays, reduction=reduction, root=root, stream=stream)
        except RuntimeError:
            if not call.ended:  # or else this comes of the abort, and the call has the real cause
                raise


def _call_id(call: Call) -> CallId:
    return call.group.ranks[0], call.headers[0].serial
