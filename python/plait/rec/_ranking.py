"""The best unseen items, and how often a held-out event is among them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from plait.comm import Communicator
from plait.rec._batches import batch_of, cut_by_tokens, skipped_events
from plait.rec._events import Events, Integers, ranges
from plait.rec._model import NextItemModel

TOP = 10
USERS_AT_ONCE = 256

Directions = Callable[[Tensor], Tensor]


class Quality(NamedTuple):
    hit_rate: float
    ndcg: float


def top_unseen(
    states: Tensor,
    seen: Integers,
    seen_offsets: Integers,
    directions: Directions,
    item_count: int,
    *,
    top: int,
    piece: int,
) -> tuple[Tensor, Tensor]:
    """Scores and items `[states, top]`, best first, from `piece` items at a time.

    Items with no row are left out too. A place with no item has -1.
    """
    best_scores = torch.full((len(states), top), -torch.inf)
    best_items = torch.full((len(states), top), -1)
    seers = numpy.repeat(numpy.arange(len(states)), numpy.diff(seen_offsets))
    for first in range(0, item_count, piece):
        rows = directions(torch.arange(first, min(first + piece, item_count)))
        [unlearned] = torch.nonzero(~rows.any(1), as_tuple=True)
        for begin in range(0, len(states), USERS_AT_ONCE):
            users = slice(begin, min(begin + USERS_AT_ONCE, len(states)))
            scores = states[users] @ rows.T
            scores[:, unlearned] = -torch.inf
            own = slice(seen_offsets[users.start], seen_offsets[users.stop])
            here = (first <= seen[own]) & (seen[own] < first + piece)
            scores.numpy()[seers[own][here] - begin, seen[own][here] - first] = -numpy.inf
            scores, places = scores.topk(min(top, len(rows)))
            # A stable sort, so that of equal scores the earlier piece's stay.
            scores, order = torch.cat([best_scores[users], scores], 1).sort(descending=True, stable=True)
            best_items[users] = torch.cat([best_items[users], places + first], 1).gather(1, order[:, :top])
            best_scores[users] = scores[:, :top]
    return best_scores, best_items


class Exam:
    """One held-out event for each of some users: their last, or with `back=2`, the one before."""

    def __init__(self, events: Events, users: Integers, back: int, comm: Communicator, piece: int) -> None:
        self._events, self._comm, self._piece = events, comm, piece
        self._all_starts, self._all_ends = events.offsets[users], events.offsets[users + 1] - back
        self._own = slice(comm.rank, None, comm.size)

    def of_model(self, model: NextItemModel, max_length: int, tokens: int) -> Quality:
        starts = self._all_starts + skipped_events(self._all_ends - self._all_starts, max_length)
        states = torch.zeros(len(starts), model.table.dim)
        model.eval()
        with torch.no_grad():
            for run in cut_by_tokens(self._all_ends - starts, tokens):
                own = numpy.arange(
                    run.start + (self._comm.rank - run.start) % self._comm.size, run.stop, self._comm.size
                )
                batch = batch_of(self._events, starts[own], self._all_ends[own])
                states[torch.from_numpy(own)] = model(batch)[batch.offsets[1:] - 1]
        return self._grade(states[self._own], model.directions)

    def of_popularity(self) -> Quality:
        counts = numpy.bincount(self._events.training_items(), minlength=len(self._events.item_ids))
        # Distinct scores, so that ties fall the same way everywhere.
        standing = torch.from_numpy(-1 - numpy.argsort(numpy.argsort(-counts, kind="stable"))).float()
        return self._grade(torch.ones(len(self._all_ends[self._own]), 1), lambda items: standing[items, None])

    def _grade(self, states: Tensor, directions: Directions) -> Quality:
        events, ends = self._events, self._all_ends[self._own]
        places, offsets = ranges(self._all_starts[self._own], ends)
        _, items = top_unseen(
            states, events.items[places], offsets, directions, len(events.item_ids), top=TOP, piece=self._piece
        )
        hits = (items == torch.from_numpy(events.items[ends])[:, None]).sum(0).double()
        self._comm.all_reduce(hits)
        gains = hits / torch.arange(2, TOP + 2, dtype=torch.float64).log2()
        return Quality(hits.sum().item() / len(self._all_ends), gains.sum().item() / len(self._all_ends))
