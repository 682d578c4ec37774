"""Bags of Zipf-distributed rows, and tables that hold all those rows under sparse 64-bit ids."""

import os
from pathlib import Path
from typing import Any

import numpy
from numpy.typing import NDArray

from plait.tables import Adagrad, Table

DIM = 64
BAGS = 4096
BAG_LENGTH = 26
IDS = BAGS * BAG_LENGTH
ROW_BYTES = 2 * 4 * DIM  # With Adagrad's state.
LR = 0.01
EXPONENT = 1.05
OFFSETS = numpy.arange(BAGS + 1) * BAG_LENGTH

Integers = NDArray[numpy.int64]


def ids_of(rows: Integers) -> Integers:
    """Multiplying by an odd number spreads them over all 64 bits, and keeps them distinct."""
    return rows * numpy.int64(-0x61C8864680B583EB)


class Zipf:
    """It needs no memory for each row, which would blur the measurements of memory."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.random = numpy.random.default_rng(0)

    def batch(self) -> Integers:
        ranks = numpy.empty(0, numpy.int64)
        while len(ranks) < IDS:
            drawn = self.random.zipf(EXPONENT, IDS)
            ranks = numpy.concatenate([ranks, drawn[drawn <= self.rows]])
        # A large prime scatters the popular rows over the table.
        return (ranks[:IDS] - 1) * 2_654_435_761 % self.rows


def filled_table(rows: int, **options: Any) -> Table:
    table = Table(DIM, optimizer=Adagrad(lr=LR), **options)
    for first in range(0, rows, 32768):
        table.lookup(ids_of(numpy.arange(first, min(first + 32768, rows))), mode="sum")
        table.step()
    return table


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.*"):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
