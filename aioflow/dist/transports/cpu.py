"""Collectives on CPU tensors: MPI moves the bytes between pairs of ranks, and NumPy combines them.

Each rank reduces one share of a tensor, in pieces that stay in its cache, and hands that share to
the others. This is faster than `MPI_Allreduce`, works for every dtype, gives all ranks the same
bits, and lets any number of collectives be under way at once, each under a tag of its own.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from aioflow.devices import CPU
from aioflow.devices.interface import Array, assign
from aioflow.dist import arithmetic
from aioflow.dist.call import Call, Steps

INLINE_BYTES = 4096  # an input up to this size travels in its header
_PIECE_BYTES = 512 << 10
_ROUND_BYTES = 64 << 20  # bounds the messages that are posted at once
_LONGEST_MESSAGE = 1 << 30  # MPI libraries before version 4 count in 32 bits


class Links:
    """To the other ranks of one call, by their position in its group."""

    def __init__(self, call: Call, communicator: Any) -> None:
        self._call = call
        self._communicator = communicator
        size = call.group.size
        # Starting with the next rank keeps all from turning to the same one first.
        self.others = [(call.position + step) % size for step in range(1, size)]

    def send(self, to: int, array: Array, piece: int = _LONGEST_MESSAGE) -> list[Any]:
        rank, tag = self._call.group.ranks[to], self._call.header.serial
        return [self._communicator.Isend(part, rank, tag) for part in _pieces(array, piece)]

    def receive(self, source: int, array: Array) -> list[Any]:
        rank, tag = self._call.group.ranks[source], self._call.headers[source].serial
        parts = _pieces(array, _LONGEST_MESSAGE)
        return [self._communicator.Irecv(part, rank, tag) for part in parts]

    def swap(self, outgoing: list[Array], incoming: list[Array]) -> list[Any]:
        requests = []
        for other in self.others:
            requests += self.send(other, outgoing[other])
        for other in self.others:
            requests += self.receive(other, incoming[other])
        return requests


def packed(array: Array) -> Array:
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
        silent = call.name == "broadcast" and call.position != call.root
        return b"" if silent else source.tobytes()
    call.input = packed(source).reshape(-1)
    if target is not None and np.may_share_memory(call.input, call.output):
        same = call.input.__array_interface__ == call.output.__array_interface__
        if not (same and call.name in ("all_reduce", "broadcast")):
            call.input = call.input.copy()
    return None


def exchange(call: Call, communicator: Any) -> Steps:
    """Fill the call's result, now that every rank has arrived."""
    if call.output is None or not call.output.size:
        return
    if call.input is None:
        dtype = call.source.array.dtype  # type: ignore[union-attr]
        inputs = [np.frombuffer(header.payload or b"", dtype) for header in call.headers]
        arithmetic.combine(call, inputs, call.output)
    else:
        yield from _LARGE[call.name](call, Links(call, communicator))
    if call.target is not call.buffer:
        target = call.target.array  # type: ignore[union-attr]
        if not target.flags.c_contiguous:
            target[...] = call.output.reshape(target.shape)


def _all_reduce(call: Call, links: Links) -> Steps:
    length, ranks = _ROUND_BYTES // call.input.itemsize, call.group.size
    for start in range(0, call.input.size, length):
        results = _shares(call.output[start : start + length], ranks)
        own = results[call.position]
        yield from _reduce_own(call, links, _shares(call.input[start : start + length], ranks), own)
        yield links.swap([own] * ranks, results)


def _reduce_scatter(call: Call, links: Links) -> Steps:
    shares = _shares(call.input, call.group.size)
    length = _ROUND_BYTES // call.input.itemsize
    for start in range(0, call.output.size, length):
        window = slice(start, start + length)
        yield from _reduce_own(call, links, [each[window] for each in shares], call.output[window])


def _reduce_own(call: Call, links: Links, shares: list[Array], out: Array) -> Steps:
    """Send each rank its share, and reduce this rank's into `out`."""
    own, length = shares[call.position], _PIECE_BYTES // call.input.itemsize
    # All at once: on one machine a receiver can then fetch them without waiting for this thread.
    sends = [each for to in links.others for each in links.send(to, shares[to], _PIECE_BYTES)]
    scratch = CPU._empty((len(links.others), min(length, own.size)), own.dtype)
    for start in range(0, own.size, length):
        piece = own[start : start + length]
        theirs = list(scratch[:, : piece.size])
        pairs = zip(links.others, theirs, strict=True)
        yield [each for source, part in pairs for each in links.receive(source, part)]
        arithmetic.reduce(call, [piece, *theirs], out[start : start + length])
    yield sends


def _broadcast(call: Call, links: Links) -> Steps:
    """The root sends each of the others one share, which they pass on to one another."""
    receivers = [each for each in range(call.group.size) if each != call.root]
    if call.position == call.root:
        shares = zip(receivers, _shares(call.input, len(receivers)), strict=True)
        sends = [each for to, share in shares for each in links.send(to, share)]
        call.output[...] = call.input
        yield sends
        return
    results = _shares(call.output, len(receivers))
    results.insert(call.root, call.output[:0])
    own = results[call.position]
    yield links.receive(call.root, own)
    links.others.remove(call.root)
    yield links.swap([own] * call.group.size, results)


def _all_gather(call: Call, links: Links) -> Steps:
    return _deal(call, links, [call.input] * call.group.size)


def _all_to_all(call: Call, links: Links) -> Steps:
    return _deal(call, links, _shares(call.input, call.group.size))


def _deal(call: Call, links: Links, outgoing: list[Array]) -> Steps:
    results = _shares(call.output, call.group.size)
    requests = links.swap(outgoing, results)
    results[call.position][...] = outgoing[call.position]
    yield requests


def _shares(flat: Array, count: int) -> list[Array]:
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
