"""From the rows of event files to each user's events."""

import warnings
from array import array
from bisect import bisect_right

import numpy

from plait.rec._columns import listed
from plait.rec._events import MAX_ACTIONS, Events, Integers, offsets_of
from plait.rec._ids import warn_of_look_alikes
from plait.rec._rows import EventFile
from plait.rec._times import SECOND, day_comes_first, is_shortened, parse_times

_DECADE = 3652 * 24 * 3600


def name_of(*files: EventFile) -> str:
    others = len(files) - 1
    return f"{files[0].path}" + (f" (with {others:,} other file{'s' * (others > 1)})" if others else "")


def _warn_of_ties(name: str, example: str, owners: Integers, seconds: Integers) -> None:
    if ties := numpy.count_nonzero((numpy.diff(owners) == 0) & (numpy.diff(seconds) == 0)):
        warnings.warn(
            f"{name}: times such as {example} seem to have lost digits, so {ties:,} events tie with the one "
            "before and keep the file's order; export times in full",
            stacklevel=2,
        )


def _warn_of_damage(earlier: Events, actions: list[str], first_time: int, its_line: str, name: str) -> None:
    """A line that was cut short while the log was being written would stay in every later model."""
    if first_time < earlier.seconds.min() - _DECADE:
        warnings.warn(f"{its_line}: the time is over ten years before the earlier model's first event", stacklevel=2)
    if earlier.actions is not None and (added := [each for each in actions if each not in earlier.action_names]):
        warnings.warn(f"{name}: the earlier model has no action such as {listed(added)}", stacklevel=2)


def read_events(*files: EventFile, earlier: Events | None = None) -> Events:
    """The files count as one, so together they settle what one's times leave open. After `earlier` events,
    they may be empty."""
    user_numbers: dict[str, int] = {}
    item_numbers: dict[str, int] = {}
    time_numbers: dict[str, int] = {}
    action_numbers: dict[str, int] = {}
    users, items, times, first_lines = (array("q") for _ in range(4))
    actions = array("B")
    times_before_file = []
    for file in files:
        times_before_file.append(len(time_numbers))
        for line, user, item, time, action in file:
            users.append(user_numbers.setdefault(user, len(user_numbers)))
            items.append(item_numbers.setdefault(item, len(item_numbers)))
            times.append(time_numbers.setdefault(time, len(time_numbers)))
            if len(first_lines) < len(time_numbers):
                first_lines.append(line)
            if action:
                actions.append(action_numbers.setdefault(action, len(action_numbers)))
                if len(action_numbers) > MAX_ACTIONS:
                    raise ValueError(f"{file.where(line)}: {action[:60]!r} is past the limit of {MAX_ACTIONS} actions")

    def where(time: str) -> str:
        number = time_numbers[time]
        return files[bisect_right(times_before_file, number) - 1].where(first_lines[number])

    name, skipped_rows = name_of(*files), sum(file.skipped_rows for file in files)
    if not users and (skipped_rows or earlier is None):
        skipped = f": the user is missing in all {skipped_rows:,} rows" if skipped_rows else ""
        raise ValueError(f"{name} has no events{skipped}")
    for kind, ids in (("users", user_numbers), ("items", item_numbers), ("actions", action_numbers)):
        warn_of_look_alikes(name, kind, ids)
    day_first = day_comes_first(time_numbers, where, None if earlier is None else earlier.day_first)
    moments = parse_times(time_numbers, where, bool(day_first))
    seconds = numpy.array([moment // SECOND for moment in moments], numpy.int64)[numpy.asarray(times)]
    fractions = numpy.array([moment % SECOND for moment in moments], numpy.int64)[numpy.asarray(times)]
    if earlier is not None and moments:
        _warn_of_damage(
            earlier,
            [*action_numbers],
            min(moments) // SECOND,
            where([*time_numbers][moments.index(min(moments))]),
            name,
        )

    user_ids = sorted(user_numbers)
    owners = numpy.argsort([user_numbers[user] for user in user_ids])[numpy.asarray(users)]
    order = numpy.lexsort((fractions, seconds, owners))  # It is stable, so ties keep the files' order.
    if users and all(map(is_shortened, time_numbers)):
        _warn_of_ties(name, next(iter(time_numbers)), owners[order], seconds[order])
    return Events(
        user_ids,
        [*item_numbers],
        offsets_of(numpy.bincount(owners)),
        numpy.asarray(items)[order],
        seconds[order],
        numpy.asarray(actions)[order] if files[0].has_actions else None,
        [*action_numbers],
        columns=files[0].columns,
        day_first=day_first,
    )
