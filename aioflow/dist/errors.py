"""The errors of collectives. Each names the ranks at fault and, where known, their lines."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from aioflow.devices.dtypes import dtype_from_text
from aioflow.dist.call import ANY_LENGTH, Call, Header, Signature
from aioflow.runtime import CollectiveError, CollectiveMismatch, get_options

_MAX_TEXT = 1000  # characters; several must fit in one control message


def truncate(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 3]}..."


def format_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"


def peer_error(call: Call, headers: Mapping[int, Header]) -> CollectiveError | None:
    """The error to raise if a header (given by rank) says that its rank cannot take part."""
    failed = {rank: each for rank, each in headers.items() if each.problem is not None}
    if not failed:
        return None
    lines = [f"  rank {rank}, at {each.line}: {each.problem}" for rank, each in failed.items()]
    message = "\n".join([f"{call.title} failed because of {format_ranks(failed)}:", *lines])
    return CollectiveError(message, tuple(failed))


def mismatch(call: Call, headers: Mapping[int, Header]) -> CollectiveMismatch:
    key = call.route.key
    place = "at the same place in the order" if key is None else f"for key {key}"
    lines = [
        f"  rank {rank}: {describe(each.signature)}, issued at {each.line}"
        for rank, each in headers.items()
    ]
    message = "\n".join([f"the ranks issued different collectives {place}:", *lines])
    return CollectiveMismatch(message, tuple(headers))


def rows_mismatch(call: Call, headers: Mapping[int, Header]) -> CollectiveMismatch | None:
    """The error if a rank of an uneven call sends another a length that it does not expect."""
    rows = [each.rows for each in headers.values() if each.rows is not None]
    if all(
        expected in (None, tuple(sent[position] for sent, _ in rows))
        for position, (_, expected) in enumerate(rows)
    ):
        return None
    lines = [
        f"  rank {rank}: sends {list(sent)} and expects {list(expected or ())}, "
        f"issued at {each.line}"
        for (rank, each), (sent, expected) in zip(headers.items(), rows, strict=True)
    ]
    message = "\n".join([f"the ranks disagree on the lengths of {call.title}:", *lines])
    return CollectiveMismatch(message, tuple(headers))


def describe(fields: tuple[object, ...]) -> str:
    name, detail, shape, dtype, on_gpu = Signature(*fields)  # type: ignore[arg-type]
    if not dtype:
        return name
    what = f"{name}({detail})" if detail else name
    lengths = str(shape).replace(str(ANY_LENGTH), "any")
    return f"{what} of {lengths} {dtype_from_text(dtype)} on {'a GPU' if on_gpu else 'the CPU'}"


def timeout_reason(call: Call, missing: Iterable[int], verb: str = "arrive") -> str:
    seconds = call.timeout or get_options().collective_timeout
    setting = "the process group's timeout" if call.timeout else "AIOFLOW_COLLECTIVE_TIMEOUT"
    return (
        f"{format_ranks(missing)} did not {verb} within {seconds:g} s ({setting}) at {call.title}"
    )
