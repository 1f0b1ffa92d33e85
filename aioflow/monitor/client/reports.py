"""The public JSON: a session's answers joined with what the system and NVML know.

Every field is always present, and null where its value is not known. See docs/monitoring.md.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from aioflow._platform import procfs
from aioflow.monitor import nvml
from aioflow.monitor.client.rpc import Reply, listed_pids
from aioflow.monitor.protocol import Record

_STREAM_FIELDS = (
    "id",
    "name",
    "device",
    "owner",
    "made_at",
    "pending",
    "running",
    "ready",
    "completed",
)
_GROUP_FIELDS = ("line", "collective", "waiting_for", "issued")


class Sample(NamedTuple):
    pid: int
    reply: Reply
    process: procfs.Task | None
    threads: dict[int, procfs.Task]

    @property
    def answer(self) -> Record:
        return self.reply.answer or {}


def summary(pid: int, reply: Reply) -> Record:
    """The fields that every report has for a session."""
    answer = reply.answer or {}
    status = "unresponsive" if not answer else "exiting" if answer["exiting"] else "ok"
    return {
        "pid": pid,
        "name": answer["name"] if answer else procfs.command(pid),
        "rank": answer.get("rank"),
        "resets": answer.get("resets"),
        "status": status,
        "problem": reply.problem,
    }


def session(topics: Collection[str], now: Sample, earlier: Sample | None) -> Record:
    counts = {name: now.answer.get(name) for name in ("pending", "stream_threads", "max_threads")}
    earlier = earlier or Sample(now.pid, Reply(None), None, {})
    found = {topic: _TOPICS[topic](now, earlier) for topic in topics}
    activities: Record = now.answer.get("activities", {})
    return summary(now.pid, now.reply) | counts | found | activities


def activities_of(session: Record) -> dict[str, list[Record]]:
    """The batchers, loaders and so on in a session's report, by kind."""
    return {
        kind: records
        for kind, records in session.items()
        if kind not in _TOPICS and isinstance(records, list)
    }


def jobs(sessions: list[Record]) -> list[Record]:
    """Each job's ranks, grouped by where they are."""
    by_job: dict[tuple[str, int, str], list[Record]] = {}
    for each in sessions:
        if place := each["ranks"]:
            job = place["job"] if place["world_size"] > 1 else str(each["pid"])
            by_job.setdefault((each["name"], place["world_size"], job), []).append(each)
    return [
        {
            "name": name,
            "world_size": size,
            "groups": _groups(members),
            "absent": sorted(set(range(size)) - {each["rank"] for each in members}),
        }
        for (name, size, _), members in by_job.items()
    ]


def _groups(members: list[Record]) -> list[Record]:
    """The smallest first and, of equal ones, that which is in no collective."""
    by_place: dict[tuple[object, ...], list[int]] = {}
    for each in sorted(members, key=lambda each: each["rank"]):
        by_place.setdefault(tuple(map(each["ranks"].get, _GROUP_FIELDS)), []).append(each["rank"])
    groups: list[Record] = [
        {"ranks": ranks, **dict(zip(_GROUP_FIELDS, place, strict=True))}
        for place, ranks in by_place.items()
    ]
    return sorted(groups, key=lambda g: (len(g["ranks"]), bool(g["collective"]), g["issued"]))


def with_gpus(report: Record) -> Record:
    """Add NVML's view, and tell each session's devices which of its GPUs they are."""
    gpus, problem = nvml.list_gpus()
    names = {each["pid"]: each["name"] for each in report["sessions"]}
    ours = set(listed_pids())  # all sessions, even if the report is about one
    for gpu in gpus:
        for process in gpu["processes"] or ():
            pid = process["pid"]
            process["ours"] = pid in ours
            process["name"] = names.get(pid) or procfs.command(pid)
    for each in report["sessions"]:
        for device in each["memory"]["devices"] or ():
            match = nvml.find(gpus, device.pop("pci_bus_id"))
            device["gpu"] = match and match["index"]
    return report | {"gpus": gpus, "gpu_problem": problem}


def _load(now: Sample, earlier: Sample) -> Record:
    return {
        "age_seconds": round(now.reply.age, 1),
        "cpu_percent": _percent(now.process and now.process.cores_used_since(earlier.process)),
        "resident": procfs.memory(now.pid)["resident"],
        "threads": len(now.threads) or None,
        "running": now.answer.get("running"),
        "per_second": _rounded(_rate("ended", now.answer, earlier.answer, _elapsed(now, earlier))),
    }


def _threads(now: Sample, earlier: Sample) -> list[Record]:
    known = {thread["tid"]: thread for thread in now.answer.get("threads", ())}
    listed = []
    # Without /proc, or from another pid namespace, only the session's own list is there.
    for tid in now.threads or known:
        task, python = now.threads.get(tid), known.get(tid, {})
        cores = task and task.cores_used_since(earlier.threads.get(tid))
        listed.append(
            {
                "tid": tid,
                "name": python.get("name") or (task and task.name),
                "owner": python.get("owner", "native" if now.answer else None),
                "stream": python.get("stream"),
                "state": task and task.state,
                "cpu_percent": _percent(None if cores is None else min(cores, 1)),
                "cpu_seconds": task and round(task.cpu_seconds, 3),
                "instruction": python.get("instruction"),
                "stack": python.get("stack", []),
            }
        )
    return listed


def _streams(now: Sample, earlier: Sample) -> list[Record] | None:
    if not now.answer:
        return None
    before = {stream["id"]: stream for stream in earlier.answer.get("streams", ())}
    elapsed, listed = _elapsed(now, earlier), []
    for stream in now.answer["streams"]:
        old, tids = before.get(stream["id"], {}), stream["tids"]
        busy = _rate("busy_seconds", stream, old, elapsed)
        if busy is not None:
            # The steps of coroutines are not timed, but they show as their thread's CPU use.
            tasks = [
                (now.threads[tid], earlier.threads.get(tid)) for tid in tids if tid in now.threads
            ]
            cores = sum(task.cores_used_since(then) or 0 for task, then in tasks)
            busy = min(max(busy, cores) / max(len(tids), 1), 1)
        listed.append(
            {name: stream[name] for name in _STREAM_FIELDS}
            | {
                "threads": len(tids),
                "per_second": _rounded(_rate("completed", stream, old, elapsed)),
                "busy_percent": _percent(busy),
            }
        )
    return listed


def _instructions(now: Sample, earlier: Sample) -> list[Record] | None:
    return now.answer.get("instructions")


def _memory(now: Sample, earlier: Sample) -> Record:
    inside = now.answer.get("memory") or dict.fromkeys(("queued", "devices", "holders"))
    return {"host": procfs.memory(now.pid)} | inside


def _elapsed(now: Sample, earlier: Sample) -> float:
    """By the session's own clock, so that the time an answer took to arrive does not count."""
    return (
        float(now.answer["clock"] - earlier.answer["clock"]) if now.answer and earlier.answer else 0
    )


def _rate(counter: str, new: Record, old: Record, seconds: float) -> float | None:
    return max(new[counter] - old[counter], 0) / seconds if old and seconds > 0 else None


def _percent(share: float | None) -> float | None:
    return _rounded(None if share is None else 100 * share)


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(float(value), 1)


_TOPICS: dict[str, Callable[[Sample, Sample], object]] = {
    "sessions": _load,
    "threads": _threads,
    "streams": _streams,
    "instructions": _instructions,
    "memory": _memory,
    "ranks": lambda now, _: now.answer.get("ranks"),
}
