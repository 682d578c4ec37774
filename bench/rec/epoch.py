"""An epoch of the default model, beside the same model, batches and loss in plain PyTorch."""

import copy
import math
from collections.abc import Iterator

import numpy
import torch
from torch import Tensor
from torch.nn import functional

import plait
from bench.ops.work import Work
from bench.rec import padded
from plait.rec import Settings
from plait.rec._batches import Batch
from plait.rec._events import Events, Integers
from plait.rec._learner import Learner
from plait.rec._log import Log
from plait.rec._loss import sampled_loss
from plait.rec._model import BETAS
from plait.rec._placement import Placement

EVENTS, ITEMS = 40_000, 12_000


def generated_events(median_length: int) -> Events:
    """Lengths are log-normal, and at least 5."""
    random = numpy.random.default_rng(0)
    offsets = numpy.cumsum([0, *(5 + (median_length - 5) * random.lognormal(0, 1.1, EVENTS)).astype(numpy.int64)])
    offsets = offsets[offsets <= EVENTS]
    items = (ITEMS * random.random(offsets[-1]) ** 2).astype(numpy.int64)
    return Events([], [], offsets, items, random.integers(10**5, size=len(items)).cumsum())


class Plain:
    def __init__(self, learner: Learner, settings: Settings) -> None:
        self.learner, self.settings = learner, settings
        self.layers, self.positions = copy.deepcopy((learner.model.layers, learner.model.positions))
        self.items = torch.nn.Parameter(learner.model.table.lookup(torch.arange(ITEMS)))
        weights = [self.items, *self.layers.parameters(), *self.positions.parameters()]
        self.optimizer = torch.optim.Adam(weights, settings.lr, betas=BETAS, fused=True)

    def states(self, batch: Batch) -> Tensor:
        lengths = batch.offsets.diff()
        live = torch.arange(int(lengths.max())) < lengths[:, None]
        items, times = (
            torch.zeros(live.shape, dtype=torch.long).masked_scatter_(live, x) for x in (batch.items, batch.seconds)
        )
        x = (
            functional.embedding(items, self.items) * math.sqrt(self.settings.dim)
            + self.positions.weight[: live.shape[1]]
        )
        x, buckets = functional.dropout(x, self.settings.dropout, self.layers.training), padded.time_buckets(times)
        for layer in self.layers:
            x = padded.run_layer(layer, x, buckets)
        return functional.normalize(x[live])

    def step(self, windows: Integers, epoch: int, step: int) -> None:
        batch, _, targets, negatives, _ = self.learner.draw(windows, epoch, step)
        rows = functional.embedding(torch.cat([targets, negatives]), self.items)
        self.layers.train()
        (
            sampled_loss(self.states(batch), rows, targets, negatives, self.settings.temperature) / len(targets)
        ).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def work(median_length: int) -> Work:
    settings = Settings()
    log = Log(generated_events(median_length))
    learner = Learner(
        log, log.split.training_ends, None, settings, Placement(None, plait.comm.init(), torch.device("cpu"))
    )
    plain, plan = Plain(learner, settings), learner.plan(1)
    batch = learner.draw(plan[0], 1, 0)[0]
    plain.layers.eval()
    ours, theirs = learner.model.eval()(batch), plain.states(batch)
    return Work(
        f"An epoch of {EVENTS:,} events, in histories of median length {median_length}",
        lambda: [learner.step(windows, 1, step) for step, windows in enumerate(plan)],
        {"eager": lambda: [*map(plain.step, plan, [1] * len(plan), range(len(plan)))]},
        ratio=2,
        check=(lambda: ours, lambda: theirs),
    )


def epoch() -> Iterator[Work]:
    yield work(median_length=7)
    yield work(median_length=65)
