"""Runs CUDA C on the host: the stand-in for NVRTC and for the cores of a GPU."""
