"""Functions of tensors, traced once and replayed."""
