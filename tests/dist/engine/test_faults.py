"""Ranks that go, stay away or are watched, in real processes."""

import pytest

from tests.dist.ranks import assert_all_pass, on_ranks
from tests.support import REAL_GPU

REPORT = """
def report(call):
    try:
        call().numpy()
    except af.CollectiveError as error:
        print(rank, error.ranks, error, flush=True)
"""


def reports(count, source, **options):
    done = on_ranks(count, REPORT + "if True:" + source, **options)
    return done, sorted(line for line in done.stdout.splitlines() if line[:1].isdigit())


@pytest.mark.parametrize("transport", ["mpi", "gloo"])
def test_a_rank_that_exits_is_named_and_the_rest_go_on(transport):
    done, lines = reports(
        3,
        f"""
        if {transport == "gloo"}:  # there only the first call connects
            af.dist.barrier().result()
        if af.dist.rank() != 1:
            report(lambda: af.dist.all_reduce(af.ones(5000)))
            report(lambda: af.dist.recv(1))
            assert af.dist.all_reduce(1, group=af.dist.new_group([0, 2])).item() == 2
        """,
        transport=transport,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert lines == [
        f"{rank} (1,) {name} failed: rank 1 exited without issuing it"
        for rank in (0, 2)
        for name in ("all_reduce", "recv")
    ]


@pytest.mark.parametrize(
    ("end", "how"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed or crashed"),
        ("af.dist.barrier(key='never met'); 1 / 0", "is exiting after a failure"),
    ],
)
@pytest.mark.parametrize("transport", ["mpi", "gloo"])
def test_a_rank_that_dies_is_named(end, how, transport):
    done, lines = reports(
        3,
        f"""
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # how MPICH tells survivors
        af.dist.barrier().result()
        if rank == 2:
            af.dist.recv(0).numpy(), af.dist.recv(1).numpy()
            {end}
        af.dist.send(1, 2)
        report(lambda: af.dist.all_reduce(af.ones(5000)))
        """,
        survivors=True,
        transport=transport,
    )
    assert done.returncode != 0 and "stuck" not in done.stderr
    assert lines == [f"{rank} (2,) all_reduce failed: rank 2 {how}" for rank in (0, 1)]


@pytest.mark.parametrize(
    ("device", "transport"), [("cpu", "mpi"), ("cuda", "mpi"), ("cpu", "gloo")]
)
def test_a_late_rank_is_named_and_fails_too(device, transport):
    if REAL_GPU and device == "cuda":
        pytest.skip("counts on three GPUs")
    done, lines = reports(
        3,
        f"""
        t = af.ones(5000, device="cpu" if {device == "cpu"} else f"cuda:{{rank}}")
        others = af.dist.new_group(range(3))
        af.dist.all_reduce(t).numpy()
        if rank == 1:
            af.dist.barrier(group=others).result()
        af.configure(collective_timeout=0.3 if rank == 0 else 30)
        report(lambda: af.dist.all_reduce(t))
        af.configure(collective_timeout=30)
        if rank != 1:
            af.dist.barrier(group=others).result()
        assert af.dist.all_reduce(t, group=others).numpy()[0] == 3
        """,
        transport=transport,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert len(lines) == 3
    for line in lines:
        assert "did not arrive within 0.3 s (AIOFLOW_COLLECTIVE_TIMEOUT) at all_reduce" in line
        assert line.split("failed: ")[1].startswith(("rank 1 ", "ranks 1, 2 "))


@pytest.mark.parametrize("count", [1, 2])
def test_calls_that_nobody_is_left_to_meet_do_not_hold_up_the_exit(count):
    source = """
        af.dist.recv(af.dist.world_size() - 1 - rank) + 1
        af.dist.barrier(key=rank)
    """
    done = on_ranks(count, source, env={"AIOFLOW_COLLECTIVE_TIMEOUT": "600"}, timeout=30)
    assert "every rank's program has ended, and rank" in done.stderr


def test_exit_waits_for_a_thread_that_has_yet_to_make_its_call():
    assert_all_pass(
        2,
        """
        import threading
        from aioflow.dist.engine import exit_deadlock
        exit_deadlock._STALLED_AFTER = 0.02
        af.dist.barrier().result()
        message = af.dist.recv(1 - rank)
        if rank == 0:
            threading.Timer(0.4, af.dist.send, (1, 1)).start()
        else:
            af.dist.send(message, 0)
        """,
    )


def test_a_sender_whose_inbox_was_full_gets_its_receipts_from_an_idle_rank():
    assert_all_pass(
        2,
        """
        import asyncio, contextlib
        from aioflow.dist.engine.lifecycle import engine

        def meet(name):  # without MPI, whose progress would hide the fault
            open(os.path.join(os.environ["TMPDIR"], name), "rw"[rank]).close()

        for name in ("announced", "stopped", "fetched", "sent") * rank:
            os.mkfifo(os.path.join(os.environ["TMPDIR"], name))
        af.dist.barrier().result()
        if rank == 0:
            for _ in range(200):
                af.dist.send(af.ones(5000), 1)
            meet("announced")
            with engine.mutex:
                meet("stopped"), meet("fetched")
            af.synchronize()
        else:
            while len(list(engine.messages.mailbox.unfetched())) < 200:
                with engine.mutex:
                    engine.poll_for_exit()
            meet("announced"), meet("stopped")
            messages = [af.dist.recv(0) for _ in range(200)]
            # Without single-copy transfers, the data moves only once the sender polls again.
            with contextlib.suppress(TimeoutError):
                asyncio.run(asyncio.wait_for(af.drain(), 2))
            meet("fetched")
        meet("sent")
        """,
    )


def test_a_rank_that_never_starts_mpi_is_named():
    done, lines = reports(
        2,
        """
        if rank == 1:
            time.sleep(60)
        report(lambda: af.dist.all_reduce(1))
        sys.exit(3)
        """,
        env={"AIOFLOW_COLLECTIVE_TIMEOUT": "0.3"},
        timeout=30,
    )
    assert done.returncode != 0
    assert lines[0].startswith("0 (1,) all_reduce failed: rank 1 did not arrive within 0.3 s")


@pytest.mark.parametrize("where", ["headers.header_for", "progress.end_task"])
def test_an_interrupt_inside_a_brief_call_comes_after_it(where):
    done, lines = reports(
        2,
        f"""
        import signal
        from aioflow.dist.engine import headers
        from aioflow.dist.engine import progress
        real = {where}
        def interrupt(*args):
            {where} = real
            signal.raise_signal(signal.SIGINT)
            return real(*args)
        async def main():
            signal.signal(signal.SIGINT, signal.default_int_handler)
            await af.dist.barrier()
            if rank == 0:
                {where} = interrupt
            try:
                await af.dist.all_reduce(1)
                assert rank == 1 or await asyncio.sleep(0.5)
            except KeyboardInterrupt:
                assert rank == 0
        try:
            asyncio.run(main())
        except KeyboardInterrupt:  # the engine's thread was first, and the loop got the signal
            assert rank == 0
        print(rank, af.dist.all_reduce(1).item(), flush=True)
        """,
    )
    assert (done.returncode, lines) == (0, ["0 2", "1 2"]), done.stderr


def test_an_error_from_mpi_fails_the_call():
    _, lines = reports(
        2,
        """
        from aioflow.dist.engine import lifecycle
        af.dist.barrier().result()
        if rank == 0:
            from mpi4py import MPI
            lifecycle.engine.connection.receive_control = MPI.COMM_NULL.Barrier
            report(lambda: af.dist.recv(1))
        else:
            report(lambda: af.dist.all_reduce(1))
        """,
    )
    assert lines[0].startswith("0 (0,) recv failed: the link to the other ranks broke: Invalid")
    assert lines[1] == "1 (0,) all_reduce failed: rank 0 is exiting after a failure"


def test_waiting_is_idle_and_shows_in_inspect():
    output = assert_all_pass(
        2,
        """
        import json, subprocess
        af.dist.barrier().result()
        if rank == 1:
            command = [sys.executable, "-m", "aioflow_cli", "inspect", "sessions", "--json"]
            command += ["--pid", str(af.dist.recv(0).item())]
            time.sleep(0.5)
            print(json.loads(subprocess.check_output(command))["sessions"][0]["collectives"])
            af.dist.all_reduce(1).item()
        else:
            total = af.dist.all_reduce(1)
            af.dist.send(os.getpid(), 1)
            began, used = time.monotonic(), time.process_time()
            total.item()
            assert time.process_time() - used < (time.monotonic() - began) / 4
        """,
    )
    assert "'issued': 2, 'launched': 2, 'completed': 1" in output
    assert "'next': 'all_reduce', 'waiting_for': 'rank 1', 'issued_at': '<string>:" in output
