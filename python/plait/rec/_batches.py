"""Jagged batches of histories."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy
import torch
from torch import Tensor

from plait.rec._events import Events, Integers, ranges


@dataclass
class Batch:
    items: Tensor
    actions: Tensor | None
    seconds: Tensor
    positions: Tensor
    offsets: Tensor
    places: Integers  # Among all events.

    def to(self, device: torch.device) -> Self:
        """The offsets stay on the host, where attention plans its work."""
        moved = {name: getattr(self, name).to(device) for name in ("items", "seconds", "positions")}
        return replace(self, **moved, actions=None if self.actions is None else self.actions.to(device))


def batch_of(events: Events, starts: Integers, ends: Integers) -> Batch:
    places, offsets = ranges(starts, ends)
    positions = places - numpy.repeat(starts, ends - starts)
    items, seconds = torch.from_numpy(events.items[places]), torch.from_numpy(events.seconds[places])
    actions = None if events.actions is None else torch.from_numpy(events.actions[places]).long()
    return Batch(items, actions, seconds, torch.from_numpy(positions), torch.from_numpy(offsets), places)


def cut_by_tokens(lengths: Integers, tokens: int) -> Iterator[slice]:
    """Runs of sequences with about so many tokens."""
    numbers = (numpy.cumsum(lengths) - lengths) // tokens
    cuts = [*numpy.flatnonzero(numpy.diff(numbers, prepend=-1)), len(lengths)]
    return (slice(*pair) for pair in pairwise(cuts))


def training_windows(events: Events, user_ends: Integers, max_length: int) -> tuple[Integers, Integers]:
    """Starts and ends that cover each event with a later target before its user's end, counted back from the latest."""
    firsts, targets_before = events.offsets[:-1], numpy.searchsorted(events.targets, user_ends)
    lasts = numpy.maximum(firsts, numpy.where(targets_before > 0, events.targets[targets_before - 1], 0))
    counts = -((firsts - lasts) // max_length)
    back, _ = ranges(numpy.zeros_like(counts), counts)
    ends = numpy.repeat(lasts, counts) - back * max_length
    return numpy.maximum(ends - max_length, numpy.repeat(firsts, counts)), ends


def skipped_events(length: Integers | int, max_length: int) -> Integers:
    """How many of a history's first events the model leaves out.

    That grows in jumps, since each one makes the cached history useless.
    """
    jump = max_length // 4
    skipped: Integers = -(numpy.minimum(max_length - length, 0) // jump) * jump
    return skipped
