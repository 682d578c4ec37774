"""The events that visitors have had since training, and their cached histories."""

from collections import Counter, OrderedDict
from typing import NamedTuple

from plait.rec import History, Recommender

MAX_HELD_EVENTS = 1_000_000
MAX_EVENTS_OF_A_VISITOR = 2000
_HOUR = 3600
# What Python takes for a history beside its pages, and for each of its events.
_HISTORY_BYTES, _EVENT_BYTES = 2000, 100


class LiveEvent(NamedTuple):
    item: str
    action: str | None
    seconds: int


class Visitors:
    """For one thread at a time. A history that leaves the cache is made again from its events when needed."""

    def __init__(self, recommender: Recommender, cache_bytes: int) -> None:
        self.recommender, self._budget = recommender, cache_bytes
        # Both have the visitor who came longest ago first.
        self._events: OrderedDict[str, list[LiveEvent]] = OrderedDict()
        self._cache: OrderedDict[str, tuple[History, int]] = OrderedDict()
        self.held_events = self.forgotten_events = self.cached_bytes = 0

    def add(self, user: str, events: list[LiveEvent]) -> None:
        if not events:
            return
        held = self._events.pop(user, [])
        self._events[user] = kept = sorted(held + events, key=lambda event: event.seconds)[-MAX_EVENTS_OF_A_VISITOR:]
        self.held_events += len(kept) - len(held)
        self.forgotten_events += len(held) + len(events) - len(kept)
        if kept != held + events:
            self._uncache(user)
        elif user in self._cache:
            history = self._uncache(user)
            assert history is not None
            for event in events:
                history.add(event.item, time=event.seconds, action=event.action)
            self.keep(user, history)
        while self.held_events > MAX_HELD_EVENTS:
            oldest, theirs = self._events.popitem(last=False)
            self.held_events -= len(theirs)
            self.forgotten_events += len(theirs)
            self._uncache(oldest)

    def take(self, user: str) -> History:
        """Out of the cache, until `keep` puts it back with its new size."""
        if (history := self._uncache(user)) is not None:
            return history
        history = self.recommender.history(user=user, skip_unknown=True)
        for event in self._events.get(user, ()):
            # A later model may have other actions.
            action = event.action if event.action in self.recommender._events.action_names else None
            history.add(event.item, time=event.seconds, action=action)
        return history

    def keep(self, user: str, history: History) -> None:
        size = history._pages.nbytes + _HISTORY_BYTES + _EVENT_BYTES * len(history)
        self._cache[user] = history, size
        self.cached_bytes += size
        while self.cached_bytes > self._budget:
            self._uncache(next(iter(self._cache)))

    def _uncache(self, user: str) -> History | None:
        history, size = self._cache.pop(user, (None, 0))
        self.cached_bytes -= size
        return history

    def switch_to(self, recommender: Recommender) -> None:
        """Lets go of the events that the new model's log has caught up with."""
        earlier, self.recommender = self.recommender, recommender
        self._cache.clear()
        self.cached_bytes = 0
        for user, events in [*self._events.items()]:
            self._events[user] = kept = _not_yet_logged(events, _logged(earlier, user), _logged(recommender, user))
            self.held_events -= len(events) - len(kept)
            if not kept:
                del self._events[user]


def _logged(recommender: Recommender, user: str) -> list[tuple[str, int]]:
    """Items and their times."""
    events, number = recommender._events, recommender._users.find(user)
    if number is None:
        return []
    own = slice(*events.offsets[number : number + 2])
    return [
        (events.item_ids[item], time)
        for item, time in zip(events.items[own].tolist(), events.seconds[own].tolist(), strict=True)
    ]


def _not_yet_logged(
    events: list[LiveEvent], before: list[tuple[str, int]], now: list[tuple[str, int]]
) -> list[LiveEvent]:
    added, kept = Counter(now) - Counter(before), []
    if not added:
        return events
    for event in events:
        if match := next((logged for logged in +added if _could_be_the_same(event, *logged)), None):
            added[match] -= 1
        elif event.seconds > now[-1][1]:
            kept.append(event)
    return kept


def _could_be_the_same(event: LiveEvent, item: str, seconds: int) -> bool:
    """The server's clock and the shop's log may differ a little, and a log may have only the date, in any zone."""
    earliest, latest = (-14 * _HOUR, 36 * _HOUR) if seconds % (24 * _HOUR) == 0 else (-60, 60)
    return event.item == item and earliest <= event.seconds - seconds <= latest
