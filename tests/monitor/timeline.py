import itertools
import json
from collections import defaultdict


class Timeline:
    """A trace as a viewer reads it: arrows belong to the spans in which their ends lie."""

    def __init__(self, path):
        self.file = json.loads(path.read_text())
        events = defaultdict(list)
        for event in self.file["traceEvents"]:
            events[event["ph"]].append(event)
        tracks = {e["tid"]: e["args"]["name"] for e in events["M"] if e["name"] == "thread_name"}
        self.spans = [span | {"track": tracks[span["tid"]]} for span in events["X"]]
        self.named = {span["name"]: span for span in self.spans if span["cat"] == "instruction"}
        for tid in tracks:
            on_track = sorted((s["ts"], s["dur"]) for s in self.spans if s["tid"] == tid)
            assert all(a + long <= b for (a, long), (b, _) in itertools.pairwise(on_track))
        starts = {start["id"]: self._span_at(start) for start in events["s"]}
        pairs = [(starts.pop(end["id"]), self._span_at(end)) for end in events["f"]]
        assert not starts and all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairs)
        self.arrows = sorted((a["name"], b["name"]) for a, b in pairs)

    def _span_at(self, event):
        on_track = [span for span in self.spans if span["tid"] == event["tid"]]
        (span,) = [s for s in on_track if s["ts"] <= event["ts"] <= s["ts"] + s["dur"]]
        return span
