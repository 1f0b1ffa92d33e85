"""`@af.batched`: one answer for each call."""
