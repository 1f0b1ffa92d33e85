"""Collectives on CPU tensors: a connection moves bytes between pairs of ranks; NumPy combines them.

All-reduce is a reduce-scatter and then an all-gather: each rank reduces one chunk of the tensor, in
pieces that stay in its cache, and sends the result to the others. This is faster than
`MPI_Allreduce`, works for every dtype, gives all ranks the same bits, and lets any number of
collectives be in flight at once, each under a tag of its own.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from aioflow.devices import CPU
from aioflow.devices.interface import Array, assign
from aioflow.dist import arithmetic
from aioflow.dist.call import Call, Steps
from aioflow.dist.transports.interface import Connection

INLINE_BYTES = 4096  # an input up to this size travels in its header
_ROUND_BYTES = 64 << 20  # bounds the messages that are posted at once
_MAX_MESSAGE_BYTES = 1 << 30  # MPI libraries before version 4 count in 32 bits


class Peers:
    """Sends to and receives from the other ranks of one call, by their position in its group."""

    def __init__(self, call: Call, connection: Connection) -> None:
        self._call = call
        self._connection = connection
        self.piece_bytes = connection.piece_bytes
        size = call.group.size
        # Starting with the next rank avoids all ranks sending to the same one first.
        self.others = [(call.position + step) % size for step in range(1, size)]

    def send(self, to: int, array: Array, piece: int = _MAX_MESSAGE_BYTES) -> list[Any]:
        rank, tag = self._call.group.ranks[to], self._call.header.serial
        send, traffic = self._connection.send, self._call.route.traffic
        return [send(traffic, part, rank, tag) for part in _pieces(array, piece)]

    def receive(self, source: int, array: Array) -> list[Any]:
        rank, tag = self._call.group.ranks[source], self._call.headers[source].serial
        parts = _pieces(array, _MAX_MESSAGE_BYTES)
        return [
            self._connection.receive(self._call.route.traffic, part, rank, tag) for part in parts
        ]

    def swap(self, outgoing: list[Array], incoming: list[Array]) -> list[Any]:
        requests = []
        for other in self.others:
            requests += self.send(other, outgoing[other])
        for other in self.others:
            requests += self.receive(other, incoming[other])
        return requests


def _contiguous(array: Array) -> Array:
    if array.flags.c_contiguous:
        return array
    copy = CPU._empty(array.shape, array.dtype)
    assign(array, out=copy)
    return copy


def prepare(call: Call, source: Array, target: Array) -> bytes | None:
    """Set the call's flat input and output. Returns the input if it fits in a header."""
    if target is not None:
        whole = target if target.flags.c_contiguous else CPU._empty(target.shape, target.dtype)
        call.output = whole.reshape(-1)
    if source.nbytes <= INLINE_BYTES:
        ignored = call.name == "broadcast" and call.position != call.root
        return b"" if ignored else source.tobytes()
    call.input = _contiguous(source).reshape(-1)
    if target is not None and np.may_share_memory(call.input, call.output):
        same = call.input.__array_interface__ == call.output.__array_interface__
        if not (same and call.name in ("all_reduce", "broadcast")):
            call.input = call.input.copy()
    return None


def exchange(call: Call, connection: Connection) -> Steps:
    """Fill the call's result, now that every rank has arrived."""
    if call.header.rows is not None:
        yield from _uneven(call, Peers(call, connection))
    elif call.output is None or not call.output.size:
        return
    elif call.input is None:
        dtype = call.source.array.dtype  # type: ignore[union-attr]
        inputs = [np.frombuffer(header.payload or b"", dtype) for header in call.headers]
        arithmetic.combine(call, inputs, call.output)
    else:
        yield from _LARGE[call.name](call, Peers(call, connection))
    if call.target is not call.buffer:
        target = call.target.array  # type: ignore[union-attr]
        if not target.flags.c_contiguous:
            target[...] = call.output.reshape(target.shape)


