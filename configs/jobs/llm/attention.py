"""Causal grouped-query attention for a batch of sequences of different lengths."""

import aioflow as af
from llm.kv_cache import Group


def attend(
    group: Group, cache: af.Tensor, positions: af.Tensor, *projections: af.Tensor
) -> af.Tensor:
    """Add the group's tokens to one layer's `cache`, and give a row for each of them.

    `projections` are the queries, keys and values of the whole step, by token and head.
    """
    rows, length = slice(group.rows.start, group.rows.stop), group.length
    keys, values = cache[:, group.slots.start : group.slots.stop, :, :length]
    slots, heads, _, size = keys.shape
    positions = af.reshape(positions[rows], (slots, -1))
    count = positions.shape[1]
    queries, *new = [af.reshape(each[rows], (slots, count, heads, -1)) for each in projections]
    places = af.arange(slots)[:, None], slice(None), positions
    keys[places], values[places] = new

    # The query heads that share a key head become rows of one product, so no key is repeated.
    scores = af.reshape(af.swapaxes(queries, 1, 2), (slots, heads, -1, size)) @ keys.mT
    visible = af.arange(length) <= positions[:, None, :, None, None]
    masked = af.where(visible, af.reshape(scores, (slots, heads, count, -1, length)), -af.inf)
    attended = af.reshape(af.softmax(masked), scores.shape) @ values
    by_token = af.swapaxes(af.reshape(attended, (slots, heads, count, -1)), 1, 2)
    return af.reshape(by_token, (slots * count, -1))
