"""What tests read. Each object is cleared in place, so that it can be imported by name."""

from collections import Counter
from typing import NamedTuple


class Race(NamedTuple):
    earlier: str
    later: str


class Counts:
    def __init__(self):
        self.clear()

    def clear(self):
        self.launches = 0
        self.captures = 0
        self.graph_launches = 0
        self.graphs_alive = 0
        self.copies = 0
        self.event_records = 0
        self.events_created = 0
        self.event_waits = 0
        self.host_waits = Counter()
        self.device_syncs = 0
        self.spinning_waits = 0
        self.pinned_allocations = 0
        self.pinned_bytes = 0
        self.streams_alive = 0
        self.calls_after_fault = 0

    def __repr__(self):
        return f"Counts({vars(self)})"


# All guarded by the machine's lock.
counts = Counts()
races = []
nvtx_ranges = []
