"""`aioflow doctor`: `report` runs each of `probes` in a child process, and gathers the results."""
