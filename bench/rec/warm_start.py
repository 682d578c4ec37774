"""A warm start beside a full training: python -m bench.rec.warm_start EVENTS

Each user's events get random moments, in their order, since public logs often have only positions. The earlier model
has the first 85.5% of all that time, and both others 90%. They are scored on each user's first event after that.
"""

import csv
import math
import sys
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy

from bench.markdown import table
from plait import rec
from plait.rec._columns import Columns
from plait.rec._events import owners_of
from plait.rec._reading import read_events
from plait.rec._rows import EventFile

Row = tuple[str, str, int]


def split_by_time(path: Path) -> list[list[Row]]:
    events = read_events(EventFile(path, Columns(), None))
    owners = owners_of(events.offsets)
    moments = numpy.random.default_rng(0).random(len(owners))
    parts: list[list[Row]] = [[], [], []]
    periods = numpy.digitize(moments[numpy.lexsort((moments, owners))], [0.855, 0.9])
    for period, user, item, seconds in zip(periods, owners, events.items, events.seconds, strict=True):
        parts[period].append((events.user_ids[user], events.item_ids[item], seconds))
    return parts


def ndcg(folder: Path, later: list[Row]) -> float:
    next_items = {user: item for user, item, _ in reversed(later)}
    return fmean(
        sum(1 / math.log2(rank + 2) for rank, each in enumerate(suggestions) if each.item == next_items[user])
        for user, suggestions in rec.Recommender(folder).suggest_all()
        if user in next_items
    )


def compare(path: Path, scratch: Path) -> str:
    *known, later = split_by_time(path)
    old, new = scratch / "old.csv", scratch / "new.csv"
    for name, rows in zip((old, new), known, strict=True):
        with name.open("w", newline="") as file:
            csv.writer(file).writerows([("user", "item", "time"), *rows])
    results = []
    for model, files, earlier in (("earlier", [old], None), ("full", [old, new], None), ("warm", [new], "earlier")):
        started = time.process_time()
        rec.train(files, scratch / model, warm_start=scratch / earlier if earlier else None)
        results.append([model, f"{time.process_time() - started:.0f}", f"{ndcg(scratch / model, later):.4f}"])
    return table(["Model", "CPU seconds", "NDCG@10"], results)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        print(compare(Path(sys.argv[1]), Path(folder)))
