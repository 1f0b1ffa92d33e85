"""Timelines for Perfetto.

`recorder` keeps spans, `capture` turns it on and off, `chrome` formats them, and `tracing` is
`af.trace_to`.
"""
