"""Run large generative models on the hardware you already have."""

from plait import comm, parallel
from plait._native import CheckpointError, Error, OutOfMemoryError, __version__
from plait.generate import Generator

__all__ = ["CheckpointError", "Error", "Generator", "OutOfMemoryError", "__version__", "comm", "parallel"]
