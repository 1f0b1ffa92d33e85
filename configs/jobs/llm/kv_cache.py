"""The keys and values of the tokens that a model has read, for each slot of a batch."""

import itertools
from collections import Counter
from typing import NamedTuple

import aioflow as af
from llm.config import Config

SHORT = 512  # tokens; up to here a sequence is in the shared tensor
BUCKET = 64  # attention reads a multiple of this many positions, so that few shapes are traced


class Group(NamedTuple):
    """Neighbouring slots with as many new tokens each, whose attention is one batched product."""

    rows: range  # among the step's tokens
    tensor: int  # which of the cache's `tensors` has them
    slots: range  # in that tensor
    length: int  # positions to read


class KVCache:
    """Short sequences share a tensor, so that they can be batched, and a long one gets its own, so
    that memory follows the tokens. Both grow by doubling. Only the step in progress may touch them.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.lengths: Counter[int] = Counter()  # tokens by slot
        self.shared = self.zeros(0, 0)
        self.own: dict[int, af.Tensor] = {}  # by slot

    def tensors(self) -> list[af.Tensor]:
        """Each by layer, key or value, slot, head, position and dimension."""
        return [self.shared, *self.own.values()]

    def extend(self, counts: dict[int, int]) -> None:
        """Make room for this many more tokens in each slot."""
        self.lengths.update(counts)
        for slot in counts:
            if (length := self.lengths[slot]) <= SHORT:
                self.shared = self.grown(self.shared, slot + 1, length)
            else:
                old = self.own.get(slot, self.shared[:, :, slot : slot + 1])
                self.own[slot] = self.grown(old, 1, length)

    def release(self, slot: int) -> None:
        self.own.pop(slot, None)
        length = self.lengths.pop(slot, 0)
        if self.lengths:  # masking would not hide a NaN from the slot's next owner
            self.shared[:, :, slot : slot + 1, :, :length] = 0
        else:
            self.shared = self.zeros(0, 0)

    def groups(self, counts: dict[int, int]) -> tuple[Group, ...]:
        """For a step with these new tokens by slot, in this order."""
        tensor_of = {slot: index for index, slot in enumerate(self.own, 1)}

        def kind(numbered: tuple[int, int]) -> tuple[int, int, int]:
            index, slot = numbered
            return tensor_of.get(slot, 0), counts[slot], slot - index  # the last changes at a gap

        groups, rows = [], range(0)
        for (tensor, count, _), members in itertools.groupby(enumerate(counts), kind):
            slots = [slot for _, slot in members]
            rows = range(rows.stop, rows.stop + count * len(slots))
            span = range(1) if tensor else range(slots[0], slots[-1] + 1)
            longest = max(self.lengths[slot] for slot in slots)
            bucket = max(BUCKET, power_of_two(longest) // 16)
            groups.append(Group(rows, tensor, span, longest + -longest % bucket))
        return tuple(groups)

    def grown(self, old: af.Tensor, slots: int, length: int) -> af.Tensor:
        """`old` if it has room for this many slots and tokens, or else a larger copy."""
        _, _, old_slots, _, old_length, _ = old.shape
        if slots <= old_slots and length <= old_length:
            return old
        slots, length = max(slots, old_slots), max(length, old_length, BUCKET)
        new = self.zeros(power_of_two(slots), power_of_two(length))
        new[:, :, :old_slots, :, :old_length] = old
        return new

    def zeros(self, slots: int, length: int) -> af.Tensor:
        config = self.config
        shape = config.num_hidden_layers, 2, slots, config.num_key_value_heads, length
        return af.persistent(af.zeros((*shape, config.head_dim), af.float32))


def power_of_two(number: int) -> int:
    """The first that is no less than `number`."""
    return 1 << (number - 1).bit_length()
