"""Recognises datasets that would silently lose samples or give wrong ones."""

from __future__ import annotations

import contextlib
import inspect
import io
import sys
import threading
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from aioflow.data.arguments import name_of
from aioflow.data.sources import Nestable
from aioflow.runtime import PLAIN

_FIX_THE_ORDER = (
    "Give a sampler a seeded `generator` and a pipeline's shuffle a `seed`, keep its stages "
    "ordered, and sort a set"
)
_SHUFFLERS = "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"
_DEPTH = 4
_MOST_UNWRAPPED = 200  # objects; `a + b + ...` nests datasets without limit
_READING_METHODS = "__getitem__", "__call__", "__iter__"
_FIRST_FEW = 8  # of a list or a dict
_LOCKS = type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore
_RANK_NAMES = {"world_size", "num_replicas", "get_world_size", "WORLD_SIZE", "process_index"}
_RANK_NAMES |= {"get_rank", "global_rank", "RANK"}


def is_split_by_rank(source: Any) -> bool:
    """Whether it is of a kind that is known to give each rank its own items."""
    if (inner := _read_by(source)) is not None:
        split = getattr(source, "_split", None)  # a loader's
        return (split is not None and split.world_size > 1) or is_split_by_rank(inner)
    packages = {str(kind.__module__).partition(".")[0] for kind in type(source).__mro__}
    if "torch" in packages and (torch_data := sys.modules.get("torch.utils.data")):
        if isinstance(source, torch_data.DistributedSampler):
            return bool(source.num_replicas > 1)
        if isinstance(source, (torch_data.BatchSampler, torch_data.DataLoader)):
            parts = "sampler", "batch_sampler", "dataset"
            return any(is_split_by_rank(getattr(source, name, None)) for name in parts)
    if "webdataset" in packages:
        stages = getattr(source, "pipeline", ())
        names = {getattr(each, "__name__", type(each).__name__) for each in stages}
        splitters = {"split_by_node", "ResampledShards", "ResampledShardList"}
        return bool(names & splitters) or any(map(is_split_by_rank, stages))
    return "datasets" in packages and bool(getattr(source, "_distributed", None))


def warn_if_ranks_differ(source: Any, *, stacklevel: int) -> None:
    """Ranks take turns at an iterable's items, so all must see the same ones in the same order."""
    source, is_unordered = _innermost(source)
    if _may_be_split_by_rank(source):
        problem = (
            "seems to know the number of ranks. If it gives each its own items, pass world_size=1, "
            "or the loader splits them again and most are lost"
        )
    elif is_unordered or _has_no_fixed_order(source):
        problem = (
            "may come in another order on each rank, so that some items are lost and others "
            f"repeated. {_FIX_THE_ORDER}"
        )
    else:
        return
    warnings.warn(f"Loader: {name_of(source)} {problem}", RuntimeWarning, stacklevel=stacklevel)


def warn_if_order_is_lost(source: Any, epoch: int, *, stacklevel: int) -> None:
    """In mid-epoch an iterable is resumed by skipping a count of items."""
    source, is_unordered = _innermost(source)
    if is_unordered or _has_no_fixed_order(source):
        advice = _FIX_THE_ORDER
    elif epoch and _shufflers_in(source):
        advice = "Its generator is not saved, so seed that from the epoch before each loop"
    else:
        return
    warnings.warn(
        f"Loader: {name_of(source)} may come in another order than when the state was saved, so "
        f"that the rest of this epoch loses some items and repeats others. {advice}",
        RuntimeWarning,
        stacklevel=stacklevel,
    )


def warn_of_read_ahead(name: str, *, stacklevel: int) -> None:
    warnings.warn(
        f"Loader: a pipeline has read {name} ahead of your loop, so resuming from this state would "
        "skip batches. Save it once that loop has ended, or put the stages in `transform`",
        RuntimeWarning,
        stacklevel=stacklevel,
    )


def _read_by(value: Any) -> Any:
    """What a pipeline or a loader reads; None for anything else."""
    return value._source.given if isinstance(value, Nestable) else None  # noqa: SLF001


def _innermost(source: Any) -> tuple[Any, bool]:
    """The source under any pipelines and loaders, and whether one of those changes its order."""
    is_unordered = False
    while isinstance(source, Nestable):
        is_unordered |= source._is_unordered()  # noqa: SLF001
        source = _read_by(source)
    return source, is_unordered


