"""One run: random load, then the ending that its seed names. It prints what must be checked."""

import asyncio
import atexit
import contextlib
import math
import multiprocessing
import os
import random
import sys
import threading
import time
import warnings

from plan import EXIT_STATUS, Plan

plan = Plan.of(int(sys.argv[1]))
parent = os.getpid()
loads: list["Load"] = []


def say(word: str) -> None:
    os.write(1, f"{word}\n".encode())


@atexit.register  # before the import, so it runs after the session has closed
def audit() -> None:
    if os.getpid() != parent:
        return
    stats = af.session().stats()
    if not af.is_shutting_down() or stats.pending:
        say(f"wrong: flag {af.is_shutting_down()}, {stats}")
    if plan.ending != "stuck" and stats.threads:
        say(f"wrong: threads are left, {stats}")
    for load in loads:
        load.check(finished=plan.finishes_work)
    say("audited")


import aioflow as af  # noqa: E402


class Load:
    """One thread's work. Each step adds one to a tensor and appends its number to a list."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.total = af.zeros(self.random.choice([8, 20_000, 300_000]))
        self.log, self.logged = af.Resource("log"), []
        self.streams = [af.Stream() for _ in range(3)]
        self.steps = 0

    def step(self) -> None:
        choose = self.random.choice
        with choose([contextlib.nullcontext(), choose(self.streams)]):
            self.total += 1
            af.submit(self.logged.append, self.steps, writes=[self.log])
        self.steps += 1
        choose([self.multiply, self.sleep, self.nest, self.replace_stream, self.chain])()

    def multiply(self) -> None:
        matrix = af.random.normal((self.random.choice([4, 64, 256]),) * 2)
        af.sum(matrix @ matrix)

    def chain(self) -> None:
        af.tanh(self.total * 2 + 1)

    def sleep(self) -> None:
        af.submit(asyncio.sleep, self.random.uniform(0, 0.02))

    def nest(self) -> None:
        async def outer() -> None:
            assert await af.submit(abs, -1, stream=af.Stream()) == 1

        if not self.steps % 8:
            af.submit(outer, writes=[self.log])

    def replace_stream(self) -> None:
        if not self.steps % 8:
            self.streams[self.random.randrange(3)] = af.Stream()

    def run(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.step()
            if self.random.random() < 0.02:
                assert self.total.numpy()[0] == self.steps
            if self.random.random() < 0.005:
                af.session().reset()

    async def run_async(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.step()
            await asyncio.sleep(0)
            if self.random.random() < 0.02:
                async with af.scope():
                    self.step()
                assert (await self.total)[0] == self.steps
            if self.random.random() < 0.005:
                await af.session().areset()

    def check(self, *, finished: bool) -> None:
        if self.logged != sorted(set(self.logged)):
            say("wrong: work ran twice or out of order")
        if finished and {len(self.logged), *self.total.numpy()} != {self.steps}:
            say(f"wrong: {len(self.logged)} of {self.steps} steps ran")


class Finalizer:
    def __del__(self) -> None:
        with contextlib.suppress(af.ClosedError):
            assert af.submit(abs, -1).result() == 1
        af.synchronize()


def late_work() -> None:
    with contextlib.suppress(af.ClosedError if plan.ending == "stuck" else ()):
        assert af.submit(asyncio.sleep, 0, af.sum(af.ones(50_000))).result() == 50_000


def outlive_main() -> None:
    threading.main_thread().join()
    late_work()


def child() -> None:
    load = Load(plan.seed)
    load.run(0.02)
    assert load.total.numpy()[0] == load.steps
    load.step()


def fork() -> None:
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    if plan.choose("fork", [True, False]):
        if not (pid := os.fork()):
            child()
            sys.exit(EXIT_STATUS)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == EXIT_STATUS
    else:
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0


def get_stuck() -> None:
    af.configure(shutdown_timeout=0.2)
    reached = threading.Event()

    def immovable() -> None:
        reached.set()
        threading.Event().wait()

    af.submit(immovable, stream=af.Stream())
    reached.wait()


def announce_exit() -> None:
    while not af.is_shutting_down():
        time.sleep(0.001)
    say("ready")


def main() -> None:
    global finalizer
    af.configure(cores=plan.choose("cores", [1, 2, 4]), high_water=plan.choose("mark", [64, 512]))
    if plan.has("daemon"):
        threading.Thread(target=Load(plan.seed + 1).run, args=[math.inf], daemon=True).start()
    if plan.has("thread"):
        threading.Thread(target=outlive_main).start()
    if plan.has("atexit"):
        atexit.register(late_work)
    if plan.has("finalizer"):
        finalizer = Finalizer()
    loads.append(load := Load(plan.seed))
    seconds = math.inf if plan.ending in ("sigint", "sigterm") else plan.seconds

    async def run_async() -> None:
        announce()
        await load.run_async(seconds)

    def announce() -> None:
        if plan.ending != "sigint-at-exit":
            say("ready")

    if plan.has("loop"):
        asyncio.run(run_async())
    else:
        announce()
        load.run(seconds)
    if plan.ending == "fork":
        fork()
    elif plan.ending == "stuck":
        get_stuck()
    elif plan.ending == "sigint-at-exit":
        af.submit(asyncio.Event().wait)
        threading.Thread(target=announce_exit, daemon=True).start()
    if plan.ending == "exit":
        sys.exit(EXIT_STATUS)
    if plan.ending in ("exception", "stuck"):
        raise LookupError("the planned end")


main()
