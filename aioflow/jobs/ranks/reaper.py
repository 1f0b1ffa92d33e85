"""Stays beside one rank: passes on its output and how it ended, and leaves none of its processes.

Run as a script, on the standard library alone: `reaper.py MODE COMMAND...`. It forks in two. The
half that was started can be killed at any time, by mpiexec or with its parent. The other half, in
a session of its own, outlives that just long enough to kill what the rank has left.

Each message is a line, `MARK rank kind base64`, short enough for a pipe to keep in one piece.
"""

import binascii
import contextlib
import ctypes
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterable

MARK = b"@aioflow "
STARTED, STDOUT, STDERR, REPORT, ENDED = b"s", b"o", b"e", b"r", b"x"
REPORT_VARIABLE = "_AIOFLOW_REPORT_FD"
DIRECT, THROUGH_MPIEXEC = "direct", "mpiexec"

STOPS = (signal.SIGINT, signal.SIGTERM)
KILL = signal.SIGQUIT  # stands for SIGKILL, which mpiexec cannot pass on
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

_HEARD = {*STOPS, KILL, *USER_SIGNALS, signal.SIGCHLD}
_PIECE = 3000  # bytes; in base64 and with its heading, still under PIPE_BUF
_LEFTOVER_SECONDS = 1.0  # multiprocessing's helper removes shared memory after the rank has gone
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)


def die_with_parent(parent: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def main(mode: str, command: list[str]) -> None:
    die_with_parent(os.getppid())
    signal.pthread_sigmask(signal.SIG_SETMASK, _HEARD)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _prctl(_SET_CHILD_SUBREAPER, 1)
    if mode == THROUGH_MPIEXEC:  # which gives most ranks an input that never ends
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    orders, relay = os.pipe()
    if (reaper := os.fork()) == 0:
        os.close(relay)
        _keep(command, orders)
        return
    while True:
        number = signal.sigwait(_HEARD)
        if number == signal.SIGCHLD:
            ended, status = os.waitpid(reaper, os.WNOHANG)
            if ended:
                break
        elif mode == DIRECT or number not in USER_SIGNALS:  # mpiexec's word that a rank has died
            os.write(relay, bytes([number]))
    if status:
        _send(ENDED, b"%d" % os.waitstatus_to_exitcode(status))
        _end_descendants(0)


def _keep(command: list[str], orders: int) -> None:
    os.setsid()
    _prctl(_SET_CHILD_SUBREAPER, 1)  # orphans of the rank become this process's children
    pipes = {kind: os.pipe() for kind in (STDOUT, STDERR, REPORT)}
    rank = _start(command, *[write_end for _, write_end in pipes.values()])
    for read_end, write_end in pipes.values():
        os.close(write_end)
        os.set_blocking(read_end, False)
    sources = {kind: read_end for kind, (read_end, _) in pipes.items()}
    _send(STARTED, b"%d" % rank)

    # On threads, as a reader that does not keep up blocks this one.
    news, announce = os.pipe()
    threading.Thread(target=_obey, args=(orders, rank), daemon=True).start()
    threading.Thread(target=_await_end, args=(rank, announce), daemon=True).start()
    while True:
        poller = select.poll()
        for descriptor in (news, *sources.values()):
            poller.register(descriptor, select.POLLIN)
        has_news = news in dict(poller.poll())
        _pass_on(sources)
        if has_news:
            if not (status := os.read(news, 16)):
                return
            _send(ENDED, status)


def _start(command: list[str], stdout: int, stderr: int, report: int) -> int:
    reaper = os.getpid()
    if rank := os.fork():
        return rank
    try:
        die_with_parent(reaper)
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, STOPS)  # until the rank can handle them
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        os.set_inheritable(report, True)
        os.execve(command[0], command, {**os.environ, REPORT_VARIABLE: str(report)})
    except OSError as error:
        os.write(2, f"cannot start {command[0]}: {error.strerror}\n".encode())
    finally:
        os._exit(127)


def _pass_on(sources: dict[bytes, int]) -> None:
    """Read in reverse, so that what was printed before a report is sure to be sent before it."""
    taken = []
    for kind, descriptor in reversed(list(sources.items())):
        with contextlib.suppress(BlockingIOError):
            if data := os.read(descriptor, 1 << 20):
                taken.append((kind, data))
            else:
                del sources[kind]
    for kind, data in reversed(taken):
        _send(kind, data)


def _send(kind: bytes, data: bytes) -> None:
    heading = b"%s%s %s " % (MARK, os.environb.get(b"PMI_RANK", b"0"), kind)
    with contextlib.suppress(OSError):  # nobody listens, so the other half is about to die
        for start in range(0, len(data), _PIECE):
            os.write(1, heading + binascii.b2a_base64(data[start : start + _PIECE]))


def _obey(orders: int, rank: int) -> None:
    stopping = False
    while order := os.read(orders, 1):
        if order[0] == KILL:
            _signal([-rank, rank], signal.SIGKILL)
        elif order[0] in USER_SIGNALS:
            _signal([rank], order[0])
        elif not stopping:
            stopping = True
            _signal([rank], order[0])
    _signal([-rank, rank], signal.SIGKILL)
    _end_descendants(0)
    time.sleep(_LEFTOVER_SECONDS)  # for the last messages, should anyone still read them
    os._exit(0)


def _await_end(rank: int, announce: int) -> None:
    with contextlib.suppress(ChildProcessError):  # `_obey` has been quicker
        while (ended := os.wait())[0] != rank:
            pass
        os.write(announce, b"%d" % os.waitstatus_to_exitcode(ended[1]))
    _signal({-rank, *_children()}, signal.SIGTERM)
    _end_descendants(_LEFTOVER_SECONDS)
    os.close(announce)


def _end_descendants(patience: float) -> None:
    """Each child that dies hands its own children to this process."""
    deadline = time.monotonic() + patience
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                if time.monotonic() >= deadline:
                    _signal(_children(), signal.SIGKILL)
                time.sleep(0.01)


def _children() -> list[int]:
    children = []
    for name in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(name))
    return children


def _signal(processes: Iterable[int], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _libc.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
    os._exit(0)
