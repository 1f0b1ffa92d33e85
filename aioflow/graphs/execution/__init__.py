"""Runs graphs. A `program` takes each call, its `executable` issues one instruction for each task,
and `replay` is what such an instruction does."""
