"""Suggestions from a trained folder."""

import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy
import torch

from plait.rec import _folder
from plait.rec._columns import listed
from plait.rec._events import Flags
from plait.rec._history import History
from plait.rec._ids import Id, Ids, each_id
from plait.rec._popularity import Popularity
from plait.rec._ranking import Floats, Ranker, Ranking, nothing_excluded, states_at_once
from plait.rec._suggestion import Suggestion, suggestions_of
from plait.tables import Storage
from plait.tables._options import integer
from plait.tables._table import Folder


class Recommender:
    """The model of a folder that `train` wrote, or the best so far of one that it is writing. Ids are the events'.

    Wherever it ranks items, `allow` lists the only ones that may come, and `deny` those that may not.
    """

    def __init__(self, folder: Folder, *, storage: Storage | None = None) -> None:
        self._model, contents = _folder.read_best(Path(folder), storage, None)
        self.settings, self._events = contents.settings, contents.log.events
        self._users, self._items = Ids("user", self._events.user_ids), Ids("item", self._events.item_ids)
        self._usual_gap = self._events.usual_gap()
        self._usual_action = 0 if self._events.actions is None else int(numpy.bincount(self._events.actions).argmax())

    def history(self, *, user: Id | None = None, items: Iterable[Id] = (), skip_unknown: bool = False) -> History:
        """All of a known user's events, or none, followed by `items`.

        With `skip_unknown`, an unknown user has no events, unknown items go to `unknown_items`, and a history with no
        item that the model has learned suggests what is popular.
        """
        history, events = History(self), self._events
        history._skips_unknown = skip_unknown
        place = None if user is None else self._users.find(user) if skip_unknown else self._users.number_of(user)
        if place is not None:
            own = slice(*events.offsets[place : place + 2])
            history._items, history._seconds = events.items[own].tolist(), events.seconds[own].tolist()
            history._actions = [0] * len(history) if events.actions is None else events.actions[own].tolist()
        for item in each_id("item", items):
            history.add(item)
        return history

    def suggest(
        self,
        *,
        user: Id | None = None,
        items: Iterable[Id] = (),
        top: int = 10,
        allow: Iterable[Id] | None = None,
        deny: Iterable[Id] = (),
        repeats: bool | None = None,
        skip_unknown: bool = False,
    ) -> list[Suggestion]:
        """The best items for that history. It warns of any items that it skips."""
        history = self.history(user=user, items=items, skip_unknown=skip_unknown)
        _warn_of_unknown(history.unknown_items, "the history")
        return history.suggest(top=top, allow=allow, deny=deny, repeats=repeats)

    def suggest_all(
        self, *, top: int = 10, allow: Iterable[Id] | None = None, deny: Iterable[Id] = (), repeats: bool | None = None
    ) -> Iterator[tuple[str, list[Suggestion]]]:
        """Each user with their best items, in the order of their ids."""
        rankings = self._rank_all(self._checked_top(top), self._biases(allow, deny), self._allows_repeats(repeats))
        ids = self._events.item_ids
        return (pair for users, ranking in rankings for pair in zip(users, suggestions_of(ranking, ids), strict=True))

    def popular(self, *, top: int = 10, allow: Iterable[Id] | None = None, deny: Iterable[Id] = ()) -> list[Suggestion]:
        """What the latest events have most of."""
        return self.history(skip_unknown=True).suggest(top=top, allow=allow, deny=deny)

    def similar(
        self, item: Id, *, top: int = 10, allow: Iterable[Id] | None = None, deny: Iterable[Id] = ()
    ) -> list[Suggestion]:
        """The other items whose vectors are closest to this one's."""
        return self._similar(item, top, self._biases(allow, deny))

    def _similar(self, item: Id, top: int, biases: Floats | None) -> list[Suggestion]:
        number = self._items.number_of(item)
        direction = self._model.directions(torch.tensor([number]))
        if not direction.any():
            raise ValueError(f"the model has learned nothing of the item {item!r}, so it knows of none that is similar")
        ranking = self._ranker.top(
            direction, (numpy.array([number]), numpy.array([0, 1])), self._checked_top(top), biases
        )
        return suggestions_of(ranking, self._events.item_ids)[0]

    def _rank_all(self, top: int, biases: Floats | None, repeats: bool) -> Iterator[tuple[list[str], Ranking]]:
        events, count = self._events, states_at_once(top)
        for first in range(0, len(events.user_ids), count):
            offsets = events.offsets[first : first + count + 1]
            states = self._model.last_states(events, offsets[:-1], offsets[1:])
            excluded = nothing_excluded(len(states)) if repeats else events.seen(offsets[:-1], offsets[1:])
            yield events.user_ids[first : first + count], self._ranker.top(states, excluded, top, biases)

    @cached_property
    def _ranker(self) -> Ranker:
        return Ranker.of_model(self._model)

    @cached_property
    def _has_vector(self) -> Flags:
        return self._ranker.has_vector()

    @cached_property
    def _popularity(self) -> Popularity:
        return Popularity(self._events)

    def _checked_top(self, top: int) -> int:
        if integer("top", top) < 1:
            raise ValueError(f"top must be at least 1, got {top}")
        return min(int(top), len(self._events.item_ids))

    def _allows_repeats(self, repeats: bool | None) -> bool:
        return self.settings.repeats if repeats is None else repeats

    def _action_number(self, action: str | None) -> int:
        names = self._events.action_names
        if action is not None and action not in names:
            known = f"the model's are {listed(names)}" if names else "the model was trained without actions"
            raise ValueError(f"unknown action {action!r}: {known}")
        return self._usual_action if action is None else names.index(action)

    def _biases(
        self, allow: Iterable[Id] | None, deny: Iterable[Id], unknown: list[str] | None = None
    ) -> Floats | None:
        """What to add to the items' scores. Listed items that the model lacks go to `unknown`, or draw a warning."""
        denied = [*each_id("item", deny)]
        if allow is None and not denied:
            return None
        biases = numpy.full(len(self._events.item_ids), 0 if allow is None else -numpy.inf, numpy.float32)
        for name, given, bias in (("allow", () if allow is None else allow, 0), ("deny", denied, -numpy.inf)):
            found = {str(item): self._items.find(item) for item in each_id("item", given)}
            biases[[number for number in found.values() if number is not None]] = bias
            missing = [item for item, number in found.items() if number is None]
            if unknown is None:
                _warn_of_unknown(missing, f"the {name} list")
            else:
                unknown += missing
        return biases


def _warn_of_unknown(items: list[str], where: str) -> None:
    if items:
        count = f"{len(items):,} items" if len(items) > 1 else "1 item"
        shown = listed(items[:5]) + ", ..." * (len(items) > 5)
        warnings.warn(f"skipped {count} of {where} that the model does not know: {shown}", stacklevel=3)
