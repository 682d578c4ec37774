"""Training steps."""

import numpy
import torch
from torch import Tensor

from plait import nn
from plait.comm import Communicator
from plait.rec._batches import Batch, batch_of, cut_by_tokens, training_windows
from plait.rec._events import Events, Integers
from plait.rec._model import BETAS, NextItemModel, learning_table, sampled_loss
from plait.rec._settings import Settings
from plait.tables import Storage


class Learner:
    """Every random draw depends on the seed and the step alone, so there is no other random state to keep."""

    def __init__(self, events: Events, settings: Settings, storage: Storage | None, comm: Communicator) -> None:
        self._events, self._settings, self._comm = events, settings, comm
        self._starts, self._ends = training_windows(events, settings.max_length)
        self.item_count = int(events.training_items().max()) + 1
        torch.manual_seed(settings.seed)
        self.model = NextItemModel(settings, learning_table(settings, storage, comm))
        self.optimizer = torch.optim.Adam(self.model.parameters(), settings.lr, betas=BETAS, fused=True)
        self._table_optimizer = nn.TableOptimizer(self.model)
        # Being drawn as a negative is no sighting of an item.
        self._uncounted_items = nn.Embedding(self.model.table).eval()

    def plan(self, epoch: int) -> list[Integers]:
        """The windows of each batch."""
        order = numpy.random.default_rng([self._settings.seed, epoch]).permutation(len(self._starts))
        return [order[run] for run in cut_by_tokens((self._ends - self._starts)[order], self._settings.batch_size)]

    def draw(self, windows: Integers, epoch: int, step: int) -> tuple[Batch, Tensor, Tensor]:
        """This rank's part of a batch, its targets, and the negatives. It also seeds dropout."""
        random = numpy.random.default_rng([self._settings.seed, epoch, 1 + step])
        negatives = random.choice(self.item_count, min(self._settings.negatives, self.item_count), replace=False)
        torch.default_generator.manual_seed(int(random.integers(2**62)) + self._comm.rank)
        own = windows[self._comm.rank :: self._comm.size]
        batch = batch_of(self._events, self._starts[own], self._ends[own])
        return batch, torch.from_numpy(self._events.items[batch.places + 1]), torch.from_numpy(numpy.sort(negatives))

    def step(self, windows: Integers, epoch: int, step: int) -> float:
        """The batch's mean loss."""
        batch, targets, negatives = self.draw(windows, epoch, step)
        self.model.train()
        states = self.model(batch)
        rows = torch.cat([self.model.items(targets), self._uncounted_items(negatives)])
        tokens = (self._ends[windows] - self._starts[windows]).sum()
        loss = sampled_loss(states, rows, targets, negatives, self._settings.temperature) * (self._comm.size / tokens)
        loss.backward()
        loss = loss.detach()
        if self._comm.size > 1:
            self._average([loss, *(weight.grad for weight in self.model.parameters() if weight.grad is not None)])
        for optimizer in (self._table_optimizer, self.optimizer):
            optimizer.step()
            optimizer.zero_grad()
        return float(loss)

    def _average(self, tensors: list[Tensor]) -> None:
        joined = torch.cat([tensor.flatten() for tensor in tensors])
        self._comm.all_reduce(joined, op="avg")
        for tensor, mean in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view_as(tensor))
