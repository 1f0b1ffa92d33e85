"""Why a collective cannot go ahead, in words that name the rank and its line."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from aioflow.dist.call import Call, Header, Signature
from aioflow.runtime import CollectiveError, CollectiveMismatch, get_options

_LONGEST_TEXT = 1000  # characters; several must fit in one note


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."


def named(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"


def trouble(call: Call, headers: Mapping[int, Header]) -> CollectiveError | None:
    """The error for other ranks that have arrived with nothing to give, by rank."""
    troubled = {rank: each for rank, each in headers.items() if each.trouble is not None}
    if not troubled:
        return None
    lines = [f"  rank {rank}, at {each.line}: {each.trouble}" for rank, each in troubled.items()]
    message = "\n".join([f"{call.title} failed because of {named(troubled)}:", *lines])
    return CollectiveError(message, tuple(troubled))


def mismatch(call: Call, headers: Mapping[int, Header]) -> CollectiveMismatch:
    place = "at the same place in the order" if call.label is None else f"for key {call.label}"
    lines = [
        f"  rank {rank}: {describe(each.signature)}, issued at {each.line}"
        for rank, each in headers.items()
    ]
    message = "\n".join([f"the ranks issued different collectives {place}:", *lines])
    return CollectiveMismatch(message, tuple(headers))


def describe(fields: tuple[object, ...]) -> str:
    name, detail, shape, dtype, on_gpu = Signature(*fields)  # type: ignore[arg-type]
    if not dtype:
        return name
    what = f"{name}({detail})" if detail else name
    return f"{what} of {shape} {np.dtype(dtype)} on {'a GPU' if on_gpu else 'the CPU'}"


def overdue(call: Call, missing: Iterable[int], verb: str = "arrive") -> str:
    return (
        f"{named(missing)} did not {verb} within {get_options().collective_timeout:g} s "
        f"(AIOFLOW_COLLECTIVE_TIMEOUT) at {call.title}"
    )
