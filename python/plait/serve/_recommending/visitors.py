"""The events that visitors have had since training, and their cached histories."""

from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

from plait.rec import History, Recommender

MAX_HELD_EVENTS = 1_000_000
MAX_EVENTS_OF_A_VISITOR = 2000
# The server's clock and the shop's log may give one event slightly different times.
_SAME_EVENT_SECONDS = 60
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
        self._events[user] = kept = (held + events)[-MAX_EVENTS_OF_A_VISITOR:]
        self.held_events += len(kept) - len(held)
        if cut := len(held) + len(events) - len(kept):
            self.forgotten_events += cut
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
    if now == before or not now:
        return events
    end = now[-1][1]
    latest = [item for item, time in now if time > end - _SAME_EVENT_SECONDS]
    kept = []
    for event in events:
        with suppress(ValueError):
            if event.seconds <= end + _SAME_EVENT_SECONDS:
                latest.remove(event.item)
                continue
        if event.seconds > end:
            kept.append(event)
    return kept
