"""Datasets that worker processes can import, and ways to look at what a loader leaves behind."""

import asyncio
import os
import threading
import time

import psutil

import aioflow as af
from aioflow.runtime import hooks
from tests.support import LIMIT


class Mapped:
    def __init__(self, length, load=int):
        self.length, self.load = length, load

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(index)


class Counting:
    """An iterable that knows how far it was read, and whether its generator was closed."""

    def __init__(self, length):
        self.length, self.read, self.closed = length, 0, False

    def __iter__(self):
        try:
            for self.read in range(1, self.length + 1):  # noqa: B020
                yield self.read - 1
        finally:
            self.closed = True


class AsyncCounting:
    def __init__(self, length):
        self.length, self.read, self.closed = length, 0, False

    async def __aiter__(self):
        try:
            for self.read in range(1, self.length + 1):  # noqa: B020
                await asyncio.sleep(0)
                yield self.read - 1
        finally:
            await asyncio.sleep(0)
            self.closed = True


KINDS = [Mapped, Counting, AsyncCounting]


def plain(batch):
    if isinstance(batch, af.Tensor):
        return batch.numpy().tolist()
    return [plain(each) for each in batch]


def lists(batches):
    return [plain(batch) for batch in batches]


def loader_threads():
    names = [thread.name for thread in threading.enumerate()]
    ours = "aioflow-load-", "aioflow-read-", "aioflow-stage-"
    return [name for name in names if name.startswith(ours)]


def worker_processes():
    found = []
    for child in psutil.Process().children():
        try:
            if child.status() == "zombie" or "aioflow.data.child" in " ".join(child.cmdline()):
                found.append(child.pid)
        except psutil.NoSuchProcess:
            pass
    return found


def shared_memory():
    with open("/proc/self/maps") as maps:
        held = maps.read().splitlines()
    held += [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    return [each for each in held if "memfd:aioflow-loader" in each]


def leftovers():
    return loader_threads() + worker_processes() + shared_memory()


def activities():
    return hooks.activities["loaders"]()


def until(condition):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == "zombie"
    except psutil.NoSuchProcess:
        return True
