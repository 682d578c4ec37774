"""Kills trainers at random moments, and checks what they leave: `killing.py FOLDER RANKS KILLS`.

Prints the steps that they reached together, and how many kills fell within a save.
"""

import os
import random
import signal
import sys
import time
import traceback
import uuid
from pathlib import Path

import numpy as np

import plait
from plait.tables import LRU, Adam, Storage, Table

OPTIONS = {"optimizer": Adam(), "admit_after": 2, "evict": LRU(900, every=3)}


def train(table, rank=0, ranks=1):
    random = np.random.default_rng(table.steps)
    # Small whole numbers have exact sums, whichever rank adds them.
    ids, grads = random.integers(0, 2000, 300), random.integers(-3, 4, (300, 8)).astype("f4")
    table.lookup(ids[rank::ranks])
    table.accumulate(ids[rank::ranks], grads[rank::ranks])
    table.step()


def trainer(folder, job, rank, ranks, reports):
    comm = plait.comm.join(job, rank, ranks, timeout=30)
    table = Table.load(folder / "saved", comm=comm, storage=Storage(memory="40kB", disk=folder / "disk"))
    while True:
        if rank == 0:
            os.write(reports, b"%d\n" % table.steps)
        train(table, rank, ranks)
        table.save(folder / "saved", incremental=table.steps % 4 != 0)


def start(*arguments):
    if process := os.fork():
        return process
    try:
        trainer(*arguments)
    except plait.comm.CommError:  # The other rank was killed first.
        signal.pause()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main(folder, ranks, kills):
    r = random.Random(0)
    never_stopped = Table(8, threads=1, **OPTIONS)
    never_stopped.save(folder / "saved")
    cut_short = 0
    for _ in range(kills):
        reports, writer = os.pipe()
        job = uuid.uuid4().hex
        processes = [start(folder, job, rank, ranks, writer) for rank in range(ranks)]
        os.close(writer)
        with open(reports) as file:
            file.readline()
            started = time.monotonic()
            first_finished = file.readline()
            cycle = time.monotonic() - started
            for process in r.sample(processes, ranks):
                time.sleep(r.uniform(0, 2 * cycle))
                os.kill(process, signal.SIGKILL)
            finished = max(map(int, [first_finished, *file]))
        assert all(os.waitpid(process, 0)[1] == signal.SIGKILL for process in processes)

        table = Table.load(folder / "saved")
        assert table.steps in (finished, finished + 1)
        while never_stopped.steps < table.steps:
            train(never_stopped)
        assert all(map(np.array_equal, table.export(), never_stopped.export()))
        cut_short += len(os.listdir(folder / "saved")) != 1 + (1 + ranks) * (table.steps % 4 + 1)
    print(never_stopped.steps, cut_short)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
