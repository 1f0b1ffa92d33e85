"""What lies under CuPy: the driver and the GPUs. It knows addresses and bytes, but no arrays."""
