"""`@af.streaming` and `af.iterate`: many values for each call, read by `async for`."""
