"""Runs compiled graphs: a `program` issues one instruction for each task, which `replay` runs."""
