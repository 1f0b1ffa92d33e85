"""Causal grouped-query attention for a batch of sequences of different lengths."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import aioflow as af
from llm.kv_cache import BUCKET, power_of_two

SHORT = 256  # positions; reading this many in vain costs less than a further group


class Group(NamedTuple):
    """Neighbouring slots with as many new tokens each, whose attention is one batched product."""

    rows: range  # of the step's tokens
    slots: range
    length: int  # positions to read


def group_slots(counts: Mapping[int, int], lengths: Mapping[int, int]) -> Iterator[Group]:
    """`counts` has the new tokens by slot, in order. A long sequence is kept from short ones."""

    def kind(numbered: tuple[int, int]) -> tuple[int, int, int]:
        index, slot = numbered
        return slot - index, counts[slot], power_of_two(max(lengths[slot], SHORT))

    rows = range(0)
    for (_, count, _), members in itertools.groupby(enumerate(counts), kind):
        slots = [slot for _, slot in members]
        rows = range(rows.stop, rows.stop + count * len(slots))
        longest = max(lengths[slot] for slot in slots)
        yield Group(rows, range(slots[0], slots[-1] + 1), longest + -longest % BUCKET)


def attend(queries: af.Tensor, positions: af.Tensor, cache: af.Tensor, group: Group) -> af.Tensor:
    """A row for each of the group's tokens. `cache` is one layer's, and has them already."""
    rows, length = slice(group.rows.start, group.rows.stop), group.length
    keys, values = cache[:, group.slots.start : group.slots.stop, :, :length]
    slots, heads, _, size = keys.shape
    count = len(group.rows) // slots
    # The query heads that share a key head become rows of one product, so no key is repeated.
    queries = af.swapaxes(af.reshape(queries[rows], (slots, count, heads, -1, size)), 1, 2)
    scores = af.reshape(queries, (slots, heads, -1, size)) @ keys.mT
    visible = af.arange(length) <= af.reshape(positions[rows], (slots, 1, count, 1, 1))
    masked = af.where(visible, af.reshape(scores, (slots, heads, count, -1, length)), -af.inf)
    attended = af.reshape(af.softmax(masked), scores.shape) @ values
    return af.reshape(af.swapaxes(af.reshape(attended, queries.shape), 1, 2), (slots * count, -1))