def _all_reduce(call: Call, peers: Peers) -> Steps:
    length, ranks = _ROUND_BYTES // call.input.itemsize, call.group.size
    for start in range(0, call.input.size, length):
        results = _split(call.output[start : start + length], ranks)
        own = results[call.position]
        yield from _reduce_own(call, peers, _split(call.input[start : start + length], ranks), own)
        yield peers.swap([own] * ranks, results)


def _reduce_scatter(call: Call, peers: Peers) -> Steps:
    chunks = _split(call.input, call.group.size)
    length = _ROUND_BYTES // call.input.itemsize
    for start in range(0, call.output.size, length):
        window = slice(start, start + length)
        yield from _reduce_own(call, peers, [each[window] for each in chunks], call.output[window])


def _reduce_own(call: Call, peers: Peers, chunks: list[Array], out: Array) -> Steps:
    """Send each rank its chunk, and reduce this rank's into `out`."""
    own, length = chunks[call.position], peers.piece_bytes // call.input.itemsize
    # All at once: on one machine a receiver can then fetch them without waiting for this thread.
    sends = [each for to in peers.others for each in peers.send(to, chunks[to], peers.piece_bytes)]
    scratch = CPU._empty((len(peers.others), min(length, own.size)), own.dtype)
    for start in range(0, own.size, length):
        piece = own[start : start + length]
        theirs = list(scratch[:, : piece.size])
        pairs = zip(peers.others, theirs, strict=True)
        yield [each for source, part in pairs for each in peers.receive(source, part)]
        arithmetic.reduce(call, [piece, *theirs], out[start : start + length])
    yield sends


def _broadcast(call: Call, peers: Peers) -> Steps:
    """The root sends each of the others one chunk, which they pass on to one another."""
    assert call.root is not None
    receivers = [each for each in range(call.group.size) if each != call.root]
    if call.position == call.root:
        chunks = zip(receivers, _split(call.input, len(receivers)), strict=True)
        sends = [each for to, chunk in chunks for each in peers.send(to, chunk)]
        call.output[...] = call.input
        yield sends
        return
    results = _split(call.output, len(receivers))
    results.insert(call.root, call.output[:0])
    own = results[call.position]
    yield peers.receive(call.root, own)
    peers.others.remove(call.root)
    yield peers.swap([own] * call.group.size, results)


def _all_gather(call: Call, peers: Peers) -> Steps:
    return _scatter_and_gather(call, peers, [call.input] * call.group.size)


def _all_to_all(call: Call, peers: Peers) -> Steps:
    return _scatter_and_gather(call, peers, _split(call.input, call.group.size))


def _scatter_and_gather(call: Call, peers: Peers, outgoing: list[Array]) -> Steps:
    results = _split(call.output, call.group.size)
    requests = peers.swap(outgoing, results)
    results[call.position][...] = outgoing[call.position]
    yield requests


def _uneven(call: Call, peers: Peers) -> Steps:
    """Parts of any length. A rank whose input came in its header sends nothing more."""
    assert call.buffer is not None
    shape, dtype = arithmetic.uneven_result(call)
    if call.output is None:
        call.buffer.fill(CPU._empty(shape, dtype))
        call.output = call.buffer.array.reshape(-1)
    own, requests = call.position, []
    for to in peers.others if call.input is not None else ():
        requests += peers.send(to, call.input[arithmetic.sent_span(call, own, to)])
    for source, header in enumerate(call.headers):
        result = call.output[arithmetic.received_span(call, source)]
        if header.payload is not None or source == own:
            whole = call.input if header.payload is None else np.frombuffer(header.payload, dtype)
            result[...] = whole[arithmetic.sent_span(call, source, own)]
        else:
            requests += peers.receive(source, result)
    yield requests


def _split(flat: Array, count: int) -> list[Array]:
    size = flat.size
    return [flat[size * index // count : size * (index + 1) // count] for index in range(count)]


def _pieces(flat: Array, nbytes: int) -> list[Array]:
    raw = flat.view(np.uint8)
    return [raw[start : start + nbytes] for start in range(0, raw.size, nbytes)]


_LARGE = {
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "broadcast": _broadcast,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
}
