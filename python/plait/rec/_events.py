"""Each user's events in order of time."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy
from numpy.typing import NDArray

from plait.rec._columns import Columns

Integers = NDArray[numpy.int64]
Flags = NDArray[numpy.bool_]

MAX_ACTIONS = 64


def offsets_of(counts: Integers) -> Integers:
    return numpy.concatenate([[0], numpy.cumsum(counts)])


def ranges(starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
    """All the numbers of some ranges, one range after another, and the offsets of the ranges among them."""
    offsets = offsets_of(ends - starts)
    return numpy.arange(offsets[-1]) + numpy.repeat(starts - offsets[:-1], ends - starts), offsets


def owners_of(offsets: Integers) -> Integers:
    """The range that each place is in."""
    return numpy.repeat(numpy.arange(len(offsets) - 1), numpy.diff(offsets))


@dataclass
class Events:
    """User u's events are those at the places from offsets[u] to offsets[u + 1]. Users are in the order of their ids.

    A target is an event that the model predicts: one whose action is `predicted`, or any if that is empty.
    """

    user_ids: list[str]
    item_ids: list[str]
    offsets: Integers
    items: Integers
    seconds: Integers
    actions: NDArray[numpy.uint8] | None = None
    action_names: list[str] = field(default_factory=list)
    predicted: list[str] = field(default_factory=list)
    # How the files were read, which a warm start follows.
    columns: Columns = field(default_factory=Columns)
    day_first: bool | None = None

    def is_predicted(self, action: int) -> bool:
        return not self.predicted or self.action_names[action] in self.predicted

    @cached_property
    def is_target(self) -> Flags:
        if self.actions is None:
            return numpy.ones(len(self.items), bool)
        flags: Flags = numpy.array([*map(self.is_predicted, range(len(self.action_names)))])[self.actions]
        return flags

    @cached_property
    def targets(self) -> Integers:
        return numpy.flatnonzero(self.is_target)

    def next_targets(self, places: Integers) -> Integers:
        return self.targets[numpy.searchsorted(self.targets, places, "right")] if self.predicted else places + 1

    def seen(self, starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
        """The items of each range's targets, ascending, and the offsets of the ranges among them."""
        places, offsets = ranges(starts, ends)
        kept = self.is_target[places]
        owners = owners_of(offsets)[kept]
        items = numpy.sort(owners * len(self.item_ids) + self.items[places[kept]]) % len(self.item_ids)
        return items, offsets_of(numpy.bincount(owners, minlength=len(starts)))

    def usual_gap(self) -> int:
        """The median seconds between a user's events."""
        return int(numpy.median(numpy.delete(numpy.diff(self.seconds), self.offsets[1:-1] - 1)))
