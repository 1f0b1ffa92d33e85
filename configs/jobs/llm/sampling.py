"""Chooses each token of one reply from the model's logits."""

from collections import Counter

import numpy as np

from llm.protocol import ChatRequest

GREEDY = 1e-5  # a lower temperature is taken as 0, since dividing by it could overflow


class Sampler:
    """Has its own random numbers, so a seeded reply does not depend on the rest of the batch."""

    def __init__(self, options: ChatRequest) -> None:
        self.options = options
        self.random = np.random.default_rng(None if options.seed is None else options.seed % 2**64)
        self.chosen: Counter[int] = Counter()

    def choose(self, logits: np.ndarray) -> int:
        """Overwrites `logits`."""
        options = self.options
        if options.presence_penalty or options.frequency_penalty:
            counts = np.array(list(self.chosen.values()))
            penalties = options.presence_penalty + options.frequency_penalty * counts
            logits[list(self.chosen)] -= penalties
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise FloatingPointError("the model's logits are not finite")
        if options.temperature >= GREEDY:
            token = self.draw(np.exp((logits - logits[token]) / options.temperature))
        self.chosen[token] += 1
        return token

    def draw(self, weights: np.ndarray) -> int:
        if self.options.top_p < 1:
            falling = np.sort(weights)[::-1]
            totals = np.cumsum(falling, dtype=np.float64)
            weights *= weights >= falling[np.searchsorted(totals, self.options.top_p * totals[-1])]
        totals = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(totals, self.random.random() * totals[-1], side="right"))
