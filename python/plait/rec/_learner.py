"""Training steps."""

from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from plait import nn
from plait.rec._batches import Batch, batch_of, cut_by_tokens, training_windows
from plait.rec._events import Flags, Integers, offsets_of, ranges
from plait.rec._log import Log
from plait.rec._loss import sampled_loss
from plait.rec._model import BETAS, NextItemModel
from plait.rec._placement import Placement
from plait.rec._settings import Settings

# While a model takes in new events it goes over old ones too, or it would forget them. An epoch has so many old windows
# for each that has a new event, and this share of old events count in the loss.
REPLAYED_WINDOWS = 2
REPLAYED_EVENTS = 0.5


class Draw(NamedTuple):
    """One rank's part of a step."""

    batch: Batch
    counted: Tensor | slice  # The batch's events whose targets count in the loss.
    targets: Tensor
    negatives: Tensor
    all_targets: int  # Of all ranks.


class Learner:
    """Learns each user's events before `ends`; or if some are `unlearned`, those, beside a sample of the others.

    Every random draw depends on the seed and the step alone, so there is no other random state to keep.
    """

    def __init__(
        self,
        log: Log,
        ends: Integers,
        unlearned: Flags | None,
        settings: Settings,
        placement: Placement,
    ) -> None:
        events = log.events
        self._events, self._unlearned, self._settings = events, unlearned, settings
        self._placement, self._comm = placement, placement.comm
        self._starts, self._ends = training_windows(events, ends, settings.max_length)
        self._items = numpy.flatnonzero(numpy.bincount(events.items[ranges(events.offsets[:-1], ends)[0]]))
        self._has_news = numpy.ones(len(self._starts), bool)
        if unlearned is not None:
            before = offsets_of(unlearned.astype(numpy.int64))
            self._has_news = before[events.next_targets(self._ends - 1) + 1] > before[self._starts]
        placement.seed(settings.seed)
        self.model = NextItemModel(settings, log, "learning", *placement)
        self.optimizer = torch.optim.Adam(self.model.parameters(), settings.lr, betas=BETAS, fused=True)
        self._table_optimizer = nn.TableOptimizer(self.model)
        # Being drawn as a negative is no sighting of an item.
        self._uncounted_items = nn.Embedding(self.model.table).eval()

    def set_lr(self, lr: float) -> None:
        for group in (*self.optimizer.param_groups, *self._table_optimizer.param_groups):
            group["lr"] = lr

    def plan(self, epoch: int) -> list[Integers]:
        """The windows of each batch."""
        random = numpy.random.default_rng([self._settings.seed, epoch])
        windows, others = numpy.flatnonzero(self._has_news), numpy.flatnonzero(~self._has_news)
        if len(others):
            replayed = random.permutation(others)[: REPLAYED_WINDOWS * len(windows)]
            windows = numpy.concatenate([windows, replayed])
        order = random.permutation(windows)
        return [order[run] for run in cut_by_tokens((self._ends - self._starts)[order], self._settings.batch_size)]

    def draw(self, windows: Integers, epoch: int, step: int) -> Draw:
        """It also seeds dropout."""
        events, random = self._events, numpy.random.default_rng([self._settings.seed, epoch, 1 + step])
        negatives = random.choice(len(self._items), min(self._settings.negatives, len(self._items)), replace=False)
        self._placement.seed(int(random.integers(2**62)) + self._comm.rank)
        own = slice(self._comm.rank, None, self._comm.size)
        batch = batch_of(events, self._starts[windows[own]], self._ends[windows[own]])
        targets = torch.from_numpy(events.items[events.next_targets(batch.places)])
        places, offsets = ranges(self._starts[windows], self._ends[windows])
        counted: Tensor | slice = slice(None)
        counts = numpy.ones(len(places), bool)
        if self._unlearned is not None:
            counts = self._unlearned[events.next_targets(places)] | (random.random(len(places)) < REPLAYED_EVENTS)
            counted = torch.from_numpy(counts[ranges(offsets[:-1][own], offsets[1:][own])[0]])
        return Draw(
            batch, counted, targets[counted], torch.from_numpy(self._items[numpy.sort(negatives)]), int(counts.sum())
        )

    def step(self, windows: Integers, epoch: int, step: int) -> float:
        """The batch's mean loss."""
        batch, counted, targets, negatives, all_targets = self.draw(windows, epoch, step)
        model = self.model.train()
        targets, negatives = targets.to(model.device), negatives.to(model.device)
        states = model(batch)[counted]
        rows = torch.cat([model.items(targets), self._uncounted_items(negatives)])
        vectors = model.with_attributes(torch.cat([targets, negatives]), rows)
        loss = sampled_loss(states, vectors, targets, negatives, self._settings.temperature)
        loss = loss * (self._comm.size / max(all_targets, 1))
        loss.backward()
        loss = loss.detach()
        if self._comm.size > 1:
            self._average([loss, *(weight.grad for weight in model.parameters() if weight.grad is not None)])
        for optimizer in (self._table_optimizer, self.optimizer):
            optimizer.step()
            optimizer.zero_grad()
        return float(loss)

    def _average(self, tensors: list[Tensor]) -> None:
        joined = torch.cat([tensor.flatten() for tensor in tensors])
        self._comm.all_reduce(joined, op="avg")
        for tensor, mean in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view_as(tensor))
