"""NCCL between real processes, each with a simulated GPU. Their kernels meet through files.

As on hardware, a kernel holds up its stream until every rank runs the same one. Where hardware
would hang or give wrong numbers, because launch orders differ, this says so: the communicator gets
an asynchronous error. It also refuses calls that overlap, from two threads, and counts an abort
during a call as a race. Any call may block: `before_launch` lets a test make one do so.
"""

import os
import pickle
import shutil
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np

from .._machine.machine import driver_call, machine
from .._machine.observations import Race, races

available = os.environ.get("SIMULATED_NCCL") != "missing"

NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)

_DTYPES = [np.dtype(code) for code in "i1 u1 i4 u4 i8 u8 f2 f4 f8 u2".split()]  # noqa: SIM905
_UFUNCS = [np.add, np.multiply, np.fmax, np.fmin, np.add]  # NCCL's max and min drop NaN
_INVALID_USAGE = 5
_PATIENCE = float(os.environ.get("SIMULATED_NCCL_PATIENCE", "20"))

launches = []  # each as its name and the handle of its stream
_grouped = None
_launching = threading.Lock()


def before_launch():
    pass


class NcclError(RuntimeError):
    def __init__(self, status, detail=""):
        super().__init__(f"NCCL_ERROR {status}: {detail}")
        self.status = status


class _Ended(Exception):
    pass


def get_unique_id():
    return os.fsencode(tempfile.mkdtemp(prefix="nccl-")).ljust(128, b"\0")


def groupStart():
    global _grouped
    _grouped = []


def groupEnd():
    global _grouped
    transfers, _grouped = _grouped, None
    if transfers:
        transfers[0][0]._transfer([each[1:] for each in transfers])


