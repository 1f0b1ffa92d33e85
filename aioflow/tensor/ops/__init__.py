"""The public functions on tensors, by topic, each with its rows of the op table."""
