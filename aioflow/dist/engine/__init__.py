"""The progress engine: one thread that takes every call from ready to completed or failed."""
