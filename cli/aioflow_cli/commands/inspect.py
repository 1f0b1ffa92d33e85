from typing import Annotated

import typer

from aioflow_cli.commands.options import AsJson, Pid

__all__ = ["app"]

_HELP = """Look inside running processes that use aioflow.

Exits 1 if --pid has no session. Rates compare two samples, 0.25 s apart (0.06 s for threads).

\b
JSON fields of each session, beside its topic's:
  pid, name       the name is the job's, or else the script's or module's
  rank            from PMI_RANK, PMIX_RANK, OMPI_COMM_WORLD_RANK, RANK or
                  SLURM_PROCID; otherwise 0
  status          ok, exiting or unresponsive; for the last, problem says why
  resets          resets so far
  pending         instructions that are waiting or running
  stream_threads  the threads that count against max_threads
"""

app = typer.Typer(no_args_is_help=True, help=_HELP)

Limit = Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="List at most this many.")]


@app.command()
def sessions(pid: Pid = None, as_json: AsJson = False) -> None:
    """Every live session of this user, with its age, load, batchers and loaders.

    \b
    JSON fields:
      age_seconds  since the session started
      cpu_percent  100 is one core
      resident     host memory
      threads      all of the process's
      running      instructions that are running
      per_second   instructions that ended

    \b
    Beside them, a rank lists under collectives its calls issued, launched
    and completed, the next one, what that is waiting_for, and its issued_at.
    """
    _inspect("sessions", pid, as_json)


@app.command()
def ranks(pid: Pid = None, as_json: AsJson = False) -> None:
    """Why a job is stuck: its ranks, grouped by the line they are on, the odd one first.

    It sees the ranks on this host, also if they use only torch's gloo or NCCL.

    \b
    JSON fields of a session's ranks, beside job (an id) and world_size:
      line         file:line of the user's own code, not of a library's
      collective   the one that it is in or waits for, if that is known
      waiting_for  the ranks that have yet to reach it; null for gloo and NCCL
      issued       collectives so far; for gloo and NCCL, of the default group

    \b
    At the top level:
      jobs    name, world_size, groups, and absent: ranks that gave no answer
      groups  ranks, and the four fields above, which those ranks share
    """
    _inspect("ranks", pid, as_json)


@app.command()
def threads(
    pid: Pid = None,
    stacks: Annotated[bool, typer.Option("--stacks", help="Add Python stacks.")] = False,
    as_json: AsJson = False,
) -> None:
    """Every thread: its owner, state, CPU use and instruction.

    aioflow's own threads are called af-<stream> in `top -H`.

    \b
    JSON fields:
      tid, name    the system's id; Python's name, or else the system's
      owner        stream, transport, aioflow (its helpers), user (other Python
                   threads) or native (BLAS, CUDA and the like)
      stream       the stream that it serves
      state        running, sleeping (also for the GIL), in I/O, stopped, dead
      cpu_percent  now; cpu_seconds is since it began
      instruction  what it is running: id, name, issued_at, seconds
      stack        the innermost 100 frames, outermost first: file, line,
                   function; empty once the process is exiting
    """
    _inspect("threads", pid, as_json, stacks=stacks or as_json)


@app.command()
def streams(pid: Pid = None, as_json: AsJson = False) -> None:
    """Each stream's queue, throughput and busy share, and what feeds the streams.

    It lists the streams that have a thread. `cpu` is the session's pool, and `coroutines` its
    thread for coroutines.

    \b
    JSON fields, beside id, name, device, owner, made_at and threads:
      pending       its queue's depth
      running       those of them that are running
      ready         those that lack only a thread
      completed     instructions run so far; per_second is their rate now
      busy_percent  the share of its threads' time in functions, or on the CPU
                    if that is more; on a GPU stream, time spent launching
    """
    _inspect("streams", pid, as_json)


@app.command()
def instructions(pid: Pid = None, limit: Limit = 200, as_json: AsJson = False) -> None:
    """What runs, and what waits for what.

    Running instructions come first, led by those that wait for no other, hold something up and
    have run longest. The rest follow, oldest first. Similar ones share a row, where x17+ means
    that more may lie beyond --limit.

    \b
    JSON fields, beside name and stream:
      id         counts in issue order
      issued_at  file:line, if that was recorded
      state      running; blocked (running, but awaiting another); queued
                 (ready, with no thread free); waiting (for earlier work);
                 launched (on a GPU); ended (but held by the work named)
      seconds    how long it has been running
      waits_for  up to 8 instructions: id, name, issued_at and reason, which
                 is result, tensor, resource <name>, thread or order
    """
    _inspect("instructions", pid, as_json, limit=limit)


@app.command()
def memory(pid: Pid = None, limit: Limit = 10, as_json: AsJson = False) -> None:
    """Host, tensor and GPU memory, and the lines that hold most.

    Only tensors of 64 KiB or more have a holder, and on the CPU only those count as live.

    \b
    JSON fields:
      host     resident, peak, swapped
      queued   what only pending instructions keep alive
      devices  device, live, cached (free, kept for reuse) and gpu: its index
               in gpus, which CUDA_VISIBLE_DEVICES does not renumber
      holders  largest first: made_at, device, bytes, tensors

    \b
    At the top level, from NVML, and with no need of a session:
      gpus         index, uuid, name, pci_bus_id, used, total,
                   utilization_percent, processes
      processes    pid, used, name, ours (it has a session); in a container
                   NVML may give the host's pids, or none
      gpu_problem  why gpus is empty, such as that there is no driver
    """
    _inspect("memory", pid, as_json, limit=limit)


def _inspect(
    topic: str, pid: int | None, as_json: bool, *, stacks: bool = False, limit: int = 0
) -> None:
    from aioflow.monitor.client.rpc import NoSuchSession, socket_dir_problem
    from aioflow.monitor.client.sampler import Sampler
    from aioflow_cli.views import plain

    sampler = Sampler([topic], pid, stacks=stacks, limit=limit)
    if not as_json:  # rich loads between the two samples, when there is time to spare
        from aioflow_cli.views.monitor.inspect import show
    plain.warn(socket_dir_problem())
    try:
        report = sampler.report()
    except NoSuchSession as error:
        raise plain.failure(str(error), 1, as_json=as_json) from None
    if as_json:
        plain.print_json(report)
    else:
        show(topic, report)
