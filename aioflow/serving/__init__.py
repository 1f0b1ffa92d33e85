"""Single requests, answered in batches."""
