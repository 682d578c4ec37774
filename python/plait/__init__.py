"""Run large generative and sparse models on the hardware you already have."""

from plait import comm, parallel, tables
from plait._native import CheckpointError, DiskError, Error, OutOfMemoryError, __version__
from plait.generate import Generator

__all__ = [
    "CheckpointError",
    "DiskError",
    "Error",
    "Generator",
    "OutOfMemoryError",
    "__version__",
    "comm",
    "parallel",
    "tables",
]
