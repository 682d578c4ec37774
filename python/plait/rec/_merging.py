"""Adding a new log's events to those that an earlier model holds."""

import numpy

from plait.rec._events import MAX_ACTIONS, Events, Flags, Integers, offsets_of, owners_of


def extended(ids: list[str], more: list[str]) -> tuple[list[str], Integers]:
    """`ids` followed by the new ones among `more`, and the number that each of `more` then has."""
    numbers = {id: number for number, id in enumerate(ids)}
    theirs = numpy.array([numbers.setdefault(id, len(numbers)) for id in more], numpy.int64)
    return [*numbers], theirs


def _are_copies(keys: list[Integers], is_new: Flags) -> Flags:
    """Of new events with the same keys, as many are copies as there are old ones with those keys."""
    order = numpy.lexsort(keys)  # It is stable, and the old events come first.
    starts_a_run = numpy.concatenate([[True], numpy.any([numpy.diff(key[order]) != 0 for key in keys], 0)])
    starts, runs = numpy.flatnonzero(starts_a_run), numpy.cumsum(starts_a_run) - 1
    old_counts = numpy.bincount(runs[~is_new[order]], minlength=len(starts))
    copies = numpy.empty_like(is_new)
    copies[order] = numpy.arange(len(order)) - starts[runs] < 2 * old_counts[runs]
    return copies & is_new


def merged(old: Events, new: Events) -> tuple[Events, Flags]:
    """All events, and which are new. Old items and actions keep their numbers."""
    user_ids = sorted({*old.user_ids, *new.user_ids})
    owners = numpy.concatenate([extended(user_ids, each.user_ids)[1][owners_of(each.offsets)] for each in (old, new)])
    item_ids, item_numbers = extended(old.item_ids, new.item_ids)
    items = numpy.concatenate([old.items, item_numbers[new.items]])
    seconds = numpy.concatenate([old.seconds, new.seconds])
    action_names, action_numbers = extended(old.action_names, new.action_names)
    if len(action_names) > MAX_ACTIONS:
        raise ValueError(
            f"with the earlier model's there are {len(action_names)} actions, past the limit of {MAX_ACTIONS}"
        )
    actions = None
    if old.actions is not None and new.actions is not None:
        actions = numpy.concatenate([old.actions, action_numbers[new.actions]])

    is_new = numpy.arange(len(items)) >= len(old.items)
    keys = [items, seconds, owners] if actions is None else [actions, items, seconds, owners]
    kept = numpy.flatnonzero(~_are_copies(keys, is_new))
    order = kept[numpy.lexsort((seconds[kept], owners[kept]))]
    events = Events(
        user_ids,
        item_ids,
        offsets_of(numpy.bincount(owners[order])),
        items[order],
        seconds[order],
        None if actions is None else actions[order].astype(numpy.uint8),
        action_names,
        columns=new.columns,
        day_first=new.day_first,
    )
    return events, is_new[order]