class NcclCommunicator:
    def __init__(self, ndev, commId, rank, config=None):
        if not isinstance(commId, bytes) or len(commId) != 128:
            raise TypeError("commId must be 128 bytes")
        self._folder = Path(os.fsdecode(commId.rstrip(b"\0")))
        self._size, self._rank, self._gpu = ndev, rank, machine.thread.gpu
        self._counts = Counter()
        self._error = None
        self._aborted = self._in_call = False
        self._gather("init", None)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        nbytes = count * _DTYPES[datatype].itemsize
        what = "allReduce", count, datatype, op
        self._collective(
            what, sendbuf, nbytes, recvbuf, nbytes, stream, lambda all_: _reduce(all_, datatype, op)
        )

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        nbytes = recvcount * _DTYPES[datatype].itemsize

        def own(all_):
            return _reduce(all_, datatype, op).reshape(self._size, -1)[self._rank]

        what = "reduceScatter", recvcount, datatype, op
        self._collective(what, sendbuf, nbytes * self._size, recvbuf, nbytes, stream, own)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        nbytes = count * _DTYPES[datatype].itemsize
        what = "allGather", count, datatype
        self._collective(
            what, sendbuf, nbytes, recvbuf, nbytes * self._size, stream, np.concatenate
        )

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        nbytes = count * _DTYPES[datatype].itemsize
        what = "broadcast", count, datatype, root
        self._collective(what, sendbuff, nbytes, recvbuff, nbytes, stream, lambda all_: all_[root])

    def send(self, sendbuf, count, datatype, peer, stream):
        self._point_to_point(True, sendbuf, count * _DTYPES[datatype].itemsize, peer, stream)

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._point_to_point(False, recvbuf, count * _DTYPES[datatype].itemsize, peer, stream)

    def check_async_error(self):
        if self._error is not None:
            raise self._error

    def abort(self):
        if self._in_call:
            races.append(Race("a call on a communicator", "its abort"))
        self._aborted = True

    def destroy(self):
        self._aborted = True
        if self._rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _collective(self, what, source, source_bytes, target, target_bytes, stream, combine):
        read, written = _region(source, source_bytes), _region(target, target_bytes)

        def run():
            written.view[...] = combine(self._gather(what, read.view.copy()))

        self._launch(what[0], run, [read], [written], stream)

    def _point_to_point(self, sending, address, nbytes, peer, stream):
        transfer = sending, _region(address, nbytes), peer, stream
        if _grouped is None:
            self._transfer([transfer])
        else:
            _grouped.append((self, *transfer))

    def _transfer(self, transfers):
        sends = [(region, peer) for sending, region, peer, _ in transfers if sending]
        receives = [(region, peer) for sending, region, peer, _ in transfers if not sending]

        def run():
            for region, peer in sends:
                self._put(peer, ("message", region.view.size), region.view.copy())
            for region, peer in receives:
                region.view[...] = self._take(peer, ("message", region.view.size))
            for _, peer in receives:
                self._put(peer, "receipt", None)
            for _, peer in sends:
                self._take(peer, "receipt")

        regions = [[region for region, _ in side] for side in (sends, receives)]
        self._launch("sendrecv", run, *regions, transfers[0][-1])

    def _launch(self, *details):
        if not _launching.acquire(blocking=False):
            raise NcclError(_INVALID_USAGE, "two threads launch NCCL work")
        self._in_call = True
        try:
            before_launch()
            self._enqueue(*details)
        finally:
            self._in_call = False
            _launching.release()

    @driver_call
    def _enqueue(self, name, body, reads, writes, stream):
        queue = machine.queue(stream)
        if self._aborted or queue.gpu != self._gpu:
            raise NcclError(_INVALID_USAGE, "the communicator has ended, or is another GPU's")
        launches.append((name, stream))

        def run():
            try:
                body()
            except NcclError as error:
                self._error = error
            except _Ended:
                pass

        machine.enqueue_accesses(f"nccl {name}", queue, run, reads, writes)

    def _gather(self, what, own):
        others = [rank for rank in range(self._size) if rank != self._rank]
        for rank in others:
            self._put(rank, what, own)
        return [self._take(rank, what) if rank in others else own for rank in range(self._size)]

    def _next_file(self, verb, source, target):
        self._counts[verb, source, target] += 1
        return self._folder / f"{source}-{target}-{self._counts[verb, source, target]}"

    def _put(self, peer, what, data):
        file = self._next_file("put", self._rank, peer)
        file.with_suffix(".part").write_bytes(pickle.dumps((what, data)))
        file.with_suffix(".part").rename(file)

    def _take(self, peer, what):
        file, deadline = self._next_file("take", peer, self._rank), time.monotonic() + _PATIENCE
        while not file.exists():
            if self._aborted:
                raise _Ended
            if time.monotonic() > deadline:
                raise NcclError(_INVALID_USAGE, f"{what} hangs: rank {peer} is not running it")
            time.sleep(0.0002)
        theirs, data = pickle.loads(file.read_bytes())
        file.unlink()
        if theirs != what:
            raise NcclError(_INVALID_USAGE, f"launch orders differ: {what} met {theirs}")
        return data


@driver_call
def _region(address, nbytes):
    block = machine.space.find(address)
    if block is None or block.gpu is None or address + nbytes > block.ptr + block.size:
        raise NcclError(_INVALID_USAGE, "a buffer is not all device memory")
    return block.region(address, nbytes)


def _reduce(raw, datatype, op):
    parts = np.stack(raw).view(_DTYPES[datatype])
    if datatype == NCCL_BFLOAT16:
        parts = (parts.astype(np.uint32) << 16).view(np.float32)
    wide = np.float32 if datatype == NCCL_FLOAT16 else parts.dtype
    total = _UFUNCS[op].reduce(parts, axis=0, dtype=wide)
    if op == NCCL_AVG:
        total = total / len(parts)
    if datatype == NCCL_BFLOAT16:
        total = (total.view(np.uint32) + 0x8000) >> 16
    return total.astype(_DTYPES[datatype]).view(np.uint8)
