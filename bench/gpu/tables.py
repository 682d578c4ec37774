"""A table's training step on a GPU, through autograd, beside `nn.EmbeddingBag` with sparse gradients."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from statistics import median

import numpy
import torch
from torch import Tensor

import plait.nn
from bench.gpu.timing import seconds_in_turns
from bench.markdown import figure, table, verdict
from bench.tables.workload import BAGS, DIM, EXPONENT, IDS, LR, OFFSETS, ROW_BYTES, ids_of
from bench.worker import BenchError
from plait.tables import Adagrad, Storage, Table

ROWS = 4_000_000
STEPS_A_TURN = 20
# Enough for the rows on the device to become those in use.
WARM_STEPS = 100

Step = Callable[[], Tensor]


def zipf_batches(count: int) -> Tensor:
    """The CPU benchmark's distribution of row numbers, drawn on the GPU."""
    chances = torch.arange(1, ROWS + 1, dtype=torch.float64, device="cuda") ** -EXPONENT
    random = torch.Generator("cuda").manual_seed(0)
    draws = torch.rand(count, IDS, dtype=torch.float64, device="cuda", generator=random) * chances.sum()
    return torch.searchsorted(chances.cumsum(0)[:-1], draws) * 2_654_435_761 % ROWS


def filled_table(device_memory: int | None = None) -> tuple[Table, Tensor]:
    """With its rows, in the order of their numbers."""
    filled = Table(DIM, optimizer=Adagrad(lr=LR), storage=Storage(device_memory=device_memory), device="cuda")
    ids = torch.from_numpy(ids_of(numpy.arange(ROWS))).cuda()
    return filled, torch.cat([filled.lookup(part) for part in ids.split(IDS)])


def training(
    module: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Sequence[Tensor],
    prefetch: Callable[[Tensor], None] = lambda ids: None,
) -> Step:
    """Each call takes the next batch, so none is met twice."""
    gradient = torch.randn(BAGS, DIM, generator=torch.Generator().manual_seed(0)).cuda()
    offsets = torch.from_numpy(OFFSETS).cuda()
    pairs: Iterator[tuple[Tensor, Tensor]] = pairwise(batches)

    def step() -> Tensor:
        ids, coming = next(pairs)
        pooled: Tensor = module(ids, offsets)
        prefetch(coming)
        pooled.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
        return pooled

    return step


def plait_training(trained: Table, rows: Tensor, *, prefetches: bool = False) -> Step:
    module = plait.nn.EmbeddingBag(trained, include_last_offset=True)
    batches = (rows * int(ids_of(numpy.ones(1, numpy.int64))[0])).unbind()
    return training(module, plait.nn.TableOptimizer(module), batches, *[trained.prefetch] * prefetches)


def pytorch_training(weights: Tensor, rows: Tensor) -> Step:
    bag = torch.nn.EmbeddingBag.from_pretrained(
        weights, freeze=False, mode="sum", sparse=True, include_last_offset=True
    )
    torch.sparse.check_sparse_tensor_invariants.disable()
    return training(bag, torch.optim.Adagrad(bag.parameters(), lr=LR), rows.unbind())


def check(theirs: Step, whole: Step, *budgeted: Step) -> None:
    for _ in range(WARM_STEPS):
        expected, pooled = theirs(), whole()
        if not (pooled - expected).norm() <= 1e-4 * expected.norm():
            raise BenchError("nn.EmbeddingBag and Plait disagree")
        if not all(torch.equal(step(), pooled) for step in budgeted):
            raise BenchError("the budget changed the rows")


def main(repeats: int) -> None:
    rows = zipf_batches(WARM_STEPS + (repeats + 1) * STEPS_A_TURN)
    whole, weights = filled_table()
    tenths = [filled_table(ROWS * ROW_BYTES // 10)[0] for _ in range(2)]
    sides = {
        "`nn.EmbeddingBag`, with `Adagrad`": pytorch_training(weights, rows),
        "Plait, all rows on the GPU": plait_training(whole, rows),
        "Plait, a tenth on it": plait_training(tenths[0], rows),
        "The same, with `prefetch`": plait_training(tenths[1], rows, prefetches=True),
    }
    check(*sides.values())
    turns = seconds_in_turns([*sides.values()], repeats, STEPS_A_TURN)
    rates = [[IDS / seconds / 1e6 for seconds in side] for side in turns]
    theirs, resident, *budgeted = map(median, rates)
    verdicts = ["", verdict(f"{resident / theirs:.1f}x `nn.EmbeddingBag`, of 2x", resident >= 2 * theirs)]
    verdicts += [verdict(f"{rate / resident:.0%} of that rate, of a third", rate >= resident / 3) for rate in budgeted]
    lines = zip(sides, map(figure, rates), verdicts, strict=True)
    print(table(["A table's step", "M ids a second", "Target"], map(list, lines)))
