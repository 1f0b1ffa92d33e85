"""The session's life: options and counts, draining, reset, exit and fork."""
