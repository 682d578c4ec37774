"""All that a run learns from: its files' events, an earlier model's, and the items' attributes."""

import hashlib
import json
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy

from plait.rec._catalogue import Attribute, Catalogue, catalogue_of
from plait.rec._columns import listed
from plait.rec._events import Events, Flags
from plait.rec._ids import warn_of_look_alikes
from plait.rec._merging import extended, merged
from plait.rec._split import Split, hold_out


@dataclass
class Log:
    events: Events
    catalogue: Catalogue | None = None
    # In a warm start: the events that the earlier model does not hold.
    is_new: Flags | None = None

    @cached_property
    def split(self) -> Split:
        return hold_out(self.events, self.is_new)

    def fingerprint(self) -> str:
        events, catalogue = self.events, self.catalogue
        names = [events.user_ids, events.item_ids, events.action_names, events.predicted]
        digest = hashlib.sha256(json.dumps([*names, catalogue and catalogue.attributes]).encode())
        parts = [events.offsets, events.items, events.seconds, events.actions, self.is_new]
        for part in parts + ([catalogue.offsets, catalogue.numbers] if catalogue else []):
            digest.update(b"" if part is None else part.data)
        return digest.hexdigest()


def unlearned_events(log: Log, earlier: Log) -> Flags:
    """What a finished model of the `earlier` log lacks: new events, and those of items whose attributes changed."""
    if log.is_new is None or log.events.predicted != earlier.events.predicted:
        return numpy.ones(len(log.events.items), bool)
    if log.catalogue is None:
        return log.is_new
    items = range(len(log.events.item_ids))
    has_changed = [
        log.catalogue.of(item) != (earlier.catalogue.of(item) if earlier.catalogue else set()) for item in items
    ]
    unlearned: Flags = log.is_new | numpy.array(has_changed)[log.events.items]
    return unlearned


def joined_log(
    events: Events, predict: list[str], earlier: Log | None = None, earlier_folder: Path | None = None
) -> Log:
    """With `earlier`'s events too, if there is one. Its items keep their numbers.

    Other items are numbered as training first meets them, and those that it does not meet after them. So held-out
    events have no effect on the numbers that training sees.
    """
    is_new, known_items = None, 0
    if earlier is not None:
        if earlier.events.actions is None and events.actions is not None:
            raise ValueError(f"{earlier_folder} was trained without actions, so a warm start cannot have --action")
        events, is_new = merged(earlier.events, events)
        predict, known_items = predict or earlier.events.predicted, len(earlier.events.item_ids)
        for kind, field in (("users", "user_ids"), ("items", "item_ids"), ("actions", "action_names")):
            old = getattr(earlier.events, field)
            added = sorted(set(getattr(events, field)).difference(old))
            warn_of_look_alikes(f"{earlier_folder} and the new events", kind, added, among=old)
    if unknown := [action for action in predict if action not in events.action_names]:
        raise ValueError(f"cannot predict {unknown[0]!r}: the events' actions are {listed(events.action_names)}")
    events = replace(events, predicted=sorted({*predict}))

    training_items = events.items[hold_out(events, is_new).training_places(events)]
    _, firsts = numpy.unique(
        numpy.concatenate([numpy.arange(known_items), training_items, events.items]), return_index=True
    )
    by_first_use = numpy.argsort(firsts)
    item_ids = [events.item_ids[number] for number in by_first_use]
    events = replace(events, item_ids=item_ids, items=numpy.argsort(by_first_use)[events.items])
    return Log(events, earlier.catalogue if earlier else None, is_new)


def with_attributes(log: Log, attributes: dict[str, list[Attribute]], path: Path | None) -> Log:
    """Listed items that have no events are numbered last."""
    if not attributes and log.catalogue is None:
        return log
    known = log.events.item_ids
    item_ids, numbers = extended(known, [*attributes])
    warn_of_look_alikes(f"{path} and the events", "items", item_ids[len(known) :], among=known)
    if attributes and numbers.min() >= len(known):
        doubt = f"{path} lists none of the events' items: it has {item_ids[len(known)]!r}, and they {known[0]!r}"
        if log.catalogue is None:
            raise ValueError(doubt)
        warnings.warn(doubt, stacklevel=2)
    catalogue = catalogue_of(item_ids, attributes, log.catalogue, str(path))
    return Log(replace(log.events, item_ids=item_ids), catalogue, log.is_new)