def _has_no_fixed_order(source: Any) -> bool:
    """Whether it depends on the process's hashes of strings, or on torch's global generator."""
    if isinstance(source, (set, frozenset)):
        return any(type(each) is not int for each in islice(source, _FIRST_FEW))
    return any(each.generator is None for each in _shufflers_in(source))


def _shufflers_in(source: Any) -> list[Any]:
    """Torch's samplers that give each index once, in a random order."""
    torch_data = sys.modules.get("torch.utils.data")
    kinds = [getattr(torch_data, name, None) for name in _SHUFFLERS]
    found = [each for each in _reach(source, _DEPTH, set()) if type(each) in kinds]
    return [each for each in found if not getattr(each, "replacement", False)]


def _may_be_split_by_rank(source: Any) -> bool:
    """Whether an iterable's attributes or code show that it knows of ranks, or draws on one that
    is split."""
    if any(map(is_split_by_rank, _reach(source, _DEPTH, set()))):
        return True
    names = {name.lstrip("_") for name in getattr(source, "__dict__", ())}
    if "rank" in names:  # as an attribute; a variable of that name may be a matrix's
        return True
    if isinstance(source, partial):
        source = source.func
    methods = (getattr(type(source), name, None) for name in ("__iter__", "__aiter__"))
    for function in (source, *methods):
        if code := getattr(function, "__code__", None) or getattr(function, "gi_code", None):
            texts = [each for each in code.co_consts if isinstance(each, str)]
            names.update(code.co_names, code.co_varnames, code.co_freevars, texts)
    return not names.isdisjoint(_RANK_NAMES)


def warn_of_shared_file(owner: str, option: str, *roots: Any, stacklevel: int) -> None:
    if file := _shared_file(*roots):
        warnings.warn(
            f"{owner}: its threads share the open file {file!r}, so one may seek while another "
            "reads, which gives wrong samples. Open it for each sample or thread, guard it with a "
            f"lock, or pass {option}=1",
            RuntimeWarning,
            stacklevel=stacklevel,
        )


def _shared_file(*roots: Any) -> str | None:
    """The name of an open file that they would seek in from several threads, with no lock."""
    reached = [each for root in roots for each in _reach(root, _DEPTH, set())]
    if any(isinstance(each, _LOCKS) for each in reached):
        return None
    archive: Any = getattr(sys.modules.get("tarfile"), "TarFile", ())
    for each in reached:
        if isinstance(each, archive) and isinstance(each.fileobj, io.BytesIO):
            return "a tar archive in memory"
        if isinstance(each, io.IOBase) and not isinstance(each, (io.BytesIO, io.StringIO)):
            with contextlib.suppress(OSError, ValueError):  # it is closed
                if each is not sys.stdin and each.readable() and each.seekable():
                    return str(getattr(each, "name", type(each).__name__))
    return None


def _reach(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """`value` and what it refers to. It runs none of the user's code."""
    kind = type(value)
    if kind in PLAIN or id(value) in seen or issubclass(kind, (type, type(sys), threading.local)):
        return
    seen.add(id(value))
    yield value
    if depth and not issubclass(kind, io.IOBase) and not _is_thread_safe(kind):
        # What a Subset or a ConcatDataset wraps is searched as deeply as it would be alone.
        wraps = kind.__module__ == "torch.utils.data.dataset" and len(seen) < _MOST_UNWRAPPED
        for child in _children(value):
            yield from _reach(child, _DEPTH if wraps else depth - 1, seen)


def _is_thread_safe(kind: type) -> bool:
    """These have files or locks of their own, which say nothing about the dataset's."""
    package = str(kind.__module__).partition(".")[0]
    return package in ("zipfile", "logging", "threading", "aioflow", "PIL", "numpy")


def _children(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return list(value[:_FIRST_FEW])
    if type(value) in (dict, OrderedDict, defaultdict):
        return list(islice(value.values(), _FIRST_FEW))
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.isgenerator(value):
        return list(inspect.getgeneratorlocals(value).values())
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    children: list[Any] = []
    with contextlib.suppress(AttributeError, ValueError):  # it has no attributes; a cell is empty
        if inspect.isfunction(value):
            children += map(value.__globals__.get, value.__code__.co_names)
            children += [*(value.__defaults__ or ())]
            children += [cell.cell_contents for cell in value.__closure__ or ()]
        else:
            children += [getattr(type(value), name, None) for name in _READING_METHODS]
            children += object.__getattribute__(value, "__dict__").values()
    return children
