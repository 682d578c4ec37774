"""One table's memory, in a process of its own: `python -m bench.tables.footprint ROWS BUDGET FOLDER POLICY STEPS`."""

import json
import re
import sys
import time
from pathlib import Path
from statistics import median

import numpy

from bench.tables.workload import BAGS, DIM, OFFSETS, Zipf, filled_table, ids_of
from plait.tables import LRU, Storage


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(rows: int, budget: int, folder: Path, evicts: bool, steps: int) -> dict[str, float]:
    def storage() -> Storage | None:
        return Storage(memory=budget, disk=folder / "rows") if budget else None

    evict = LRU(rows, every=0) if evicts else None
    # A small table first, so that what every table needs is not counted as the rows'.
    small = filled_table(200_000, storage=storage(), evict=evict)
    resident_before, before = resident_bytes("VmRSS"), small.stats()
    del small
    table = filled_table(rows, storage=storage(), evict=evict)
    after = table.stats()
    grown = resident_bytes("VmRSS") - resident_before - (after.memory_bytes - before.memory_bytes)
    figures = {"bytes_a_row": grown / (after.rows - before.rows), "index": after.index_bytes}
    if steps:
        zipf, gradient, times = Zipf(rows), numpy.ones((BAGS, DIM), numpy.float32), []
        for _ in range(steps):
            ids = ids_of(zipf.batch())
            started = time.perf_counter()
            table.lookup(ids, offsets=OFFSETS)
            table.accumulate(ids, gradient, offsets=OFFSETS)
            table.step()
            times.append(time.perf_counter() - started)
        started = time.perf_counter()
        table.save(folder / "checkpoint")
        figures |= {"step": median(times[steps // 2 :]), "save": time.perf_counter() - started}
    return figures | {"peak": resident_bytes("VmHWM"), "disk": table.stats().disk_bytes}


if __name__ == "__main__":
    rows, budget, folder, policy, steps = sys.argv[1:]
    print(json.dumps(main(int(rows), int(budget), Path(folder), policy == "LRU", int(steps))))
