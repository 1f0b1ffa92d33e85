"""Runs a chain of stages with bounded queues between them, for both pipelines and loaders.

A `run` is one pass over the chain, read through one of the `iterators`. A `stage` decides, under
the run's lock, which item is worked on next. `threads` and `tasks` do that work outside the lock.
"""
