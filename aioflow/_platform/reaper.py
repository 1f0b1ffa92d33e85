"""The parent of one rank of a job: forwards its output and exit status, and kills its leftovers.

Run as a script, on the standard library alone: `reaper.py MODE COMMAND...`. It forks in two:

- The outer process relays signals to the inner one through a pipe. mpiexec may kill it at any
  time, and Linux does so when its parent dies.
- The inner process, in a session of its own, starts the rank. It is a subreaper, so Linux hands it
  every orphan below it. When the rank ends or the pipe closes, it kills them all.

In the mode `LOCAL` it first stands in for mpiexec, and forks a reaper for each of WORLD_SIZE ranks.
In the mode `ON_HOSTS` it outlives its rank, and says `IDLE`, until it gets `KILL`: mpiexec dies if
it must pass a signal to a host whose processes have all ended.
`reaper.py signal NUMBER PID,PID,...` only sends a signal, to the pid that PMI_RANK picks.

Messages go to stdout as lines, `MARK rank kind base64`, short enough for a pipe to keep whole.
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
STARTED, STDOUT, STDERR, REPORT, ENDED, IDLE = b"s", b"o", b"e", b"r", b"x", b"i"
REPORT_VARIABLE = "_AIOFLOW_REPORT_FD"
DIRECT, LOCAL, THROUGH_MPIEXEC, ON_HOSTS = "direct", "local", "mpiexec", "hosts"
SEND_SIGNAL = "signal"

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
KILL = signal.SIGQUIT  # stands for SIGKILL, which mpiexec cannot pass on
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)  # sent straight to the rank

_HANDLED = {*STOP_SIGNALS, KILL, *USER_SIGNALS, signal.SIGCHLD}
_CHUNK_BYTES = 3000  # in base64 and with its header, still under PIPE_BUF
_LEFTOVER_SECONDS = 1.0  # lets multiprocessing's resource tracker clean up after the rank
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)


def die_with_parent(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def main(mode: str, command: list[str]) -> None:
    die_with_parent(os.getppid())
    signal.pthread_sigmask(signal.SIG_SETMASK, _HANDLED)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if mode == LOCAL and not _fork_reapers(int(os.environ["WORLD_SIZE"])):
        return
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if mode in (THROUGH_MPIEXEC, ON_HOSTS):  # most ranks get a stdin that never reaches EOF
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signals_in, signals_out = os.pipe()
    if (inner := os.fork()) == 0:
        os.close(signals_out)
        _run_rank(command, signals_in)
        return
    killed = False
    while True:
        number = signal.sigwait(_HANDLED)
        killed |= number == KILL
        if number == signal.SIGCHLD:
            ended, status = os.waitpid(inner, os.WNOHANG)
            if ended:
                break
        # mpiexec sends SIGUSR1 when another rank has died, which must not kill this one.
        elif number not in USER_SIGNALS:
            os.write(signals_out, bytes([number]))
    if status:
        _send(ENDED, b"%d" % os.waitstatus_to_exitcode(status))
        _end_descendants(0)
    if mode == ON_HOSTS and not killed:
        _send(IDLE, b"1")
        signal.sigwait({KILL})


def _fork_reapers(count: int) -> bool:
    """True in each child. The parent relays signals to them, and returns when all have ended."""
    parent, children = os.getpid(), set()
    for rank in range(count):
        if (child := os.fork()) == 0:
            die_with_parent(parent)
            os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
            return True
        children.add(child)
    while children:
        if (number := signal.sigwait(_HANDLED)) == signal.SIGCHLD:
            children = {child for child in children if not os.waitpid(child, os.WNOHANG)[0]}
        else:
            send_signal(children, number)
    return False


def _run_rank(command: list[str], signals_in: int) -> None:
    os.setsid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans of the rank become this process's children
    pipes = {kind: os.pipe() for kind in (STDOUT, STDERR, REPORT)}
    rank = _start(command, *[write_end for _, write_end in pipes.values()])
    for read_end, write_end in pipes.values():
        os.close(write_end)
        os.set_blocking(read_end, False)
    sources = {kind: read_end for kind, (read_end, _) in pipes.items()}
    _send(STARTED, b"%d" % rank)

    # These run on threads, because a slow reader of stdout blocks the loop below.
    status_in, status_out = os.pipe()
    threading.Thread(target=_deliver_signals, args=(signals_in, rank), daemon=True).start()
    threading.Thread(target=_wait_for_rank, args=(rank, status_out), daemon=True).start()
    while True:
        poller = select.poll()
        for descriptor in (status_in, *sources.values()):
            poller.register(descriptor, select.POLLIN)
        has_status = status_in in dict(poller.poll())
        _forward(sources)
        if has_status:
            if not (status := os.read(status_in, 16)):
                return
            _send(ENDED, status)


def _start(command: list[str], stdout: int, stderr: int, report: int) -> int:
    parent = os.getpid()
    if rank := os.fork():
        return rank
    try:
        die_with_parent(parent)
        os.setpgid(0, 0)
        # Blocked until the rank has installed its handlers.
        signal.pthread_sigmask(signal.SIG_SETMASK, STOP_SIGNALS)
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        os.set_inheritable(report, True)
        os.execve(command[0], command, {**os.environ, REPORT_VARIABLE: str(report)})
    except OSError as error:
        os.write(2, f"cannot start {command[0]}: {error.strerror}\n".encode())
    finally:
        os._exit(127)


def _forward(sources: dict[bytes, int]) -> None:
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
    rank = os.environb.get(b"PMI_RANK") or os.environb.get(b"RANK", b"")
    header = b"%s%s %s " % (MARK, rank if rank.isdigit() else b"0", kind)
    with contextlib.suppress(OSError):  # the reader has gone, so we are about to be ended
        for start in range(0, len(data), _CHUNK_BYTES):
            os.write(1, header + binascii.b2a_base64(data[start : start + _CHUNK_BYTES]))


def _deliver_signals(signals_in: int, rank: int) -> None:
    stopping = False
    while received := os.read(signals_in, 1):
        if received[0] == KILL:
            send_signal([-rank, rank], signal.SIGKILL)
        elif not stopping:
            stopping = True
            send_signal([rank], received[0])
    send_signal([-rank, rank], signal.SIGKILL)  # the pipe has closed: the outer process is dead
    _end_descendants(0)
    time.sleep(_LEFTOVER_SECONDS)  # for the last messages, should anyone still read them
    os._exit(0)


def _wait_for_rank(rank: int, status_out: int) -> None:
    with contextlib.suppress(ChildProcessError):  # `_deliver_signals` has reaped it
        while (ended := os.wait())[0] != rank:
            pass
        os.write(status_out, b"%d" % os.waitstatus_to_exitcode(ended[1]))
    send_signal({-rank, *_children()}, signal.SIGTERM)
    _end_descendants(_LEFTOVER_SECONDS)
    os.close(status_out)


def _end_descendants(grace: float) -> None:
    """Wait for the children, killing them after `grace` seconds. Orphans become children too."""
    deadline = time.monotonic() + grace
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                if time.monotonic() >= deadline:
                    send_signal(_children(), signal.SIGKILL)
                time.sleep(0.01)


def _children() -> list[int]:
    """Without psutil, which this script cannot import under `python -S`."""
    children = []
    for name in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(name))
    return children


def send_signal(processes: Iterable[int], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _libc.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


if __name__ == "__main__":
    if sys.argv[1] != SEND_SIGNAL:
        main(sys.argv[1], sys.argv[2:])
    elif pid := int(sys.argv[3].split(",")[int(os.environ["PMI_RANK"])]):  # 0: it has ended
        send_signal([pid], int(sys.argv[2]))
    os._exit(0)
