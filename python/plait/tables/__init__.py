"""Embedding tables: a row for any 64-bit id, in memory and on disk, on one rank or many."""

from plait._native import NonFiniteGradient
from plait.tables._options import (
    FTRL,
    LFU,
    LRU,
    SGD,
    Adagrad,
    Adam,
    BySteps,
    ByTime,
    Constant,
    Normal,
    RowwiseAdagrad,
    TruncatedNormal,
    Uniform,
)
from plait.tables._table import DeviceStats, Stats, Storage, Table

__all__ = [
    "FTRL",
    "LFU",
    "LRU",
    "SGD",
    "Adagrad",
    "Adam",
    "BySteps",
    "ByTime",
    "Constant",
    "DeviceStats",
    "NonFiniteGradient",
    "Normal",
    "RowwiseAdagrad",
    "Stats",
    "Storage",
    "Table",
    "TruncatedNormal",
    "Uniform",
]
