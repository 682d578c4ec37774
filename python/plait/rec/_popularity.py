"""What is popular now."""

import numpy

from plait.rec._events import Events, Integers
from plait.rec._ranking import Floats, Ranking

_WEEK = 7 * 24 * 3600


class Popularity:
    """An item's score is its share of the targets, where a target's weight halves with each `half_life` of its age.

    That is the time that the latest twentieth of them span, or a week if that is shorter.
    """

    def __init__(self, events: Events) -> None:
        items, seconds = events.items[events.is_target], events.seconds[events.is_target]
        # A few events with a wrong date, far in the future, must not make all others old.
        recently, now = numpy.quantile(seconds, [0.95, 0.995], method="lower")
        # A log may have only dates, and then the latest events all have the same one.
        before = seconds[seconds < now].max(initial=now - _WEEK)
        half_life = min(now - min(recently, before), _WEEK)
        weights = numpy.bincount(items, numpy.exp2(numpy.minimum(seconds - now, 0) / half_life))
        counts = numpy.bincount(items)
        self._items = numpy.lexsort((-counts, -weights))[: numpy.count_nonzero(counts)]
        self._shares = (weights / weights.sum())[self._items].astype(numpy.float32)

    def top(self, top: int, excluded: Integers, biases: Floats | None) -> Ranking:
        places = numpy.arange(min(top + len(excluded), len(self._items)))
        if biases is not None:
            places = numpy.flatnonzero(biases[self._items] == 0)[: len(places)]
        places = places[~numpy.isin(self._items[places], excluded)][:top]
        return Ranking(self._shares[None, places], self._items[None, places])
