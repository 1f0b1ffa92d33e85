"""Timelines: `recorder` keeps the spans, `chrome` formats them, and `tracing` is `af.trace_to`."""
