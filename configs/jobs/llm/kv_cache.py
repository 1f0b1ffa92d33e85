"""The keys and values of the tokens that a model has read, for each slot of a batch."""

from collections import Counter

import aioflow as af
from llm.config import Config

BUCKET = 64  # attention reads a multiple of this many positions, so that few shapes are traced


class KVCache:
    """Grows to fit the slots and positions in use. Only the step in progress may touch it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.lengths: Counter[int] = Counter()  # tokens by slot
        self.tensor = self.zeros(0, 0)

    def zeros(self, slots: int, positions: int) -> af.Tensor:
        """By layer, key or value, slot, head, position and dimension."""
        config = self.config
        shape = config.num_hidden_layers, 2, slots, config.num_key_value_heads, positions
        return af.persistent(af.zeros((*shape, config.head_dim), af.float32))

    def extend(self, counts: dict[int, int]) -> None:
        """Make room for this many more tokens in each slot."""
        self.lengths.update(counts)
        old = self.tensor
        _, _, slots, _, positions, _ = old.shape
        needed = max(self.lengths) + 1, max(BUCKET, *self.lengths.values())
        if needed[0] > slots or needed[1] > positions:
            self.tensor = self.zeros(*map(max, (slots, positions), map(power_of_two, needed)))
            self.tensor[:, :, :slots, :, :positions] = old

    def release(self, slot: int) -> None:
        length = self.lengths.pop(slot, 0)
        if not self.lengths:
            self.tensor = self.zeros(0, 0)
        elif length:  # masking would not hide a NaN from the slot's next owner
            self.tensor[:, :, slot, :, :length] = 0


def power_of_two(number: int) -> int:
    """The first that is no less than `number`."""
    return 1 << (number - 1).bit_length()
