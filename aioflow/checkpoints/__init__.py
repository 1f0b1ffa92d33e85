"""Tensors in safetensors files."""

from aioflow.checkpoints.files import Checkpoint, load, save

__all__ = ["Checkpoint", "load", "save"]
