"""torch modules and tensors on aioflow."""
