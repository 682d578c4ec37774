"""Training steps and lookups, timed in turns. No side meets a batch twice."""

import ctypes
import mmap
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

import plait.nn
from bench.paths import ROOT
from bench.tables.workload import (
    BAGS,
    DIM,
    IDS,
    LR,
    OFFSETS,
    ROW_BYTES,
    Integers,
    Zipf,
    drop_from_page_cache,
    filled_table,
    ids_of,
)
from bench.worker import BenchError
from plait.tables import Storage, Table

BATCHES_A_TURN = 8
# Given a batch of row numbers, it prepares the work on it, untimed.
Side = Callable[[Integers], Callable[[], Any]]
Rates = dict[str, list[float]]


def race(sides: Mapping[str, Side], zipf: Zipf, repeats: int, batches: int = BATCHES_A_TURN) -> Rates:
    """Millions of ids a second, after one turn to warm up."""
    rates: Rates = defaultdict(list)
    for _ in range(1 + repeats):
        turn = [zipf.batch() for _ in range(batches)]
        for name, side in sides.items():
            works = [side(rows) for rows in turn]
            started = time.perf_counter()
            for work in works:
                work()
            rates[name].append(batches * IDS / (time.perf_counter() - started) / 1e6)
    return {name: samples[1:] for name, samples in rates.items()}


def training(module: Any, optimizer: torch.optim.Optimizer | None, sparse_ids: bool = False) -> Side:
    gradient = torch.randn(BAGS, DIM, generator=torch.Generator().manual_seed(0))
    offsets = torch.from_numpy(OFFSETS)

    def step(ids: Tensor) -> Tensor:
        pooled: Tensor = module(ids, offsets)
        pooled.backward(gradient)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        return pooled.detach()

    def prepare(rows: Integers) -> Callable[[], Tensor]:
        ids = torch.from_numpy(ids_of(rows) if sparse_ids else rows)
        return lambda: step(ids)

    return prepare


def plait_training(table: Table) -> Side:
    module = plait.nn.EmbeddingBag(table, include_last_offset=True)
    return training(module, plait.nn.TableOptimizer(module), sparse_ids=True)


def fbgemm(weights: Tensor) -> Any:
    batched = import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    specs = [(*weights.shape, batched.EmbeddingLocation.HOST, batched.ComputeDevice.CPU)]
    module = batched.SplitTableBatchedEmbeddingBagsCodegen(
        specs,
        optimizer=batched.OptimType.EXACT_ADAGRAD,
        learning_rate=LR,
        eps=1e-10,
        bounds_check_mode=batched.BoundsCheckMode.NONE,
    )
    module.split_embedding_weights()[0].copy_(weights)
    return module


def steps(rows: int, repeats: int) -> Rates:
    table, zipf = filled_table(rows), Zipf(rows)
    weights = torch.cat(
        [
            table.lookup(torch.from_numpy(part), train=False)
            for part in numpy.array_split(ids_of(numpy.arange(rows)), 64)
        ]
    )
    batched = fbgemm(weights)
    bag = torch.nn.EmbeddingBag.from_pretrained(
        weights, freeze=False, mode="sum", sparse=True, include_last_offset=True
    )
    torch.sparse.check_sparse_tensor_invariants.disable()
    sides = {
        "Plait": plait_training(table),
        "nn.EmbeddingBag": training(bag, torch.optim.Adagrad(bag.parameters(), lr=LR)),
        "FBGEMM": training(batched, None),
    }
    for _ in range(3):
        batch = zipf.batch()
        ours, *theirs = (side(batch)() for side in sides.values())
        if not all((ours - pooled).norm() <= 1e-4 * ours.norm() for pooled in theirs):
            raise BenchError("the peers and Plait disagree")
    return race(sides, zipf, repeats)


def lookups(rows: int, repeats: int) -> Rates:
    table, zipf = filled_table(rows), Zipf(rows)
    gather = ctypes.CDLL(str(ROOT / "build/dev/bench/libgather_limit.so")).gather
    memory = mmap.mmap(-1, rows * DIM * 4, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    matrix = numpy.frombuffer(memory, numpy.float32)
    matrix.fill(1)

    def looking_up(numbers: Integers) -> Callable[[], Any]:
        ids = torch.from_numpy(ids_of(numbers))
        return lambda: table.lookup(ids, offsets=OFFSETS)

    def gathering(numbers: Integers) -> Callable[[], Any]:
        return lambda: gather(matrix.ctypes, numbers.ctypes, ctypes.c_int64(IDS), torch.get_num_threads())

    sides: dict[str, Side] = {
        "Plait": looking_up,
        "gather of random rows": lambda _: gathering(zipf.random.integers(0, rows, IDS)),
        "gather of the same rows": gathering,
    }
    return race(sides, zipf, 3 * repeats)


def tiers(rows: int, repeats: int, folder: Path) -> Rates:
    zipf = Zipf(rows)
    whole = filled_table(rows)
    tenth = filled_table(rows, storage=Storage(memory=rows * ROW_BYTES // 10, disk=folder))
    sides = {"all in memory": plait_training(whole), "a tenth, warm": plait_training(tenth)}
    # Until the file has stopped growing, compaction would cost nothing.
    size = 0
    while size < (size := tenth.stats().disk_bytes):
        race(sides, zipf, 0, batches=32)
    rates = race(sides, zipf, repeats)

    def cold(numbers: Integers) -> Callable[[], Any]:
        drop_from_page_cache(folder)
        return sides["a tenth, warm"](numbers)

    rates |= race({"all in memory, again": sides["all in memory"], "a tenth, cold": cold}, zipf, repeats, batches=1)
    some = ids_of(zipf.batch())
    if not numpy.array_equal(whole.lookup(some, train=False), tenth.lookup(some, train=False)):
        raise BenchError("the budget changed the rows")
    return rates
