"""A small checkpoint that uses every part of the format. Each version of the format keeps one, never to be rewritten.

For a new version, run `python -m tables.stored version-N` in tests/python.
"""

import json
import sys
from pathlib import Path

import torch

import plait.nn
from comm.ranks import on_threads
from plait import tables as t

HOME = Path(__file__).with_name("formats")


def build(comm):
    options = {
        "a": {"optimizer": t.Adam(0.1), "admit_after": 2, "evict": t.ByTime(2, every=2), "default_row": [1, 2]},
        "b": {"optimizer": t.FTRL(0.5, l1=0.1), "evict": t.LFU(5, every=1), "initializer": t.Normal(), "padding_id": 0},
        "c": {"optimizer": t.RowwiseAdagrad(0.1), "initializer": t.Uniform(), "sharding": "replicated", "seed": 2**63},
    }
    model = torch.nn.ModuleDict(
        {name: plait.nn.Embedding(t.Table(2, name=name, comm=comm, **own)) for name, own in options.items()}
    )
    model.register_buffer("dense", torch.zeros(3, dtype=torch.bfloat16))
    return model, [module.table for module in model.values()]


def feed(tables, comm, step):
    ids = torch.tensor([0, -(2**63), step, step + 1, step + 1, 10 + step % 3, 100 * step])[comm.rank :: comm.size]
    for table in tables:
        table.lookup(ids, timestamps=step)
        table.accumulate(ids, torch.stack([ids % 5 + 1.0, ids % 3 - 4.0], 1))


def train(tables, comm, steps):
    for step in steps:
        feed(tables, comm, step)
        for table in tables:
            table.step()


def describe(tables):
    return [[part.tolist() for part in table.export()] for table in tables]


def finish(model, tables, comm, extra):
    found = {"extra": repr(extra), "dense": model.dense.tolist(), "as saved": describe(tables)}
    for table in tables[:2]:
        table.sweep()
    train(tables, comm, range(7, 10))
    return found | {"three steps later": describe(tables)}


def open_and_train(folder, comm):
    model, tables = build(comm)
    return finish(model, tables, comm, plait.nn.load(folder, model))


def make(folder, comm):
    """What it returns comes from a run that never stopped."""
    model, tables = build(comm)
    train(tables, comm, range(3))
    plait.nn.save(folder, model)
    train(tables, comm, range(3, 6))
    feed(tables, comm, 6)
    model.dense += torch.tensor([1, 2.5, -3])
    extra = {"position": (3, None), 7: [torch.arange(2), b"\xff", float("inf")]}
    plait.nn.save(folder, model, extra, incremental=True)
    return finish(model, tables, comm, extra)


if __name__ == "__main__":
    folder = HOME / sys.argv[1]
    folder.mkdir(parents=True)
    (folder / "expected.json").write_text(json.dumps(on_threads(2, lambda comm: make(folder, comm))[0]) + "\n")
