"""How often a held-out event is among a user's best items."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from plait.comm import Communicator
from plait.rec._events import Events, Integers, owners_of
from plait.rec._model import NextItemModel
from plait.rec._ranking import Ranker, nothing_excluded, states_at_once
from plait.rec._split import HeldOut

TOP = 10


class Quality(NamedTuple):
    """Both are NaN if no event was held out."""

    hit_rate: float
    ndcg: float


class Exam:
    def __init__(self, events: Events, held_out: HeldOut, repeats: bool, comm: Communicator) -> None:
        self._events, self._repeats, self._comm = events, repeats, comm
        self._starts, self._ends = events.offsets[held_out.users], held_out.places
        self._own = slice(comm.rank, None, comm.size)

    def __len__(self) -> int:
        return len(self._ends)

    def of_model(self, model: NextItemModel) -> Quality:
        return self._grade(
            Ranker.of_model(model.eval()), lambda starts, ends: model.last_states(self._events, starts, ends)
        )

    def of_popularity(self, training_places: Integers) -> Quality:
        events = self._events
        targets = training_places[events.is_target[training_places]]
        counts = numpy.bincount(events.items[targets], minlength=len(events.item_ids))
        ranker = Ranker.of_vectors(torch.from_numpy(1 + counts).float()[:, None])
        return self._grade(ranker, lambda _, ends: torch.ones(len(ends[self._own]), 1))

    def repeated(self) -> int:
        """How many of the held-out items their users have had before."""
        seen, offsets = self._events.seen(self._starts, self._ends)
        owners = owners_of(offsets)
        return len(numpy.unique(owners[seen == self._events.items[self._ends][owners]]))

    def _grade(self, ranker: Ranker, own_states: Callable[[Integers, Integers], Tensor]) -> Quality:
        if not len(self):
            return Quality(math.nan, math.nan)
        hits, users = numpy.zeros(TOP), states_at_once(TOP)
        for first in range(0, len(self), users):
            starts, ends = self._starts[first : first + users], self._ends[first : first + users]
            states, own_ends = own_states(starts, ends), ends[self._own]
            excluded = (
                nothing_excluded(len(states)) if self._repeats else self._events.seen(starts[self._own], own_ends)
            )
            hits += (ranker.top(states, excluded, TOP).items == self._events.items[own_ends, None]).sum(0)
        self._comm.all_reduce(hits)
        return Quality(
            float(hits.sum()) / len(self), float((hits / numpy.log2(numpy.arange(TOP) + 2)).sum()) / len(self)
        )
