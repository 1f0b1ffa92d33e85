"""What a seed stands for. The runner and the program both work it out."""

from __future__ import annotations

import dataclasses
import random
import signal
from collections.abc import Sequence
from typing import TypeVar

Choice = TypeVar("Choice")

EXIT_STATUS = 7
STATUSES = {
    "return": 0,
    "exit": EXIT_STATUS,
    "exception": 1,
    "sigint": -signal.SIGINT,
    "sigterm": -signal.SIGTERM,
    "sigint-at-exit": 0,
    "stuck": 1,
    "fork": 0,
}
SIGNALS = {"sigint": signal.SIGINT, "sigint-at-exit": signal.SIGINT, "sigterm": signal.SIGTERM}
_LONGEST_LOAD = 0.15


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: int
    ending: str
    seconds: float

    @classmethod
    def of(cls, seed: int) -> Plan:
        """Consecutive seeds take the endings in turn. Short loads catch threads as they start."""
        ending = list(STATUSES)[seed % len(STATUSES)]
        return cls(seed, ending, _LONGEST_LOAD * random.Random(seed).random() ** 2)

    @property
    def finishes_work(self) -> bool:
        return self.ending in ("return", "exit", "fork")

    def choose(self, topic: str, choices: Sequence[Choice]) -> Choice:
        return random.Random(f"{self.seed} {topic}").choice(choices)

    def has(self, feature: str) -> bool:
        return self.choose(feature, [True, False, False])
