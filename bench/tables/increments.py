"""Incremental saves of the same number of changed rows, from tables and onto chains of different sizes."""

import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy

from bench.tables.workload import ROW_BYTES, filled_table, ids_of
from bench.worker import BenchError
from plait.tables import Storage, Table

CHANGED_ROWS = 1000


class Chain:
    """A table, with a full save and then `increments` small ones. `on_disk` leaves a tenth of its rows in memory."""

    def __init__(self, folder: Path, rows: int, *, increments: int = 0, on_disk: bool = False) -> None:
        storage = Storage(memory=rows * ROW_BYTES // 10, disk=folder / "rows") if on_disk else None
        self.table = filled_table(rows, storage=storage)
        self.folder = folder / "checkpoint"
        self.random = numpy.random.default_rng(0)
        self.table.save(self.folder)
        for _ in range(increments):
            self.extend(1)

    def extend(self, changed_rows: int) -> float:
        """Trains some rows, and returns the milliseconds that saving them took."""
        ids = ids_of(self.random.choice(len(self.table), changed_rows, replace=False))
        self.table.accumulate(ids, self.table.lookup(ids))
        self.table.step()
        started = time.perf_counter()
        self.table.save(self.folder, incremental=True)
        return (time.perf_counter() - started) * 1e3

    def check(self) -> None:
        loaded = Table.load(self.folder, rows_only=True)
        for rows in numpy.array_split(numpy.arange(len(self.table)), 128):
            if not numpy.array_equal(*(table.lookup(ids_of(rows), train=False) for table in (loaded, self.table))):
                raise BenchError("the increments lost a change")


def race(chains: Mapping[str, Chain], repeats: int) -> dict[str, list[float]]:
    times = defaultdict(list)
    for _ in range(repeats):
        for name, chain in chains.items():
            times[name].append(chain.extend(CHANGED_ROWS))
    min(chains.values(), key=lambda chain: len(chain.table)).check()
    return times
