"""Which events are held out from training, to validate and to test on."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy

from plait.rec._events import Events, Flags, Integers, ranges


class HeldOut(NamedTuple):
    """One event for each of some users."""

    users: Integers
    places: Integers

    def sample(self, most: int) -> Self:
        chosen = numpy.sort(numpy.random.default_rng(0).permutation(len(self.users))[:most])
        return type(self)(self.users[chosen], self.places[chosen])


@dataclass
class Split:
    training_ends: Integers  # For each user.
    validation: HeldOut
    test: HeldOut

    def training_places(self, events: Events) -> Integers:
        return ranges(events.offsets[:-1], self.training_ends)[0]


def hold_out(events: Events, is_new: Flags | None) -> Split:
    """A user's last target is for the test and the one before for validation, if some event comes before both.

    In a warm start, an event is held out only if it is new, and so are all that follow it.
    """
    starts, ends = events.offsets[:-1], events.offsets[1:]
    target_offsets = numpy.searchsorted(events.targets, events.offsets)
    users = numpy.flatnonzero(numpy.diff(target_offsets) >= 2)
    users = users[events.targets[target_offsets[users + 1] - 2] > starts[users]]
    first_new = starts
    if is_new is not None:
        first_new = numpy.maximum.reduceat(numpy.where(is_new, 0, numpy.arange(len(is_new)) + 1), starts)
    training_ends, held_out = ends.copy(), []
    for back in (1, 2):
        places = events.targets[target_offsets[users + 1] - back]
        is_unseen = places >= first_new[users]
        held_out.append(HeldOut(users[is_unseen], places[is_unseen]))
        training_ends[users[is_unseen]] = places[is_unseen]
    return Split(training_ends, validation=held_out[1], test=held_out[0])
