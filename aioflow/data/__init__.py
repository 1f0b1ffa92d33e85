"""Batches of tensors from a dataset."""
