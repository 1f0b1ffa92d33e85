"""What runs the nodes: threads, coroutines, device launchers, pollers and foreign futures."""
