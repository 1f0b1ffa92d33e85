"""Which calls pair up across ranks, and in which order they start. No threads and no I/O."""
